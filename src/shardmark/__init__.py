"""Stream Hugging Face datasets into PyTorch and resume exactly."""

from shardmark.checkpoint.merge import merge_states
from shardmark.dataset import StatefulIterableDataset
from shardmark.errors import DataError, StateMismatchError
from shardmark.loader.loader import StatefulDataLoader
from shardmark.loading import load_once
from shardmark.mixing import mix
from shardmark.pipeline.origins import Origin
from shardmark.planning.change import ChangeReport
from shardmark.reports.profile import Profile
from shardmark.token_loading import load_tokens

__all__ = [
    "ChangeReport",
    "DataError",
    "Origin",
    "Profile",
    "StateMismatchError",
    "StatefulDataLoader",
    "StatefulIterableDataset",
    "load_once",
    "load_tokens",
    "merge_states",
    "mix",
]
