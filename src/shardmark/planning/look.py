"""A look at the data, for the planner. It goes by file sizes and first rows, and never by timing."""

import math
import sys
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from shardmark.errors import leaving_bad_data_to_the_run
from shardmark.order.layout import Shuffling
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK, largest_divisor
from shardmark.pipeline.block import content_bytes
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs, Size
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream
from shardmark.planning.builder import Builder
from shardmark.planning.densities import find_densities, measure_file
from shardmark.sources.source import Source

T = TypeVar("T")

MOST_OPEN_PLACES = 256  # of small data, in one process
FEW_FILES = 256  # more are not weighed, since each takes a number in the state
FEW_UNITS = 10  # a lane of large data that has fewer is no fair sample by itself

_UNEVEN_UNITS = 64  # that a team needs to be a fair sample
_EVEN_UNITS = 8  # the same, if all units are alike
_SIZED_FILES = 32
_MOST_VARIATION = 0.1  # among units that count as alike
_MEASURED_FILES = 16
_TRIED_ROWS = 32
_LEAST_SHARE = 1e-9
_COUNTED_ROWS = 20_000
_ENDLESS = Size(math.inf, math.inf)


class ReadAlone(Protocol):
    def __call__(self, node: AnyNode, branch: str, all_over: bool, read: Callable[[RowStream], T]) -> T:
        """Run a node of a branch as the only lane: from its first rows on, or on rows from ``all_over`` the data."""


class DataLook:
    """The ``Look`` of the planner. It remembers what it has found, since a recipe may be planned twice."""

    def __init__(self, builder: Builder, read_alone: ReadAlone, lanes_are_pinned: bool, has_one_process: bool) -> None:
        self.lanes_are_pinned = lanes_are_pinned
        self._has_one_process = has_one_process
        self._builder = builder
        self._read_alone = read_alone
        self._branches = {id(node): name for name, node in builder.root.nodes()}
        self._source_count = len(builder.root.find(Source))
        self._sizes: dict[int, Size] = {}
        self._measured_rows: dict[int, float] = {}
        self._densities: dict[tuple[int, bool], tuple[int, ...]] = {}

    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        if not isinstance(node, Source):
            return node.count_teams(self, needs)
        must_be_fair = bool(needs.shuffling) or needs.needs_equal_lanes
        if not must_be_fair or not node.has_sizes:
            return needs.lanes
        if node.is_small:
            return _teams_for_small_source(node, needs.lanes, needs.shuffling)
        teams = _teams_under_a_filter(node, needs) if needs.is_filtered else needs.lanes
        return largest_divisor(teams, self._count_affordable_teams(node, needs))

    def _count_affordable_teams(self, source: Source, needs: Needs) -> float:
        """Each lane holds a place of every source. With very many sources, lanes of one rank therefore share theirs."""
        place_bytes = min(SIZES.whole_group, source.footprint.place_bytes)
        teams_of_a_rank = SIZES.places_of_a_rank / max(1, self._source_count * place_bytes)
        if needs.is_sliced or teams_of_a_rank >= LANES_PER_RANK:
            return needs.lanes
        return largest_divisor(LANES_PER_RANK, teams_of_a_rank) * math.ceil(needs.all_lanes / LANES_PER_RANK)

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

    def fits_one_piece(self, node: AnyNode) -> bool:
        """Whether running it as one lane costs next to nothing more than running it as many."""
        if all(source.has_sizes for source in node.find(Source)):
            return self.is_small(node)
        is_read_whole_anyway = isinstance(node, Source) and self.count_files(node) == 1
        return is_read_whole_anyway or (self._has_one_process and not self.lanes_are_pinned)

    def count_units(self, node: AnyNode) -> int:
        return sum(source.units or 0 for source in node.find(Source))

    def count_files(self, node: AnyNode) -> int:
        return min(sum(map(bool, source.weights)) for source in node.find(Source))

    def count_bytes(self, node: AnyNode) -> float:
        return _bytes_on_disk(node)

    def find_densities(self, source: Source, counts_tokens: bool) -> tuple[int, ...]:
        key = id(source), counts_tokens
        if key not in self._densities:
            self._densities[key] = find_densities(source, self._lane_for(source), counts_tokens)
        return self._densities[key]

    def measure_first_rows(self, source: Source) -> float:
        """The mean size of those in the largest file that is read."""
        if not source.included_files:
            return 0
        largest = max(source.included_files, key=source.weights.__getitem__)
        with leaving_bad_data_to_the_run():
            size = measure_file(source, self._lane_for(source), largest)
            return size.nbytes / max(1, size.rows)
        return 0

    def try_out(self, node: AnyNode, read: Callable[[RowStream], T]) -> T:
        """The node may be a changed copy of one in the recipe."""
        original = node if id(node) in self._branches else node.inputs()[""]
        return self._read_alone(node, self._branches[id(original)], False, read)

    def measure_rows(self, node: AnyNode, enough: float) -> float:
        def extrapolate(rows: RowStream) -> float:
            seen = 0
            while seen < enough and (block := rows.next(_TRIED_ROWS)):
                seen += len(block)
                if seen >= _TRIED_ROWS and rows.done:  # a generator does not tell how far it is
                    return seen / min(1, rows.done)
            return seen

        if id(node) not in self._measured_rows:
            rows = enough
            with leaving_bad_data_to_the_run():
                rows = self._read_alone(node, self._branches[id(node)], True, extrapolate)
            self._measured_rows[id(node)] = rows
        return self._measured_rows[id(node)]

    def share_kept(self, node: AnyNode | None) -> float:
        sources = node.find(Source) if node else []
        if not node or node.endless or not all(source.has_sizes for source in sources):
            return 1
        rows = max(1, sum(self.size(source).rows for source in sources))
        return min(1, max(_LEAST_SHARE, self.measure_rows(node, rows) / rows))

    def _lane_for(self, source: Source) -> Lane:
        return self._builder.lane_for(self._branches[id(source)], source)

    def _source_size(self, source: Source) -> Size:
        if id(source) not in self._sizes:
            size = Size.guess(source.nbytes)
            with leaving_bad_data_to_the_run():
                size = self._measure(source) if source.has_sizes else self._count(source)
            start, stop = source.rows
            self._sizes[id(source)] = size if stop is None else size.at_most(stop - start)
        return self._sizes[id(source)]

    def _measure(self, source: Source) -> Size:
        """From the first piece of the largest file. Few large files may differ a lot, so then of each."""
        if not source.nbytes:
            return Size(0, 0)
        files = [source.largest_file]
        if not source.is_small and len(source.weights) <= _MEASURED_FILES:
            files = source.included_files
        sizes = [measure_file(source, self._lane_for(source), file) for file in files]
        measured = Size(sum(size.rows for size in sizes), sum(size.nbytes for size in sizes))
        return measured.times(source.nbytes / max(1, sum(source.weights[file] for file in files)))

    def _count(self, source: Source) -> Size:
        """A stream without sizes is counted if it is short. A chain of datasets goes by the size of its files."""
        if source.reader.files:
            return Size.guess(sum(file.size for file in source.reader.files))
        return self.try_out(source, _size_if_short)


