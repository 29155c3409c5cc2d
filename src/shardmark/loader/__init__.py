"""Delivery: workers, ranks, and a feed for each kind of dataset."""
