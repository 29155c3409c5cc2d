"""``StatefulDataLoader``, and an adapter for each kind of dataset that it takes."""
