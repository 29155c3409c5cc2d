"""Stream Hugging Face datasets into PyTorch and resume exactly."""

from shardmark.checkpoint.merge import merge_states
from shardmark.dataset import StatefulIterableDataset, mix
from shardmark.errors import DataError, StateMismatchError
from shardmark.loader.loader import StatefulDataLoader
from shardmark.loading import load_once
from shardmark.pipeline.origins import Origin

__all__ = [
    "DataError",
    "Origin",
    "StateMismatchError",
    "StatefulDataLoader",
    "StatefulIterableDataset",
    "load_once",
    "merge_states",
    "mix",
]
