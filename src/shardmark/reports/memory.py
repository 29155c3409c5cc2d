"""About how much memory the lanes of a rank will take up, and whether the machine has that much."""

import math
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from shardmark.checkpoint.plan import MAX_LANES
from shardmark.errors import DataError
from shardmark.pipeline.context import READ_AHEAD_BYTES, ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.planning.builder import SourceUse
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source

_PROCESS_BYTES = 40 << 20  # for threads, and the libraries' own buffers
_FETCHING_BYTES = 32 << 20  # for each lane: the requests that are held, and the answers on their way
_ALLOCATOR_FACTOR = 1.25
_MOST_EXPANSION = 16  # that is expected of a compressed file
_MOST_USUAL_ROW_BYTES = 1 << 20
_SAMPLED_RANKS = 67  # a prime, so that the sample follows no pattern of the lanes
_NOTABLE_SHARE = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class _Held(NamedTuple):
    """What a node and those below it hold on a rank."""

    nbytes: float
    row_bytes: float  # of one of its rows
    all_rows: float  # the bytes of all that it can give; no buffer above it holds more


class RankUse(NamedTuple):
    """How one source is read on a rank."""

    reading: SourceUse
    lane: Lane  # its first, as the source sees it
    processes: list[list[int]]  # the lanes or teams of each

    @property
    def copies(self) -> int:
        return sum(map(len, self.processes))

    def count_reads(self, world_size: int) -> float:
        """How often all ranks together read the data in a pass. The other ranks' lanes follow on this one's."""
        shifts = range(0, world_size, math.ceil(world_size / _SAMPLED_RANKS))
        lanes = self.lane.count
        processes = [[(index + shift) % lanes for index in own] for shift in shifts for own in self.processes]
        return self.reading.node.count_reads(self.lane, processes) * world_size / len(shifts)

    @property
    def name(self) -> str:
        return self.reading.branch

    @property
    def source(self) -> Source:
        return self.reading.source

    @property
    def places(self) -> int:
        """That each has open."""
        return self.reading.node.count_open_places(self.lane)

    @property
    def buffered_rows(self) -> int:
        """In the windows of a shuffle above it."""
        plan = self.reading.plan
        return self.copies * (plan.window or plan.shuffling.buffer_size) if plan.shuffling else 0

    @property
    def all_bytes(self) -> float:
        return self.most_bytes(self.source.footprint.expansion) if self.source.has_sizes else 0

    def held(self) -> _Held:
        """In its open places. Little data does not fill them."""
        footprint, row_bytes = self.source.footprint, self.source.measure_row(self.lane)
        if not self.source.has_sizes:
            return _Held(self.copies * self.places * row_bytes, row_bytes, math.inf)
        in_places = min(self.all_bytes, self.copies * self.places * max(footprint.place_bytes, row_bytes))
        return _Held(in_places, row_bytes, self.all_bytes * max(1, row_bytes / (footprint.row_bytes or row_bytes or 1)))

    def most_bytes(self, expansion: float) -> float:
        """Of all the rows that the rank may read."""
        return self.source.nbytes * expansion * max(1, self.copies / self.lane.count)


class MemoryPlan:
    """Of a rank that reads ``lanes`` in so many processes."""

    def __init__(self, recipe: Recipe, lanes: Sequence[int], processes: int) -> None:
        self.context = ProcessContext([], recipe.origins)
        self.uses = []
        self._root = recipe.root
        self._lanes = [lanes[each::processes] for each in range(processes)]  # of each process
        self._shared = {key: size for _, node in recipe.root.nodes() for key, size in node.shared_memory().items()}
        for use in recipe.uses:
            lane = Lane(self.context, 0, use.lanes, recipe.seed, (0,), branch=use.branch, source=use.number)
            self.uses.append(RankUse(use, lane, self._teams_of_processes(use.lanes)))

    def _teams_of_processes(self, teams: int) -> list[list[int]]:
        return [sorted({lane % teams for lane in own}) for own in self._lanes]

    def expected_bytes(self) -> float:
        """It reads one piece of each source, to learn the size of its rows."""
        with closing(self.context):
            held = self._held_from(self._root, MAX_LANES).nbytes
        lanes, processes = sum(map(len, self._lanes)), len(self._lanes)
        ahead = sum(min(use.all_bytes, use.copies * use.places * use.source.footprint.piece_bytes) for use in self.uses)
        largest_piece = max(use.source.footprint.piece_bytes for use in self.uses)
        ahead = min(ahead, max(READ_AHEAD_BYTES * lanes, largest_piece * processes))
        remote = sum(use.all_bytes for use in self.uses if use.source.reader.listing.is_remote)
        ahead += min(remote, _FETCHING_BYTES * lanes)
        return _ALLOCATOR_FACTOR * (held + ahead) + _PROCESS_BYTES * processes + sum(self._shared.values())

    def _held_from(self, node: AnyNode, lanes: int) -> _Held:
        """What a node that runs as so many lanes holds, with all below it."""
        if use := next((use for use in self.uses if use.reading.node is node), None):
            return use.held()
        below = [self._held_from(each, node.count_input_lanes(lanes)) for each in node.inputs().values()]
        row_bytes = max((each.row_bytes for each in below), default=0)
        all_rows = math.inf if node.endless else sum(each.all_rows for each in below)
        own = min(all_rows, node.held_bytes(row_bytes) * sum(map(len, self._teams_of_processes(lanes))))
        return _Held(own + sum(each.nbytes for each in below), node.row_bytes(row_bytes), all_rows)

    def warning(self, is_resumed: bool) -> str | None:
        """If the shuffles' buffers will not fit. It reads a piece of a source only where that may be so.

        A resume is held up for that only if even rows of a usual size may not fit.
        """
        limit = _memory_of_a_rank()
        shuffled = [use for use in self.uses if use.buffered_rows and use.source.has_sizes]
        expansions = [max(_MOST_EXPANSION, use.source.footprint.expansion) for use in shuffled]
        if sum(map(RankUse.most_bytes, shuffled, expansions)) < _NOTABLE_SHARE * limit:
            return None
        rows = sum(use.buffered_rows for use in shuffled)
        if is_resumed and rows * _MOST_USUAL_ROW_BYTES < _NOTABLE_SHARE * limit:
            return None
        needed = 0.0
        with closing(self.context), suppress(DataError):  # the run itself will say so
            for use, expansion in zip(shuffled, expansions):
                row_bytes = use.source.footprint.row_bytes or use.source.measure_row(use.lane)
                needed += min(use.buffered_rows * row_bytes, use.most_bytes(expansion))
        if needed < _NOTABLE_SHARE * limit:
            return None
        return (
            f"The shuffle's buffers will hold {rows:,} rows on this rank, buffer_size for each lane. That is about "
            f"{needed / 1e9:.1f} GB, and this machine has {limit / 1e9:.1f} GB for each rank. Lower buffer_size."
        )


def _memory_of_a_rank() -> float:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(path).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
