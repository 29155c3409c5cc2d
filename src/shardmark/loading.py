"""Lists the files of a job once, on one rank."""

import io
import os
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import datasets
import torch.distributed as dist

from shardmark.dataset import StatefulIterableDataset, as_recipe
from shardmark.errors import DataError, summary, warn
from shardmark.hf.tree import reduce_stream


def load_once(load: Callable[[], Any], group: Any = None) -> StatefulIterableDataset:
    """List the files on the first rank alone, and give every rank the recipe. The others never ask the Hub's API.

    Args:
        load: Returns a stream, a recipe or a mixture. If it raises, so does every rank.
        group: The ranks that take part; by default all. Each must call this, since it is a broadcast.

    Example:
        ```python
        name = "HuggingFaceFW/fineweb-edu"
        data = load_once(lambda: load_dataset(name, "sample-10BT", split="train", streaming=True))
        ```
    """
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn("Without a process group, load_once lists the files on every rank. Call init_process_group first.")
        return _listed(load)
    if dist.get_rank(group):
        message = _broadcast(None, group)
        if isinstance(message, str):
            raise DataError(f"load_once failed on the first rank with {message}")
        received: StatefulIterableDataset = pickle.loads(zlib.decompress(message))
        return received
    try:
        recipe = _listed(load)
        message = zlib.compress(_pickled(recipe), 1)
    except Exception as error:
        _broadcast(summary(error), group)
        raise
    _broadcast(message, group)
    return recipe


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return reduce_stream(value) if isinstance(value, datasets.IterableDataset) else super().reducer_override(value)


def _pickled(recipe: StatefulIterableDataset) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(recipe)
    return buffer.getvalue()


def _listed(load: Callable[[], Any]) -> StatefulIterableDataset:
    try:
        recipe = as_recipe(load())
    except StopIteration as error:
        raise DataError("load_dataset found no row to infer the features from: all the files are empty.") from error
    recipe._adapter().fresh()  # which looks the files up
    return recipe


def _broadcast(message: Any, group: Any) -> Any:
    messages = [message]
    dist.broadcast_object_list(messages, dist.get_global_rank(group, 0) if group else 0, group)
    return messages[0]
