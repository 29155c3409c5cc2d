"""Rows on their way through a lane: in columns for as long as nothing needs them as rows."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardmark.origins import Tag

Data = Any
"""A ``pyarrow.Table``, or a list of rows."""
Decode = Callable[[Data], list[Any]]
_WIDE_ROW_BYTES = 1024


class Skip(NamedTuple):
    """Something bad that was passed over. It travels with the next row, and so counts exactly once."""

    source: str
    rows: int
    files: int
    message: str


@dataclass(slots=True)
class Block:
    data: Data
    tags: list[Tag]
    skips: tuple[Skip, ...] = ()
    features: Mapping[str, Any] | None = None  # set while ``data`` holds stored values of these types
    decode: Decode | None = None  # turns ``data`` into samples; put off until they are needed

    def __len__(self) -> int:
        return len(self.tags)

    def __bool__(self) -> bool:
        return True  # also without rows: it may carry skips

    @property
    def columnar(self) -> bool:
        return not isinstance(self.data, list)

    @property
    def nbytes(self) -> int:
        """Roughly, for rows."""
        if self.columnar:
            return int(self.data.nbytes)
        return sum(sum(map(sys.getsizeof, row.values()), 200) for row in self.data)

    def rows(self) -> list[Any]:
        return self.decode(self.data) if self.decode else plain_rows(self.data)

    def column(self, name: str) -> list[Any]:
        if self.columnar and not self.decode:
            values: list[Any] = self.data[name].to_pylist()
            return values
        return [row[name] for row in self.rows()]

    def cut(self, start: int, stop: int) -> "Block":
        if start == 0 and stop >= len(self.tags):
            return self
        skips = () if start else self.skips
        return Block(self.data[start:stop], self.tags[start:stop], skips, self.features, self.decode)

    def pick(self, indices: NDArray[np.intp]) -> "Block":
        order = indices.tolist()
        data = _take(self.data, indices) if self.columnar else [self.data[i] for i in order]
        return Block(data, [self.tags[i] for i in order], self.skips, self.features, self.decode)


def join(blocks: Sequence[Block]) -> Block:
    """Concatenate, without copying columns. Blocks of different kinds meet as rows."""
    if len(blocks) == 1:
        return blocks[0]
    skips = tuple(chain.from_iterable(block.skips for block in blocks))
    blocks = [block for block in blocks if block.tags]
    tags = list(chain.from_iterable(block.tags for block in blocks))
    if not blocks or not all(_alike(blocks[0], block) for block in blocks[1:]):
        return Block([row for block in blocks for row in block.rows()], tags, skips)
    parts = [block.data for block in blocks]
    data = pa.concat_tables(parts) if blocks[0].columnar else list(chain.from_iterable(parts))
    return Block(data, tags, skips, blocks[0].features, blocks[0].decode)


def plain_rows(data: Data) -> list[Any]:
    if isinstance(data, list):
        return data
    names = data.column_names
    return [dict(zip(names, values)) for values in zip(*(c.to_pylist() for c in data.columns))] or [
        {} for _ in range(len(data))
    ]


def tensor_columns(table: pa.Table) -> dict[str, torch.Tensor]:
    """Columns of fixed-size lists, each as one tensor that owns its memory."""
    return {
        name: torch.from_numpy(
            np.concatenate([chunk.flatten().to_numpy(zero_copy_only=False) for chunk in column.chunks])
        ).view(len(table), -1)
        for name, column in zip(table.column_names, table.columns)
    }


def tensor_rows(table: pa.Table) -> list[Any]:
    columns = tensor_columns(table) if len(table) else {}
    return [{name: column[i].clone() for name, column in columns.items()} for i in range(len(table))]


def _alike(first: Block, second: Block) -> bool:
    if (first.columnar, first.decode, first.features) != (second.columnar, second.decode, second.features):
        return False
    return not first.columnar or bool(first.data.schema.equals(second.data.schema))


def _take(table: pa.Table, indices: NDArray[np.intp]) -> pa.Table:
    # Table.take first copies all chunks into one, which is slow for a few rows and fails beyond 2 GB.
    if not table.num_columns:
        return table.slice(0, len(indices))
    if len(indices) == len(table) or not len(indices) or table.column(0).num_chunks == 1:
        return table.take(indices)
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    if table.nbytes > _WIDE_ROW_BYTES * len(table):  # a slice for each costs less than a second copy
        homes = np.searchsorted(starts, indices, side="right") - 1
        rows = [batches[home].slice(at, 1) for home, at in zip(homes.tolist(), (indices - starts[homes]).tolist())]
        return pa.Table.from_batches([pa.concat_batches(rows)])
    ascending = np.sort(indices)
    cuts = np.searchsorted(ascending, starts).tolist()
    parts = [b.take(ascending[lo:hi] - start) for b, start, lo, hi in zip(batches, starts, cuts, cuts[1:]) if lo < hi]
    return pa.Table.from_batches(parts).take(np.searchsorted(ascending, indices))
