"""Spans of files, and the dealing of shards to lanes for a source that has no sizes. layout.py deals all others.

The shards are laid end to end by their weights and cut into equal ranges, called places.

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
    """A fraction of a file. One span's ``high`` is the next one's ``low``, so they meet however a reader rounds them.

    Only a ``Deal`` sets ``lanes`` and ``crowded``.
    """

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


def default_spread(lanes: int) -> int:
    """How many places a lane reads at once. Each costs memory, and many lanes mix a batch well enough with one each."""
    return max(1, min(2, 128 // lanes))


@cache
def ranks_by_low_bits(count: int) -> dict[int, int]:
    """Each number's rank when sorted by its lowest bit first. Those equal modulo a power of two end up adjacent."""
    ordered = sorted(range(count), key=lambda number: f"{number:032b}"[::-1])
    return {number: rank for rank, number in enumerate(ordered)}


class Deal:
    """Which lane reads what in one pass. Place ``i`` goes to share ``i % lanes``, so a lane's lie all over the data.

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
        """A span for each file that a place touches, without the first ``skip`` of them."""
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
