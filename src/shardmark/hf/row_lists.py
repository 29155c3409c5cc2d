"""The leaves of datasets' tree whose rows can be fetched by number."""

import bisect
import posixpath
from itertools import accumulate
from typing import Any

import pyarrow as pa
from datasets import Dataset

from shardmark.formats.listed import RowList
from shardmark.hf import tree
from shardmark.hf.tree import Step
from shardmark.pipeline.block import Data, Row

_SAMPLED_ROWS = 256


def row_list_of(leaf: Step) -> RowList | None:
    shards = leaf.kwargs.get("shards")
    if isinstance(shards, list) and shards and all(isinstance(shard, Dataset) for shard in shards):
        return _DatasetRows(shards)
    is_folder = tree.builder_of(leaf) and "add_metadata" in leaf.kwargs
    return _FolderRows(leaf) if is_folder else None


class _DatasetRows:
    """The rows of ``Dataset.to_iterable_dataset()``."""

    kind = "Dataset"

    def __init__(self, shards: list[Any]) -> None:
        self._shards = [shard.with_format("arrow") for shard in shards]
        self._starts = [0, *accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, start: int, stop: int) -> Data:
        first = min(bisect.bisect_right(self._starts, start), len(self._shards)) - 1
        shards = zip(self._shards[first : bisect.bisect_left(self._starts, stop)], self._starts[first:])
        parts = [shard[max(0, start - offset) : stop - offset] for shard, offset in shards if len(shard)]
        return pa.concat_tables(parts) if parts else []

    def file_of(self, row: int) -> str | None:
        return None

    def identity(self) -> object:
        """A sample of rows from all over the dataset. Reading every one could take hours."""
        sampled = range(0, len(self), 1 + len(self) // _SAMPLED_ROWS)
        tables: list[Any] = [self.rows(row, row + 1) for row in sampled]
        return [table.to_pylist() for table in tables]


class _FolderRows:
    """The rows of an image or audio folder. Each names its file, which is opened only when the row is decoded."""

    kind = "folder"

    def __init__(self, leaf: Step) -> None:
        self._leaf = leaf
        self._column = tree.builder_of(leaf).BASE_COLUMN_NAME
        self._listed: list[Row] | None = None

    def __len__(self) -> int:
        return len(self._all())

    def rows(self, start: int, stop: int) -> Data:
        return self._all()[start:stop]

    def file_of(self, row: int) -> str | None:
        path = self._all()[row].get(self._column)
        return path.partition("?")[0] if isinstance(path, str) else None

    def identity(self) -> object:
        return [posixpath.basename((self.file_of(row) or "").partition("::")[0]) for row in range(len(self))]

    def _all(self) -> list[Row]:
        if self._listed is None:
            leaf = tree.unshuffled(self._leaf)
            leaf._init_state_dict()
            self._listed = [dict(row) for _, row in leaf]
        return self._listed
