"""Decides as how many lanes a node can run in order 2 and still be fair, and lose next to nothing.

It goes by file sizes and a look at the first rows, and never by timing. The state keeps what it decided.
"""

import copy
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardmark.checkpoint.chain import Shuffling
from shardmark.errors import DataError, FetchError
from shardmark.formats.reader import FULL, UnreadableFile
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK, divisors
from shardmark.pipeline.block import Block, content_bytes
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.sources.source import Source
from shardmark.stages.file_order import FileOrder
from shardmark.stages.interleave import Interleave
from shardmark.stages.pack import Pack
from shardmark.stages.repeat import Repeat
from shardmark.stages.slice import Slice
from shardmark.stages.transform import Transform

_UNEVEN_UNITS = 64  # that a team needs to be a fair sample
_EVEN_UNITS = 8  # the same, if all units are alike
_PROFILED_FILES = 32
_MOST_VARIATION = 0.1  # among units that count as alike

_SEQUENCES = 100  # for each lane, which drops half a sequence on average
_BYTES_PER_TOKEN = 12  # three times what text has, to err towards fewer lanes
_BATCHES = 8  # for each lane, of a function that changes the number of rows
_DROPPED_BATCHES = 200  # the same with drop_last_batch
_DRAWN_ROWS = 200  # for each lane, of the input that stops an interleave
_KEPT_BY_FILTER = 1 / 8  # a guess, which errs towards fewer lanes

_TRIAL_ROWS = 16
_MEASURED_ROWS = 64
_COUNTED_ROWS = 20_000


class Size(NamedTuple):
    rows: float
    nbytes: float  # as text

    def times(self, factor: float) -> "Size":
        return Size(self.rows * factor, self.nbytes * factor) if factor else Size(0, 0)


def is_small(nbytes: int) -> bool:
    return nbytes <= SIZES.small_source


def has_sizes(source: Source) -> bool:
    """Whether it reads files, and not a generator or a chain that datasets runs."""
    return source.reader.reads_file_by_file


def largest_divisor(lanes: int, limit: float) -> int:
    return max(each for each in divisors(lanes) if each <= max(1, limit))


