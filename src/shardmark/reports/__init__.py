"""What a loader tells people about itself: its plan, its memory and its counts."""
