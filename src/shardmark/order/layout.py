"""Lays one pass over a source out on lanes, without an index, so that each lane gets a fair sample of equal size.

1. Files are cut into places of about one size, at the edges of their *units*: row groups, or whole streams.
2. Each *band*, so many consecutive places as there are lanes, gives one place to each lane.
3. Where sizes differ, the lanes' loads are evened out. Two lanes may then share the rows of a place.
4. A shuffled lane gives each place a stretch of the time from 0 to 1, so that several are open at any moment.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmark.order.deal import Span, ranks_by_low_bits
from shardmark.order.seeds import derive_seed, random_keys
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK

_LEAST_PLACES = 10  # of a lane, for it to be a fair sample
_MOST_PLACES_IN_A_ROW = 32
_SLACK = 0.2  # of a place, by which a file may exceed its places

EVERY_ROW = (0.0, 1.0)


class Place(NamedTuple):
    number: int  # among all lanes' places, in the order of the data
    span: Span
    share: tuple[float, float]  # of the span's rows
    opens: float = 0
    closes: float = 1
    sequence: int = 0  # a lane's whole places that have the same are read one after another


class Shuffling(NamedTuple):
    """The arguments of ``shuffle``."""

    seed: Annotated[int, msgspec.Meta(ge=0)]
    buffer_size: Annotated[int, msgspec.Meta(ge=1)]
    spread: Annotated[int, msgspec.Meta(ge=1)] | None


class Spread(NamedTuple):
    cuts: int = 1  # a lane's data is cut into at least so many places, if it can be
    open: int = 1  # at most so many are open at a time


class Balance(NamedTuple):
    """How the lanes' loads are evened out."""

    tolerance: float  # the fraction by which a load may be off before a place is shared
    densities: Sequence[int] = ()  # of the files, if equal bytes do not make equal numbers of samples
    shares_within_ranks: bool = False
    least_place: int = 0  # in bytes


