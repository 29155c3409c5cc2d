"""Files and their bytes, wherever they are stored: listing, ranged reads and retries. It knows nothing of rows."""
