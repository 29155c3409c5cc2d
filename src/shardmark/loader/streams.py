"""The feed of our own recipes."""

import math
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, default_collate

from shardmark.blocks import Block, tensor_columns, tensor_rows
from shardmark.dataset import LANES_PER_RANK
from shardmark.errors import DataError
from shardmark.lanes import Recipe
from shardmark.loader import explain
from shardmark.loader.delivery import Delivery
from shardmark.loader.feed import Collator, Feed, Pass, Step
from shardmark.loader.ranks import Seat
from shardmark.node import Lane
from shardmark.order import Topology, consumed
from shardmark.origins import Origin
from shardmark.runs import Reports, Runs
from shardmark.state import State


class Streams(Feed):
    def __init__(self, loader: DataLoader[Any], seat: Seat, seed: int) -> None:
        super().__init__(loader, seat, seed)
        self.work = self.recipe = Recipe(self.dataset._node, seed, partial(_collate, self.collator))
        self.lanes, self.endless = self.dataset._lanes, self.recipe.root.endless

    def fresh(self) -> State:
        return self.recipe.fresh(self.lanes or LANES_PER_RANK * self.seat.world_size, self.batch_size)

    def adopt(self, saved: State, fresh: State) -> None:
        self.recipe.adopt(saved, fresh)

    def prepare(self, state: State) -> None:
        self.recipe.prepare(state)

    def locate(self, code: int) -> Origin:
        return self.recipe.locate(code)

    def length(self) -> int:
        raise TypeError("A stream has no len(): its rows are not counted ahead. Train for a number of steps.")

    def explain(self, state: State) -> dict[str, Any]:
        self.prepare(state)
        lanes = self._read_lanes(self._topology(state), self.seat.group is not None)
        return explain.stream(self.recipe, state, self.seat.world_size, lanes, self.workers)

    def steps(self, turn: Pass) -> Generator[Step, None, None]:
        state, topology = turn.state, self._topology(turn.state)
        counts = consumed(range(state.lanes), state.run, state.ends, state.known)
        lanes = self._read_lanes(topology, turn.meeting is not None)
        self._warn(turn.reports, state, topology, {lane: counts[lane] for lane in lanes})
        turn.shared = [lane for lane in lanes if topology.owner(lane) == self.seat.rank]
        collates = self.batch_size == state.run and state.position % state.run == 0
        starts = {lane: counts[lane] for lane in lanes}
        runs = Runs(turn.hosts, state, starts, collates, self.recipe.policies, turn.reports)
        ending = "never" if self.endless else "voting" if turn.meeting else "looking"
        yield from Delivery(turn, runs, counts, topology, self.seat.rank, self.collator).steps(ending, self.drop_last)
        if not any(state.ends.values()) and any(t.faults for c in turn.final.values() for t in c.totals.values()):
            raise DataError("Everything in the data was bad and skipped. The log names each fault.")

    def _topology(self, state: State) -> Topology:
        return Topology(state.lanes, state.run, self.seat.world_size, self.batch_size, state.position)

    def _read_lanes(self, topology: Topology, talks: bool) -> list[int]:
        return topology.lanes_of(self.seat.rank) if self.endless or talks else list(range(topology.lanes))

    def _warn(self, reports: Reports, state: State, topology: Topology, counts: dict[int, int]) -> None:
        world_size, lanes, run = self.seat.world_size, state.lanes, state.run
        if world_size > 1 and not self.endless and self.seat.group is None:
            reports.once(
                f"Without a process group, each of the {world_size} ranks reads all of a finite stream, to end it in "
                "step. Call torch.distributed.init_process_group first, or use repeat(None)."
            )
        elif not topology.divides and len(counts) * world_size > lanes:
            sizes = {n for low in range(1, math.isqrt(lanes) + 1) if lanes % low == 0 for n in (low, lanes // low)}
            reports.once(
                f"{world_size} ranks with batch_size={self.batch_size} do not divide {lanes} lanes with runs of {run}, "
                f"so the data is read {len(counts) * world_size / lanes:.3g} times over. The order is kept. The "
                f"nearest topology that reads it once: {min(sizes, key=lambda n: (abs(n - world_size), n))} ranks "
                f"with batch_size={max(1, round(self.batch_size / run)) * run}; or start a run with other lanes=."
            )
        if self.workers > len(counts):
            reports.once(
                f"This rank has {len(counts)} lanes, so of its {self.workers} workers some idle. Raise lanes=."
            )
        if any(lane not in state.cursors and state.ends.get(lane) != n > run for lane, n in counts.items()):
            reports.once(
                "Some lanes have no cursor at or before the position, and are replayed from the start of the epoch. "
                "That is exact, but slow. A checkpoint nearer by, or merge_states over all ranks' states, avoids it."
            )
        for name, source in self.recipe.sources:
            if state.position and source.access() == "replaying":
                reports.once(
                    f"{f'Source {name!r}' if name else 'The stream'} is read through datasets, so a resume replays "
                    "its current shards. Parquet and JSON Lines seek, unless skip or take follows a filter or shuffle."
                )


def _collate(collator: Collator, lane: Lane, block: Block, start: int) -> Any:
    """What ``default_collate`` would make of the rows, straight from the columns where that is possible."""
    if block.columnar and collator.batched and collator.function is default_collate:
        if block.decode is tensor_rows:
            return tensor_columns(block.data)
        if block.decode is None and not any(column.null_count for column in block.data.columns):
            try:
                return dict(zip(block.data.column_names, map(_collate_column, block.data.columns)))
            except UnicodeDecodeError:  # the rows will say which one it is
                pass
    return collator(lane.rows(block), int(lane.key[0]), lane.index, start)


def _collate_column(column: pa.ChunkedArray) -> Any:
    if pa.types.is_signed_integer(column.type) or pa.types.is_floating(column.type):
        return torch.from_numpy(column.to_numpy().astype(np.float64 if pa.types.is_floating(column.type) else np.int64))
    values = column.to_pylist()
    return values if isinstance(values[0], str) else default_collate(values)
