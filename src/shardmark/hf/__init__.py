"""From a stream of ``datasets`` to readers and stages. No other package touches datasets' private names."""
