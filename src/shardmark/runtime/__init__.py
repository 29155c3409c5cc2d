"""A recipe at work: its lanes, the workers that read them, and the one loop that delivers their samples."""
