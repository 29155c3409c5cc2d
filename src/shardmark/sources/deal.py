"""Dealing files to lanes without an index: lay them end to end by size, and cut equal ranges."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from shardmark.randomness import permutation


class Span(NamedTuple):
    """A fraction of a file. Neighbours use the same fraction, so whatever it is snapped to, they meet."""

    file: int
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)
    lanes: float = 0  # how many lanes' shares the whole file makes
    crowded: bool = False  # whether the source has fewer units than lanes

    def cut(self, units: int) -> range:
        """Of so many equal units of the file, those whose middle is in the span."""
        return range(math.ceil(self.low * units - Fraction(1, 2)), math.ceil(self.high * units - Fraction(1, 2)))

    def splits(self, units: int) -> bool:
        """Whether lanes must share the file's units (row groups, or the whole stream) to get like amounts."""
        return self.crowded or self.lanes > 2 * units

    def counts_faults(self) -> bool:
        """Whether this span is the one, of those that read a stream, that counts it as corrupt."""
        return not self.splits(1) or not self.low


def default_spread(lanes: int, seekable: bool) -> int:
    """Each place costs memory and requests; many lanes mix a step well enough among themselves."""
    return max(1, min(10, 640 // lanes) if seekable else min(2, 128 // lanes))


@cache
def _by_low_bits(count: int) -> dict[int, int]:
    """Each number's rank when sorted by its lowest bit first. Those equal modulo a power of two end up adjacent."""
    return {number: at for at, number in enumerate(sorted(range(count), key=lambda n: f"{n:032b}"[::-1]))}


class Deal:
    """One pass over a source. Place ``i`` goes to share ``i % lanes``, so a lane's places lie all over the data.

    ``units`` estimates the pieces that are best read whole. Places are cut at multiples of their mean size.
    """

    def __init__(self, weights: Sequence[int], units: int, lanes: int, spread: int, seed: int | None) -> None:
        self._order = np.arange(len(weights)) if seed is None else permutation(len(weights), seed)
        self._starts = np.concatenate([[0], np.cumsum(np.asarray(weights, dtype=np.int64)[self._order])])
        self._total, self.lanes = int(self._starts[-1]), lanes
        self._crowded, self._units = units < lanes, max(units, lanes)
        few = spread > 1 and self._units < 2 * spread * lanes
        self._places = self._units if few else spread * lanes

    def places(self, share: int) -> range:
        if self._crowded:  # lanes share files: let those that a rank or a worker hosts together be neighbours
            share = _by_low_bits(self.lanes)[share]
        return range(share, self._places, self.lanes)

    def spans(self, place: int, skip: int = 0) -> Iterator[Span]:
        """The files of a place, less the first ``skip``."""
        low, high = self._edge(place), self._edge(place + 1)
        for at in self._slots(place)[skip:]:
            start, weight = int(self._starts[at]), int(self._starts[at + 1] - self._starts[at])
            fractions = (min(Fraction(1), max(Fraction(0), (edge - start) / (weight or 1))) for edge in (low, high))
            first, last = fractions if weight else (Fraction(0), Fraction(0))
            yield Span(int(self._order[at]), first, last, weight * self.lanes / self._total, self._crowded)

    def readers(self, file: int, shares: Sequence[int]) -> int:
        """How many places of these shares touch a file."""
        at = int(np.flatnonzero(self._order == file)[0])
        return sum(at in self._slots(place) for share in shares for place in self.places(share))

    def _edge(self, place: int) -> Fraction:
        each, extra = divmod(self._units, self._places)
        return Fraction((place * each + min(place, extra)) * self._total, self._units)

    def _slots(self, place: int) -> range:
        first = np.searchsorted(self._starts, math.floor(self._edge(place)), side="right") - 1
        return range(int(first), int(np.searchsorted(self._starts, math.ceil(self._edge(place + 1)))))