class Layout:
    """``weights`` are the files' sizes. ``unit_bytes`` is None if a file is one unit, and ``seed`` if unshuffled."""

    def __init__(
        self,
        weights: Sequence[int],
        unit_bytes: float | None,
        lanes: int,
        spread: Spread,
        seed: int | None,
        balance: Balance,
    ) -> None:
        self._spread = spread
        self._seed = seed
        self._is_weighed = bool(balance.densities)
        sizes = np.asarray(weights, dtype=np.int64)
        self._units = (
            np.ones_like(sizes) if unit_bytes is None else np.maximum(1, np.rint(sizes / unit_bytes)).astype(int)
        )
        lane_bytes = max(1, int(sizes.sum())) / lanes
        if balance.densities and sizes.any():  # from here on, a byte stands for the same number of samples in all files
            samples = sizes * np.asarray(balance.densities, dtype=float)
            sizes = np.ceil(samples * (sizes.sum() / samples.sum())).astype(np.int64)
        place_bytes = max(_place_bytes(lane_bytes, spread.cuts), min(balance.least_place, lane_bytes))
        self._cuts = np.where(sizes > 0, np.clip(np.ceil(sizes / place_bytes - _SLACK), 1, self._units), 0).astype(int)

        self._files = np.repeat(np.arange(len(sizes)), self._cuts)
        self._index_in_file = np.arange(len(self._files)) - (np.cumsum(self._cuts) - self._cuts)[self._files]
        first_units, stop_units = self._unit_range(np.arange(len(self._files)))
        self._weights: NDArray[Any] = sizes[self._files] * ((stop_units - first_units) / self._units[self._files])

        self._line = _in_columns(len(self._files), lanes, seed)  # all places end to end, lane after lane
        together = math.gcd(lanes, LANES_PER_RANK) if balance.shares_within_ranks else 1
        self._edges = _even_edges(self._weights[self._line], lanes, balance.tolerance, together)
        self._slot_of: Mapping[int, int] | range = range(lanes)
        if any(edge.fraction for edge in self._edges):  # lanes that share a place should be in one process
            self._slot_of = _slots_by_rank(lanes) if balance.shares_within_ranks else ranks_by_low_bits(lanes)

    def places(self, lane: int) -> list[Place]:
        """In the order in which they open."""
        slot = self._slot_of[lane]
        start, stop = self._edges[slot], self._edges[slot + 1]
        places = []
        for index in range(start.place, stop.place + bool(stop.fraction)):
            low = start.fraction if index == start.place else 0.0
            high = stop.fraction if index == stop.place else 1.0
            number = int(self._line[index])
            places.append(Place(number, self._span(number), (low, high)))
        places.sort()
        return places if self._seed is None else self._in_time(places, derive_seed(self._seed, lane))

    def count_sharers(self, place: Place, lanes: Sequence[int]) -> int:
        """How many of these lanes have rows of a place."""
        edges = [self._edges[self._slot_of[lane] : self._slot_of[lane] + 2] for lane in lanes]
        index = int(np.flatnonzero(self._line == place.number)[0])
        return sum(start.place <= index < stop.place + bool(stop.fraction) for start, stop in edges)

    def _unit_range(self, numbers: NDArray[np.intp]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        files, index = self._files[numbers], self._index_in_file[numbers]
        units, cuts = self._units[files], self._cuts[files]
        return index * units // cuts, (index + 1) * units // cuts

    def _span(self, number: int) -> Span:
        file = int(self._files[number])
        [first], [stop] = self._unit_range(np.array([number]))
        units = int(self._units[file])
        return Span(file, Fraction(int(first), units), Fraction(int(stop), units))

    def _in_step(self, place: Place) -> Place:
        """A shared place is open as long as others are, and at the same time in all the lanes that share it."""
        length = min(1.0, self._spread.open * (len(self._edges) - 1) / len(self._files))
        opens = (1 - length) * derive_seed(self._seed, "shared", place.number) / 2.0**64
        return place._replace(opens=opens, closes=opens + length)

    def _in_time(self, places: list[Place], seed: int) -> list[Place]:
        """Neighbours in the data follow each other in a random order, so those open at once lie all over it."""
        whole = [place for place in places if place.share == EVERY_ROW]
        timed = [self._in_step(place) for place in places if place.share != EVERY_ROW]
        if len(whole) <= self._spread.open:
            whole = [place._replace(sequence=number) for number, place in enumerate(whole)]
            return sorted(whole + timed, key=lambda place: (place.opens, place.number))
        weights = self._weights[[place.number for place in whole]]
        # Whole files of long rows weigh little. By weight, all of them would be read in one short stretch of the pass.
        widths = np.ones_like(weights) if self._is_weighed else weights
        middles = np.cumsum(widths) - widths / 2
        rows = (middles * self._spread.open / widths.sum()).astype(int)
        keys = random_keys(len(whole), seed)
        for row in np.unique(rows):
            members = np.flatnonzero(rows == row)
            members = members[np.argsort(keys[members])]
            ends = np.cumsum(weights[members])
            times = [0.0, *(ends / ends[-1]).tolist()]
            for slot, member in enumerate(members):
                timed.append(whole[member]._replace(opens=times[slot], closes=times[slot + 1], sequence=int(row)))
        return sorted(timed, key=lambda place: (place.opens, place.number))


def _place_bytes(lane_bytes: float, cuts: int) -> float:
    places = min(max(lane_bytes / SIZES.long_place, _LEAST_PLACES, cuts), _MOST_PLACES_IN_A_ROW * cuts)
    return max(lane_bytes / places, min(SIZES.least_place, lane_bytes / cuts))


def _in_columns(places: int, lanes: int, seed: int | None) -> NDArray[np.intp]:
    """The places' numbers, as one of each band, then another of each band, and so on."""
    bands, columns = np.divmod(np.arange(places), lanes)
    if seed is not None and places:
        band_sizes = np.minimum(lanes, places - bands * lanes)
        shift = seed % lanes  # so that a short last band does not always go to the same lanes
        shuffled = np.lexsort((random_keys(places, seed), bands))
        columns[shuffled] = (columns * lanes // band_sizes + shift) % lanes
    return np.lexsort((bands, columns))


class _Edge(NamedTuple):
    """Where one lane's places end and the next one's begin: in front of a place, or after a fraction of its rows."""

    place: int
    fraction: float = 0


@cache
def _slots_by_rank(lanes: int) -> dict[int, int]:
    """Lane ``i`` is on rank ``i % ranks``. This puts a rank's lanes side by side, also on half as many ranks."""
    powers_of_two = lanes & -lanes
    odd_factor, slot_of = lanes // powers_of_two, ranks_by_low_bits(powers_of_two)
    return {lane: lane % odd_factor * powers_of_two + slot_of[lane // odd_factor] for lane in range(lanes)}


def _even_edges(weights: NDArray[Any], lanes: int, tolerance: float, together: int) -> list[_Edge]:
    """So many lanes are ``together`` on a rank. Ranks are evened out first, so that few places lie on two."""
    if not len(weights):
        return [_Edge(0)] * (lanes + 1)
    starts = np.concatenate([[0], np.cumsum(weights)])
    of_ranks = _even_offsets(starts, 0.0, float(starts[-1]), lanes // together, tolerance)
    offsets = [each for pair in pairwise(of_ranks) for each in _even_offsets(starts, *pair, together, tolerance)[:-1]]
    places = np.searchsorted(starts, offsets, side="right") - 1
    fractions = (offsets - starts[places]) / np.append(weights, 1)[places]
    return [*map(_Edge, places.tolist(), fractions.tolist()), _Edge(len(weights))]


def _even_offsets(starts: NDArray[Any], low: float, high: float, parts: int, tolerance: float) -> list[float]:
    """The edges of so many like parts between two offsets. One that is near the start of a place is moved there."""
    offsets = [low]
    for parts_left in range(parts, 1, -1):
        load = (high - offsets[-1]) / parts_left
        offset = offsets[-1] + load
        place = min(int(np.searchsorted(starts, offset, side="right")), len(starts) - 1) - 1
        nearest = float(starts[place + int(offset - starts[place] > (starts[place + 1] - starts[place]) / 2)])
        is_near = abs(nearest - offset) <= tolerance * load and offsets[-1] <= nearest <= high
        offsets.append(nearest if is_near else offset)
    return [*offsets, high]
