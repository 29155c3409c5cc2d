"""The ranks of a job. They talk through the process group's key-value store, and never in a collective."""
