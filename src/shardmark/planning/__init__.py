"""Makes the plan of a fresh start, and turns a saved state into one that another recipe can go on from."""
