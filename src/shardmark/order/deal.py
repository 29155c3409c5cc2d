"""Dealing files to lanes without an index: lay them end to end by size, and cut equal ranges, called places.

A *unit* is a part of a file that is best read whole: a row group, or all of a compressed file.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from shardmark.order.seeds import permutation

_HALF = Fraction(1, 2)


class Span(NamedTuple):
    """A fraction of a file. Neighbours use the same fraction, so whatever it is snapped to, they meet."""

    file: int
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)
    lanes: float = 0  # how many lanes' shares the whole file makes
    crowded: bool = False  # whether the source has fewer units than lanes

    def cut(self, count: int) -> range:
        """Of so many equal parts of the file, those whose middle is in the span."""
        return range(math.ceil(self.low * count - _HALF), math.ceil(self.high * count - _HALF))

    def splits_units(self, units: int) -> bool:
        """Whether lanes must share the rows of the file's units to get like amounts."""
        return self.crowded or self.lanes > 2 * units


def default_spread(lanes: int, seekable: bool) -> int:
    """Each place costs memory and requests; many lanes mix a step well enough among themselves."""
    places = min(10, 640 // lanes) if seekable else min(2, 128 // lanes)
    return max(1, places)


@cache
def ranks_by_low_bits(count: int) -> dict[int, int]:
    """Each number's rank when sorted by its lowest bit first. Those equal modulo a power of two end up adjacent."""
    ordered = sorted(range(count), key=lambda number: f"{number:032b}"[::-1])
    return {number: rank for rank, number in enumerate(ordered)}


class Deal:
    """One pass over a source. Place ``i`` goes to share ``i % lanes``, so a lane's places lie all over the data.

    ``weights`` are the files' sizes. Places are cut at multiples of the mean size of a unit.
    """

    def __init__(self, weights: Sequence[int], units: int, lanes: int, spread: int, seed: int | None) -> None:
        self._files = np.arange(len(weights)) if seed is None else permutation(len(weights), seed)
        ordered_weights = np.asarray(weights, dtype=np.int64)[self._files]
        self._starts = np.concatenate([[0], np.cumsum(ordered_weights)])
        self._total = int(self._starts[-1])
        self._lanes = lanes
        self._crowded = units < lanes
        self._units = max(units, lanes)
        one_unit_each = spread > 1 and self._units < 2 * spread * lanes
        self._places = self._units if one_unit_each else spread * lanes

    def places(self, share: int) -> range:
        if self._crowded:  # lanes share files: let those that a rank or a worker hosts together be neighbours
            share = ranks_by_low_bits(self._lanes)[share]
        return range(share, self._places, self._lanes)

    def spans(self, place: int, skip: int = 0) -> Iterator[Span]:
        """The files of a place, less the first ``skip``."""
        edges = self._edge(place), self._edge(place + 1)
        for slot in self._slots(place)[skip:]:
            start = int(self._starts[slot])
            weight = int(self._starts[slot + 1]) - start
            low, high = (_fraction_of(edge - start, weight) for edge in edges)
            yield Span(int(self._files[slot]), low, high, weight * self._lanes / self._total, self._crowded)

    def count_readers(self, file: int, shares: Sequence[int]) -> int:
        """How many places of these shares touch a file."""
        slot = int(np.flatnonzero(self._files == file)[0])
        return sum(slot in self._slots(place) for share in shares for place in self.places(share))

    def _edge(self, place: int) -> Fraction:
        """The byte at which a place begins."""
        units_each, extra = divmod(self._units, self._places)
        units_before = place * units_each + min(place, extra)
        return Fraction(units_before * self._total, self._units)

    def _slots(self, place: int) -> range:
        """The positions, end to end, of the files that a place touches."""
        first = np.searchsorted(self._starts, math.floor(self._edge(place)), side="right") - 1
        stop = np.searchsorted(self._starts, math.ceil(self._edge(place + 1)))
        return range(int(first), int(stop))


def _fraction_of(offset: Fraction, weight: int) -> Fraction:
    if not weight:
        return Fraction(0)
    return min(Fraction(1), max(Fraction(0), offset / weight))
