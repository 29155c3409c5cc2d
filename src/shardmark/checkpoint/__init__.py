"""What is saved, how it becomes JSON, and how it is checked on the way back. See docs/reference/state.md."""
