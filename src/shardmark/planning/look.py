"""A look at the data, for the planner. It goes by file sizes and first rows, and never by timing."""

import math
import sys
from collections.abc import Callable
from itertools import islice

import numpy as np

from shardmark.errors import DataError, FetchError
from shardmark.formats.reader import FILE_START, FULL
from shardmark.order.deal import Span
from shardmark.order.layout import Shuffling
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK, largest_divisor
from shardmark.pipeline.block import content_bytes
from shardmark.pipeline.needs import Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.planning.builder import Builder
from shardmark.sources.source import Source

MOST_OPEN_PLACES = 256  # of small data, in one process

_UNEVEN_UNITS = 64  # that a team needs to be a fair sample
_EVEN_UNITS = 8  # the same, if all units are alike
_PROFILED_FILES = 32
_MOST_VARIATION = 0.1  # among units that count as alike
_MEASURED_ROWS = 64
_COUNTED_ROWS = 20_000
_ENDLESS = Size(math.inf, math.inf)


class DataLook:
    """A ``Look`` that also takes the planner's decisions. ``open_alone`` opens a node of a branch as the only lane."""

    def __init__(
        self, builder: Builder, open_alone: Callable[[AnyNode, str], Blocks[object]], lanes_are_pinned: bool
    ) -> None:
        self.lanes_are_pinned = lanes_are_pinned
        self._builder = builder
        self._open_alone = open_alone
        self._branches = {id(node): name for name, node in builder.root.nodes()}
        self._source_count = len(builder.root.find(Source))
        self._sizes: dict[int, Size] = {}

    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        if not isinstance(node, Source):
            return node.count_teams(self, needs)
        must_be_fair = bool(needs.shuffling) or needs.needs_equal_lanes
        return _teams_for_source(node, needs.lanes, needs.shuffling) if must_be_fair else needs.lanes

    def count_affordable_places(self, source: Source, needs: Needs) -> int:
        """That a lane or a team can keep open. The sources of a recipe share the memory."""
        budget = SIZES.open_places / (1 if needs.is_sliced else self._source_count)
        places = sys.maxsize
        if source.nbytes * source.footprint.expansion > LANES_PER_RANK * budget:
            members_on_a_rank = min(LANES_PER_RANK, needs.all_lanes // needs.lanes)
            places = max(1, int(members_on_a_rank * budget / source.footprint.place_bytes))
        return min(MOST_OPEN_PLACES, places)

    def size(self, node: AnyNode) -> Size:
        if isinstance(node, Source):
            return self._source_size(node)
        inputs = list(map(self.size, node.inputs().values()))
        return node.estimate(Size(sum(each.rows for each in inputs), sum(each.nbytes for each in inputs)))

    def is_small(self, node: AnyNode) -> bool:
        return all(source.has_sizes and source.is_small for source in node.find(Source))

    def count_lanes_with(self, least: Size, node: AnyNode, lanes: int) -> int:
        if _bytes_on_disk(node) >= lanes * (least.nbytes + least.rows * SIZES.small_source / 1000):
            return lanes  # it is so large that a look would be wasted
        size = self.size(node)
        return largest_divisor(lanes, size.rows / least.rows if least.rows else size.nbytes / least.nbytes)

    def try_out(self, node: AnyNode) -> Blocks[object]:
        """The node may be a changed copy of one in the recipe."""
        original = node if id(node) in self._branches else node.inputs()[""]
        return self._open_alone(node, self._branches[id(original)])

    def _source_size(self, source: Source) -> Size:
        if id(source) not in self._sizes:
            try:
                size = self._measure(source) if source.has_sizes else self._count(source)
            except FetchError:
                raise
            except DataError:
                size = Size.guess(source.nbytes)
            start, stop = source.rows
            self._sizes[id(source)] = size if stop is None else size.at_most(stop - start)
        return self._sizes[id(source)]

    def _measure(self, source: Source) -> Size:
        """From the first piece of the largest file."""
        if not source.nbytes:
            return Size(0, 0)
        file, lane = source.largest_file, self._builder.lane_for(self._branches[id(source)], source)
        for piece in source.pieces(lane, Span(file), FILE_START, 0):
            if sample := piece.rows and piece.load(np.arange(0, piece.rows, -(-piece.rows // _MEASURED_ROWS))):
                rows = piece.rows * FULL / (piece.stop - piece.start) * source.nbytes / source.weights[file]
                return Size(rows, rows * content_bytes(sample) / max(1, len(sample)))
        return Size(0, 0)

    def _count(self, source: Source) -> Size:
        """A stream without sizes is counted if it is short. A chain of datasets goes by the size of its files."""
        if source.reader.files:
            return Size.guess(sum(file.size for file in source.reader.files))
        rows = nbytes = 0
        for block, _ in islice(self.try_out(source), _COUNTED_ROWS):
            rows += len(block)
            nbytes += content_bytes(block)
            if rows > _COUNTED_ROWS or nbytes > SIZES.counted_generator:
                return _ENDLESS
        return Size(rows, nbytes)


def _bytes_on_disk(node: AnyNode) -> float:
    """What a node gives by the files' sizes alone. They say nothing of a node that stops after so many rows."""
    if isinstance(node, Source):
        return node.nbytes
    if math.isfinite(node.estimate(_ENDLESS).rows):
        return 0
    return node.estimate(Size(0, sum(map(_bytes_on_disk, node.inputs().values())))).nbytes


def _teams_for_source(source: Source, lanes: int, shuffling: Shuffling | None) -> int:
    """So few that each is a fair sample. Large data keeps all lanes, since sharing it would cost more than it gains."""
    if not source.has_sizes or not source.is_small or lanes == 1 or not source.nbytes:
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


def _are_alike(values: list[float]) -> bool:
    return not values or bool(np.std(values) <= _MOST_VARIATION * np.mean(values))