def teams_for_source(source: Source, lanes: int, shuffling: Shuffling | None) -> int:
    """Large data keeps all lanes, since sharing it would cost more than it gains."""
    if not has_sizes(source) or not is_small(source.nbytes) or lanes == 1 or not source.nbytes:
        return lanes
    files = [file for file, weight in enumerate(source.weights) if weight]
    if len(files) >= _UNEVEN_UNITS * lanes:
        return lanes
    profiles = [source.reader.profile(file) for file in files[:: -(-len(files) // _PROFILED_FILES)]]
    unit_bytes = [each.unit_bytes for each in profiles if each]
    unit_rows = [each.unit_rows for each in profiles if each and each.unit_rows is not None]
    units = source.nbytes / np.mean(unit_bytes) if unit_bytes else math.inf
    is_even = bool(unit_bytes) and _are_alike(unit_bytes) and _are_alike(unit_rows)
    fair_teams = round(min(units, 1e9)) / (_EVEN_UNITS if is_even else _UNEVEN_UNITS)

    fits_windows = shuffling and unit_rows and units * np.mean(unit_rows) <= shuffling.buffer_size * lanes
    if is_even and fair_teams >= 2 * lanes and not fits_windows:
        return lanes
    ranks = largest_divisor(lanes, lanes / LANES_PER_RANK)  # a rank's lanes are then all in one team
    return largest_divisor(ranks, min(fair_teams, source.nbytes / SIZES.least_team))


class Planner:
    """``lane`` is the only one, and is used to look at the data."""

    def __init__(self, lane: Lane, root: AnyNode, lanes_are_pinned: bool) -> None:
        self._lane = lane
        self._sources = root.find(Source)
        self._lanes_are_pinned = lanes_are_pinned
        self._sizes: dict[int, Size] = {}

    def count_teams(self, node: AnyNode, lanes: int, shuffling: Shuffling | None, must_be_fair: bool) -> int | None:
        """None for a node that gives the same on any lanes. ``must_be_fair`` asks a source for lanes that are alike."""
        if isinstance(node, Source):
            return teams_for_source(node, lanes, shuffling) if must_be_fair else None
        if isinstance(node, FileOrder):
            return 1
        if isinstance(node, Slice):
            is_little = all(has_sizes(each) and is_small(each.nbytes) for each in node.find(Source))
            return 1 if is_little and not node.parent.endless else lanes
        if lanes == 1 or node.endless:
            return None
        if isinstance(node, Pack):
            least = Size(0, _SEQUENCES * _BYTES_PER_TOKEN * node.packing.seq_len)
            return lanes if self._lanes_are_pinned else self._share(node.parent, lanes, least)
        if isinstance(node, Transform) and node.call.batched and not node.call.filters:
            batches = _DROPPED_BATCHES if node.call.drop_last_batch else _BATCHES
            teams = self._share(node.parent, lanes, Size(batches * node.block_rows, 0))
            return teams if teams < lanes and self._changes_rows(node) else lanes
        return self._teams_for_interleave(node, lanes) if isinstance(node, Interleave) else None

    def count_affordable_places(self, source: Source, members: int, is_alone: bool) -> int:
        """For a team of so many lanes of one rank. The sources of a recipe share the memory."""
        budget, footprint = SIZES.open_places / (1 if is_alone else len(self._sources)), source.footprint
        if source.nbytes * footprint.expansion <= LANES_PER_RANK * budget:
            return sys.maxsize  # all of it fits
        return max(1, int(members * budget / footprint.place_bytes))

    def _teams_for_interleave(self, node: Interleave, lanes: int) -> int:
        if node.count_limiting_rows(dict.fromkeys(node.sources, 1)) is None:
            return lanes
        if all(has_sizes(each) and is_small(each.nbytes) for each in node.find(Source)):
            return 1
        rows = node.count_limiting_rows({name: self._size(each).rows for name, each in node.sources.items()})
        return largest_divisor(lanes, (rows or 0) / _DRAWN_ROWS)

    def _share(self, node: AnyNode, lanes: int, least: Size) -> int:
        """So many lanes that each has at least these rows and bytes of a node."""
        if self._size(node, by_disk=True).nbytes >= lanes * (least.nbytes + least.rows * SIZES.small_source / 1000):
            return lanes  # it is so large that a look would be wasted
        size = self._size(node)
        return largest_divisor(lanes, size.rows / least.rows if least.rows else size.nbytes / least.nbytes)

    def _changes_rows(self, node: Transform) -> bool:
        """Tries the function on a few rows."""
        if node.call.drop_last_batch:
            return True
        trial = copy.copy(node)
        trial.block_rows = min(node.block_rows, _TRIAL_ROWS)
        try:
            for block, cursor in trial.open(self._lane_of(node), None):
                if cursor.rows_in:
                    return len(block) != cursor.rows_in
        except FetchError:
            raise
        except DataError:  # the run itself will say so, if it fails there too
            pass
        return True

    def _size(self, node: AnyNode, by_disk: bool = False) -> Size:
        if isinstance(node, Source):
            return Size(0, node.nbytes) if by_disk else self._source_size(node)
        inputs = [self._size(each, by_disk) for each in node.inputs().values()]
        size = Size(sum(each.rows for each in inputs), sum(each.nbytes for each in inputs))
        if isinstance(node, Repeat):
            return size.times(math.inf if node.times is None and any(size) else node.times or 0)
        if isinstance(node, Transform) and node.call.filters:
            return size.times(_KEPT_BY_FILTER)
        if isinstance(node, FileOrder) and node.stop is not None:
            return Size(0, 0) if by_disk else _at_most(size, node.stop)
        if isinstance(node, Slice) and node.takes:
            return Size(0, 0) if by_disk else _at_most(size, node.count)
        return size

    def count_rows(self, source: Source) -> float:
        """An estimate. It is infinite for a long generator."""
        return self._source_size(source).rows

    def _source_size(self, source: Source) -> Size:
        if id(source) not in self._sizes:
            try:
                size = self._measure(source) if has_sizes(source) else self._count(source)
            except FetchError:
                raise
            except (DataError, UnreadableFile):
                size = _guess(source.nbytes)
            start, stop = source.rows
            self._sizes[id(source)] = size if stop is None else _at_most(size, stop - start)
        return self._sizes[id(source)]

    def _measure(self, source: Source) -> Size:
        """From the first piece of the largest file."""
        if not source.nbytes:
            return Size(0, 0)
        file = source.largest_file
        reading = source.reader.reading(self._lane_of(source), Span(file), source.bounds(file))
        for piece in source.reader.pieces(reading, 0):
            if sample := piece.rows and piece.load(np.arange(0, piece.rows, -(-piece.rows // _MEASURED_ROWS))):
                rows = piece.rows * FULL / (piece.stop - piece.start) * source.nbytes / source.weights[file]
                return Size(rows, rows * content_bytes(sample) / max(1, len(sample)))
        return Size(0, 0)

    def _count(self, source: Source) -> Size:
        """A stream without sizes is counted if it is short. A chain of datasets goes by the size of its files."""
        if source.reader.files:
            return _guess(sum(file.size for file in source.reader.files))
        rows = nbytes = 0
        for block in islice(self._blocks(source), _COUNTED_ROWS):
            rows += len(block)
            nbytes += content_bytes(block)
            if rows > _COUNTED_ROWS or nbytes > SIZES.counted_generator:
                return Size(math.inf, math.inf)
        return Size(rows, nbytes)

    def _blocks(self, source: Source) -> Iterator[Block]:
        return (block for block, _ in source.open(self._lane_of(source), None))

    def _lane_of(self, node: AnyNode) -> Lane:
        return replace(self._lane, source=self._sources.index(node.find(Source)[0]))


def _guess(nbytes: int) -> Size:
    return Size(nbytes / 1000, nbytes)


def _at_most(size: Size, rows: int) -> Size:
    if math.isinf(size.rows):
        return _guess(1000 * rows)
    return size.times(min(1, rows / max(1, size.rows)))


def _are_alike(values: list[float]) -> bool:
    return not values or bool(np.std(values) <= _MOST_VARIATION * np.mean(values))
