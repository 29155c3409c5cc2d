"""About how much memory the lanes of a rank will take up, and whether the machine has that much."""

import math
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from shardmark.errors import DataError
from shardmark.formats.reader import ROW_OVERHEAD_BYTES
from shardmark.pipeline.context import READ_AHEAD_BYTES, ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.planning.builder import SourceUse
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source

_PROCESS_BYTES = 40 << 20  # for threads, and the libraries' own buffers
_ALLOCATOR_FACTOR = 1.25
_MOST_EXPANSION = 16  # that is expected of a compressed file
_SAMPLED_RANKS = 67  # a prime, so that the sample follows no pattern of the lanes
_NOTABLE_SHARE = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
        plan, batched = self.reading.plan, self.reading.plan.consecutive
        in_batches = batched.rows * (batched.batches_to_mix + plan.open_places // 2) if batched else 0
        return self.copies * (plan.shuffling.buffer_size + in_batches) if plan.shuffling else 0

    def most_bytes(self, expansion: float) -> float:
        """Of all the rows that the rank may read."""
        return self.source.nbytes * expansion * max(1, self.copies / self.lane.count)


class MemoryPlan:
    """Of a rank that reads ``lanes`` in so many processes."""

    def __init__(self, recipe: Recipe, lanes: Sequence[int], processes: int) -> None:
        self.context = ProcessContext([], recipe.origins)
        self.uses = []
        self._lanes = len(lanes)
        self._processes = processes
        self._shared = {key: size for _, node in recipe.root.nodes() for key, size in node.shared_memory().items()}
        for use in recipe.uses:
            lane = Lane(self.context, 0, use.lanes, recipe.seed, (0,), branch=use.branch, source=use.number)
            own = [sorted({index % use.lanes for index in lanes[each::processes]}) for each in range(processes)]
            self.uses.append(RankUse(use, lane, own))

    def expected_bytes(self) -> float:
        """It reads one piece of each source, to learn the size of its rows."""
        held = ahead = 0.0
        with closing(self.context):
            for use in self.uses:
                footprint, row_bytes = use.source.footprint, use.source.measure_row(use.lane)
                windows = use.buffered_rows * (row_bytes + ROW_OVERHEAD_BYTES)
                places = use.copies * use.places
                if use.source.has_sizes:  # little data fills neither
                    everything = use.most_bytes(footprint.expansion)
                    windows = min(windows, everything * max(1, row_bytes / (footprint.row_bytes or row_bytes or 1)))
                    held += windows + min(everything, places * footprint.place_bytes)
                    ahead += min(everything, places * footprint.piece_bytes)
                else:
                    held += windows + places * row_bytes
        largest_piece = max(use.source.footprint.piece_bytes for use in self.uses)
        ahead = min(ahead, max(READ_AHEAD_BYTES * self._lanes, largest_piece * self._processes))
        return _ALLOCATOR_FACTOR * (held + ahead) + _PROCESS_BYTES * self._processes + sum(self._shared.values())

    def warning(self) -> str | None:
        """If the shuffles' buffers will not fit. It reads a piece of a source only where that may be so."""
        limit = _memory_of_a_rank()
        shuffled = [use for use in self.uses if use.buffered_rows and use.source.has_sizes]
        expansions = [max(_MOST_EXPANSION, use.source.footprint.expansion) for use in shuffled]
        if sum(map(RankUse.most_bytes, shuffled, expansions)) < _NOTABLE_SHARE * limit:
            return None
        needed = 0.0
        with closing(self.context), suppress(DataError):  # the run itself will say so
            for use, expansion in zip(shuffled, expansions):
                row_bytes = use.source.footprint.row_bytes or use.source.measure_row(use.lane)
                needed += min(use.buffered_rows * row_bytes, use.most_bytes(expansion))
        if needed < _NOTABLE_SHARE * limit:
            return None
        rows = sum(use.buffered_rows for use in shuffled)
        return (
            f"The shuffle's buffers will hold {rows:,} rows on this rank, buffer_size for each lane. That is about "
            f"{needed / 1e9:.1f} GB, and this machine has {limit / 1e9:.1f} GB for each rank. Lower buffer_size."
        )


def _memory_of_a_rank() -> float:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(Path(path).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
