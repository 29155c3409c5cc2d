"""A stream of datasets that stands for a recipe of ours, for code that takes nothing else.

What such code chains onto it is translated, and lands on top of the recipe.
"""

from collections.abc import Callable, Iterator
from typing import Any

from datasets import IterableDataset
from datasets.iterable_dataset import _BaseExamplesIterable

from shardmark.pipeline.node import AnyNode


class StandIn(_BaseExamplesIterable):
    """``rows`` serves whoever looks at the first rows."""

    num_shards = 1
    _sleep_on_threads_shutdown = False

    def __init__(self, node: AnyNode, rows: Callable[[], Iterator[Any]]) -> None:
        super().__init__()
        self.node = node
        self._rows = rows

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((f"{number}", row) for number, row in enumerate(self._rows()))

    def __deepcopy__(self, memo: object) -> "StandIn":
        return self

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {}
        return self._state_dict

    def _same(self, *arguments: object, **options: object) -> "StandIn":
        return self

    shuffle_data_sources = shard_data_sources = reshard_data_sources = _same

    def as_stream(self) -> IterableDataset:
        return IterableDataset(self)
