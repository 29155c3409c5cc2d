"""What is saved, how it becomes JSON, and how it is checked on the way back. docs/state.md describes the format."""
