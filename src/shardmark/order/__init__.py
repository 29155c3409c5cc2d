"""The arithmetic of the order: which lane reads which data, and which rank gets which sample. It does no I/O."""
