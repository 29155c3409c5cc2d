"""Rows on their way through a lane: in Arrow columns for as long as nothing needs them as dicts.

A block may be shared between lanes, so a stage makes a new one and leaves its input as it is.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardmark.pipeline.origins import Tag
from shardmark.pipeline.tables import holds_ids, take_rows

T = TypeVar("T")
Row = dict[str, Any]
Data: TypeAlias = "pa.Table | list[Row]"
_MEASURED_SPOTS = (0.02, 0.15, 0.37, 0.46, 0.71, 0.93)  # uneven, so that they follow no pattern of the rows


class Skip(NamedTuple):
    """Something bad that was passed over, or tokens that ``pack`` dropped.

    It travels with the next row, and so counts exactly once.
    """

    source: str
    rows: int
    files: int
    message: str
    tokens: int = 0  # if it has some, it is no fault
    is_overlong: bool = False  # those tokens are of a document that no sequence can hold


@dataclass(slots=True)
class Block:
    data: Data
    tags: list[Tag]  # one for each row
    skips: tuple[Skip, ...] = ()
    features: Mapping[str, Any] | None = None  # set while ``data`` holds stored values of these types
    decode: Callable[[Data], list[Any]] | None = None  # turns ``data`` into samples; put off until they are needed

    def __len__(self) -> int:
        return len(self.tags)

    def __bool__(self) -> bool:
        return True  # also without rows: it may carry skips

    @property
    def table(self) -> "pa.Table | None":
        """The data, if it is in columns."""
        return None if isinstance(self.data, list) else self.data

    @property
    def nbytes(self) -> int:
        """Exact for columns, and rough for dicts."""
        return sum(map(_size_in_memory, self.data)) if isinstance(self.data, list) else int(self.data.nbytes)

    @property
    def row_bytes(self) -> float:
        """About the mean size of a row. It is quick, since of dicts it measures only a few."""
        if self.table is not None or len(self) <= len(_MEASURED_SPOTS):
            return self.nbytes / max(1, len(self))
        return sum(_size_in_memory(self.data[int(spot * len(self))]) for spot in _MEASURED_SPOTS) / len(_MEASURED_SPOTS)

    def rows(self) -> list[Any]:
        return self.decode(self.data) if self.decode else plain_rows(self.data)

    def column_names(self) -> list[str]:
        """Of a block that has nothing left to decode."""
        if isinstance(self.data, list):
            return list(dict.fromkeys(chain.from_iterable(self.data)))
        return list(self.data.schema.names)  # which is several times as quick as ``column_names``

    def column(self, name: str) -> list[Any]:
        if self.table is not None and not self.decode:
            values: list[Any] = self.table[name].to_pylist()
            return values
        return [row[name] for row in self.rows()]

    def cut(self, start: int, stop: int) -> "Block":
        """Consecutive rows, without a copy. The skips go with the first row."""
        if start == 0 and stop >= len(self.tags):
            return self
        skips = () if start else self.skips
        tags = self.tags[start:stop]
        data = self.data[start:stop] if isinstance(self.data, list) else _slice(self.data, start, len(tags))
        return Block(data, tags, skips, self.features, self.decode)

    def split_off(self, count: int) -> "Block":
        """Remove the first rows, and return them. It is for a block that has no skips, and that nobody else holds.

        Unlike a ``cut`` of the rest, it does not touch each of the rows that stay.
        """
        front = self.cut(0, count)
        if isinstance(self.data, list):
            del self.data[:count]
        else:
            self.data = _slice(self.data, count, len(self) - count)
        del self.tags[:count]
        return front

    def pick(self, indices: NDArray[np.intp], nbytes: int | None = None) -> "Block":
        """These rows in this order, with all the skips. Whoever picks again and again can pass ``nbytes``."""
        order = indices.tolist()
        data = _items_at(self.data, order) if isinstance(self.data, list) else take_rows(self.data, indices, nbytes)
        return Block(data, _items_at(self.tags, order), self.skips, self.features, self.decode)


def codes_of(block: Block) -> list[int]:
    """The tags of a block that comes straight from a reader, and so has no traces."""
    return cast(list[int], block.tags)


def no_rows(*skips: Skip) -> Block:
    return Block([], [], skips)


def join(blocks: Sequence[Block]) -> Block:
    """Concatenate, without copying columns. Blocks of different kinds meet as rows."""
    if len(blocks) == 1:
        return blocks[0]
    skips = tuple(chain.from_iterable(block.skips for block in blocks))
    filled = [block for block in blocks if block.tags]
    if not filled:
        return no_rows(*skips)
    first = filled[0]
    tags = list(chain.from_iterable(block.tags for block in filled))
    if not all(_same_kind(first, block) for block in filled[1:]):
        return Block([row for block in filled for row in block.rows()], tags, skips)
    parts = [block.data for block in filled]
    if first.table is None:
        return Block(list(chain.from_iterable(parts)), tags, skips, first.features, first.decode)
    try:
        table = pa.concat_tables(parts)
    except pa.ArrowInvalid:
        table = pa.concat_tables(parts, promote_options="permissive")
    return Block(table, tags, skips, first.features, first.decode)


def _items_at(items: list[T], indices: list[int]) -> list[T]:
    return list(itemgetter(*indices)(items)) if len(indices) > 1 else [items[index] for index in indices]


def _slice(table: pa.Table, start: int, rows: int) -> pa.Table:
    return table.slice(start if rows else 0, rows)  # which takes half as long as square brackets


def _size_in_memory(value: Any) -> int:
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        return size + sum(map(_size_in_memory, value.values()))
    if isinstance(value, list) and value:
        return size + len(value) * _size_in_memory(value[0])
    return size + value.nbytes if type(value) is torch.Tensor and not value.is_sparse else size


def content_bytes(block: Block) -> int:
    """About the size of the rows as text. Unlike ``nbytes``, it is the same with every release of every library."""
    return _content_bytes(plain_rows(block.data))


def _content_bytes(value: Any) -> int:
    if isinstance(value, str):
        return 1 + len(value.encode(errors="replace"))
    if isinstance(value, bytes):
        return 1 + len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_content_bytes, value.values() if isinstance(value, dict) else value))
    return 1 + len(str(value)) if isinstance(value, int | float) else 8


def plain_rows(data: Data) -> list[Row]:
    if isinstance(data, list):
        return data
    if not data.num_columns:
        return [{} for _ in range(len(data))]
    names = data.schema.names
    columns = [column.to_pylist() for column in data.columns]
    return [dict(zip(names, values)) for values in zip(*columns)]


def _same_kind(first: Block, second: Block) -> bool:
    if first.decode != second.decode or (first.features is not second.features and first.features != second.features):
        return False
    if first.table is None or second.table is None:
        return first.table is second.table
    ours, theirs = first.table.schema, second.table.schema
    return bool(ours.equals(theirs) or (ours.names == theirs.names and all(map(holds_ids, ours.types + theirs.types))))
