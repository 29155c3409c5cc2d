"""Stream Hugging Face datasets into PyTorch and resume exactly."""

from shardmark.dataset import StatefulIterableDataset, mix
from shardmark.errors import DataError, StateMismatchError
from shardmark.loader.loader import StatefulDataLoader
from shardmark.origins import Origin
from shardmark.state import merge_states

__all__ = [
    "DataError",
    "Origin",
    "StateMismatchError",
    "StatefulDataLoader",
    "StatefulIterableDataset",
    "merge_states",
    "mix",
]
