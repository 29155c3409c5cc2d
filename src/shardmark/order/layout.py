"""Lays one pass over a source out on lanes, without an index, so that each lane gets a fair sample of equal size.

1. Files are cut into places of about one size, at the edges of their *units*: row groups, or whole streams.
2. Each *band*, so many consecutive places as there are lanes, gives one place to each lane.
3. Where sizes differ, the lanes' loads are evened out. Two lanes may then share the rows of a place.
4. A shuffled lane gives each place a stretch of the time from 0 to 1, so that several are open at any moment.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmark.order.deal import Span, ranks_by_low_bits
from shardmark.order.seeds import derive_seed, random_keys
from shardmark.order.sizes import SIZES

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


class Shuffling(NamedTuple):
    """The arguments of ``shuffle``."""

    seed: Annotated[int, msgspec.Meta(ge=0)]
    buffer_size: Annotated[int, msgspec.Meta(ge=1)]
    spread: Annotated[int, msgspec.Meta(ge=1)] | None


class Spread(NamedTuple):
    cuts: int = 1  # a lane's data is cut into at least so many places, if it can be
    open: int = 1  # at most so many are open at a time


class Layout:
    """``weights`` are the files' sizes. ``unit_bytes`` is None if a file is one unit, and ``seed`` if unshuffled.

    A lane's load may be off by the fraction ``tolerance`` before a place is shared.
    """

    def __init__(
        self,
        weights: Sequence[int],
        unit_bytes: float | None,
        lanes: int,
        spread: Spread,
        seed: int | None,
        tolerance: float,
    ) -> None:
        self._spread = spread
        self._seed = seed
        sizes = np.asarray(weights, dtype=np.int64)
        self._units = (
            np.ones_like(sizes) if unit_bytes is None else np.maximum(1, np.rint(sizes / unit_bytes)).astype(int)
        )
        place_bytes = _place_bytes(max(1, int(sizes.sum())) / lanes, spread.cuts)
        self._cuts = np.where(sizes > 0, np.clip(np.ceil(sizes / place_bytes - _SLACK), 1, self._units), 0).astype(int)

        self._files = np.repeat(np.arange(len(sizes)), self._cuts)
        self._index_in_file = np.arange(len(self._files)) - (np.cumsum(self._cuts) - self._cuts)[self._files]
        first_units, stop_units = self._unit_range(np.arange(len(self._files)))
        self._weights: NDArray[Any] = sizes[self._files] * ((stop_units - first_units) / self._units[self._files])

        self._line = _in_columns(len(self._files), lanes, seed)  # all places end to end, lane after lane
        self._edges = _even_edges(self._weights[self._line], lanes, tolerance)
        shares_places = any(edge.fraction for edge in self._edges)
        # Lanes that share a place should be in one process, which reads it once. Those are equal in their low bits.
        self._turn_of = ranks_by_low_bits(lanes) if shares_places else range(lanes)

    def places(self, lane: int) -> list[Place]:
        """In the order in which they open."""
        turn = self._turn_of[lane]
        start, stop = self._edges[turn], self._edges[turn + 1]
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
        edges = [self._edges[self._turn_of[lane] : self._turn_of[lane] + 2] for lane in lanes]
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
            return sorted(whole + timed, key=lambda place: (place.opens, place.number))
        weights = self._weights[[place.number for place in whole]]
        middles = np.cumsum(weights) - weights / 2
        rows = (middles * self._spread.open / weights.sum()).astype(int)
        keys = random_keys(len(whole), seed)
        for row in np.unique(rows):
            members = np.flatnonzero(rows == row)
            members = members[np.argsort(keys[members])]
            ends = np.cumsum(weights[members])
            times = [0.0, *(ends / ends[-1]).tolist()]
            timed += [whole[i]._replace(opens=times[n], closes=times[n + 1]) for n, i in enumerate(members)]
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


def _even_edges(weights: NDArray[Any], lanes: int, tolerance: float) -> list[_Edge]:
    starts = np.concatenate([[0], np.cumsum(weights)])
    total, offset = float(starts[-1]), 0.0
    edges = [_Edge(0)]
    for lanes_left in range(lanes, 1, -1) if len(weights) else ():
        load = (total - offset) / lanes_left
        offset += load
        place = int(np.searchsorted(starts, offset, side="right")) - 1
        nearest = place + int(offset - starts[place] > weights[place] / 2)
        if abs(starts[nearest] - offset) <= tolerance * load:
            offset = float(starts[nearest])
            edges.append(_Edge(nearest))
        else:
            edges.append(_Edge(place, float((offset - starts[place]) / weights[place])))
    return edges + [_Edge(len(weights))] * (lanes + 1 - len(edges))
