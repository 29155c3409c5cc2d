"""From samples to a batch: with the user's function under a seed, or straight from the columns."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate, default_convert

from shardmark import timing
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.seeding import seeded
from shardmark.runtime.boundaries import positions_of, with_boundaries
from shardmark.runtime.failure import attempt
from shardmark.stages.pack_sequences import packed_batch

_NUMBER_TYPES = {int: np.int64, float: np.float64, bool: np.bool_}
_count_nulls = attrgetter("null_count")


@dataclass(frozen=True)
class Collator:
    """The user's ``collate_fn``. Unless it is ``batched``, it gets one sample and not a list."""

    function: Callable[[Any], Any] = default_convert
    batched: bool = False
    seed: int = 0
    returns_failures: bool = False  # and does not raise
    boundary_fields: tuple[str, ...] = ()  # those that it adds to a batch of packed sequences

    def __call__(self, samples: list[Any], *place: int) -> Any:
        """``place`` says where the batch is in the order, and seeds the function."""
        with timing.step(timing.COLLATING):
            if not self.boundary_fields:
                return self._collate(samples, place)
            positions = positions_of(samples)
            lacks_labels = positions is not None and "labels" not in samples[0]
            return with_boundaries(self._collate(samples, place), positions, self.boundary_fields, lacks_labels)

    def _collate(self, samples: list[Any], place: tuple[int, ...]) -> Any:
        if self.batched and self.function is default_collate and (batch := _from_plain_rows(samples)) is not None:
            return batch
        draws_nothing = self.function in (default_collate, default_convert)
        with nullcontext() if draws_nothing else seeded(derive_seed(self.seed, "collate", *place)):
            argument = samples if self.batched else samples[0]
            return attempt(self.function, argument) if self.returns_failures else self.function(argument)

    def collate_block(self, lane: Lane, block: Block, start: int) -> Any:
        """A batch of a lane's samples from number ``start`` on."""
        if self.batched and self.function is default_collate:
            with timing.step(timing.COLLATING):
                if (batch := _from_columns(block)) is not None:
                    return with_boundaries(batch, None, self.boundary_fields, False) if self.boundary_fields else batch
        epoch = int(lane.key[0])
        return self(lane.rows(block), epoch, lane.index, start)


def _from_columns(block: Block) -> dict[str, Any] | None:
    """What ``default_collate`` would make of the rows, or None if that needs the rows."""
    table = block.table
    if table is None:
        return packed_batch(block) if block.decode else _from_plain_rows(block.data)
    columns = table.columns
    if block.decode or any(map(_count_nulls, columns)):
        return None
    try:
        return dict(zip(table.schema.names, map(_collate_column, columns)))
    except UnicodeDecodeError:  # the rows will say which one it is
        return None


def _from_plain_rows(rows: list[Any]) -> dict[str, Any] | None:
    """Only for dicts of texts and numbers, which ``default_collate`` is slow to recognise."""
    if set(map(type, rows)) != {dict}:
        return None
    batch: dict[str, Any] = {}
    try:
        for name in rows[0]:
            values = list(map(itemgetter(name), rows))
            [kind] = set(map(type, values))
            batch[name] = values if kind is str else torch.from_numpy(np.array(values, _NUMBER_TYPES[kind]))
    except (KeyError, OverflowError, ValueError):
        return None
    return batch


def _collate_column(column: pa.ChunkedArray) -> Any:
    array = column.chunk(0) if column.num_chunks == 1 else column  # which converts itself several times as fast
    if pa.types.is_signed_integer(kind := array.type):
        return torch.from_numpy(array.to_numpy().astype(np.int64))
    if pa.types.is_floating(kind):
        return torch.from_numpy(array.to_numpy().astype(np.float64))
    values = array.to_pylist()
    return values if isinstance(values[0], str) else default_collate(values)