def _size_if_short(stream: RowStream) -> Size:
    rows = nbytes = 0
    while block := stream.next(max(1, stream.rows_at_hand())):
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


def _teams_for_small_source(source: Source, lanes: int, shuffling: Shuffling | None) -> int:
    """So few that each is a fair sample. Large data keeps all lanes, since sharing it would cost more than it gains."""
    if lanes == 1 or not source.nbytes:
        return lanes
    files = [file for file, weight in enumerate(source.weights) if weight]
    if len(files) >= _UNEVEN_UNITS * lanes:
        return lanes
    unit_sizes = [source.reader.unit_size(file) for file in files[:: -(-len(files) // _SIZED_FILES)]]
    unit_bytes = [each.unit_bytes for each in unit_sizes if each]
    unit_rows = [each.unit_rows for each in unit_sizes if each and each.unit_rows is not None]
    units = source.nbytes / np.mean(unit_bytes) if unit_bytes else math.inf
    is_even = bool(unit_bytes) and _are_alike(unit_bytes) and _are_alike(unit_rows)
    fair_teams = round(min(units, 1e9)) / (_EVEN_UNITS if is_even else _UNEVEN_UNITS)

    fits_windows = shuffling and unit_rows and units * np.mean(unit_rows) <= shuffling.buffer_size * lanes
    if is_even and fair_teams >= 2 * lanes and not fits_windows:
        return lanes
    ranks = largest_divisor(lanes, lanes / LANES_PER_RANK)  # a rank's lanes are then all in one team
    return largest_divisor(ranks, min(fair_teams, source.nbytes / SIZES.least_team))


def _teams_under_a_filter(source: Source, needs: Needs) -> int:
    """No weights tell what a filter leaves of each file. So of few large ones, a rank's lanes all get rows of each."""
    if len(source.weights) > FEW_FILES:
        return needs.lanes
    ranks = math.ceil(needs.all_lanes / LANES_PER_RANK)
    return largest_divisor(needs.lanes, max(ranks, (source.units or 0) / FEW_UNITS))


def _are_alike(values: list[float]) -> bool:
    return not values or bool(np.std(values) <= _MOST_VARIATION * np.mean(values))
