"""The arithmetic of the order, free of I/O.

The order takes one run from each lane in turn, passes over dry lanes, and puts their short last runs at the end.
``ends`` maps each lane that is known to be dry to its number of samples.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Piece(NamedTuple):
    """Consecutive samples of one run, numbered within their lane."""

    lane: int
    start: int
    stop: int


def consumed(lanes: Sequence[int], run: int, ends: Mapping[int, int], position: int) -> dict[int, int]:
    """How many samples of each lane lie before a position. ``ends`` must hold every lane that ran dry before it."""
    full = {lane: ends[lane] // run for lane in lanes if lane in ends}
    turn, alive = 0, len(lanes)
    for last in sorted(full.values()):
        cost = (last - turn) * alive * run
        if cost > position:
            break
        position, turn, alive = position - cost, last, alive - 1
    if alive:
        turns, position = divmod(position, alive * run)
        turn += turns
    counts = {}
    for lane in lanes:
        if full.get(lane, math.inf) > turn:
            whole, part = turn, min(position, run)
        else:
            whole, part = full[lane], 0 if alive else min(position, ends[lane] % run)
        counts[lane] = whole * run + part
        position -= part
    return counts


def walk(
    counts: Mapping[int, int], run: int, ends: Mapping[int, int], probe: Callable[[int, int], None]
) -> Iterator[Piece]:
    """The order from ``counts`` on. ``probe(lane, turn)`` must add the lane to ``ends`` if that run is not full."""
    alive = [lane for lane, count in counts.items() if lane not in ends or count < ends[lane] // run * run]
    turn = min((counts[lane] // run for lane in alive), default=0)
    while alive:
        stop, lanes, alive = (turn + 1) * run, alive, []
        for lane in lanes:
            if counts[lane] < stop:
                probe(lane, turn)
                if ends.get(lane, stop) < stop:
                    continue
                yield Piece(lane, max(counts[lane], stop - run), stop)
            alive.append(lane)
        turn += 1
    for lane, count in counts.items():
        start = max(count, ends[lane] // run * run)
        if start < ends[lane]:
            yield Piece(lane, start, ends[lane])


def size(pieces: Iterable[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


class Cutter:
    """Takes any number of samples off the front of some pieces, looking no further than it must."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = iter(pieces)
        self._rest: Piece | None = None

    def take(self, count: int) -> list[Piece]:
        taken = []
        while count and (piece := self._rest or next(self._pieces, None)):
            lane, start, stop = piece
            self._rest = None
            if start + count < stop:
                piece, self._rest = Piece(lane, start, start + count), Piece(lane, start + count, stop)
            taken.append(piece)
            count -= piece.stop - start
        return taken

    def rest(self) -> list[Piece]:
        return ([self._rest] if self._rest else []) + list(self._pieces)


def deal_in_order(step: Sequence[Piece], world_size: int, batch_size: int) -> list[list[Piece]]:
    """Give each rank the next batch. On several ranks, a short step is filled up at its end with repeats."""
    if world_size == 1:
        return [list(step)]
    cutter = Cutter(step)
    batches = [batch for _ in range(world_size) if (batch := cutter.take(batch_size))]
    batches[-1] = Cutter(batches[-1] * batch_size).take(batch_size)
    return [batches[rank % len(batches)] for rank in range(world_size)]


@dataclass(frozen=True)
class Topology:
    """Which rank reads which lanes and gets which samples, from ``position`` on."""

    lanes: int
    run: int
    world_size: int
    batch_size: int
    position: int = 0

    @property
    def divides(self) -> bool:
        """Whether each rank can fill its batches from lanes that no other rank reads."""
        return self.world_size == 1 or (self.lanes % self.world_size == 0 and self.batch_size % self.run == 0)

    @property
    def _period(self) -> int:
        # A rank's batches fall on the same samples of a turn again and again, this far apart.
        return math.gcd(self.world_size * self.batch_size, self.lanes * self.run)

    def owner(self, lane: int) -> int:
        """The one reader of a lane that speaks for it."""
        if self.divides:
            return lane % self.world_size
        return (lane * self.run - self.position) % self._period // self.batch_size

    def reads(self, rank: int, lane: int) -> bool:
        """Whether a rank gets samples of a lane while no lane is dry."""
        if self.divides:
            return lane % self.world_size == rank
        gap = (lane * self.run - self.position - rank * self.batch_size) % self._period
        return gap < self.batch_size or gap + self.run > self._period

    def lanes_of(self, rank: int) -> list[int]:
        return [lane for lane in range(self.lanes) if self.reads(rank, lane)]

    def deal(self, step: Sequence[Piece], ends: Mapping[int, int]) -> list[list[Piece]]:
        """Each rank's batch. Ranks keep to their own lanes, and what one has too much goes to those that lack."""
        if self.world_size == 1:
            return [list(step)]
        lane, _, stop = step[-1]
        in_short_runs = lane in ends and stop > ends[lane] // self.run * self.run
        if not self.divides or in_short_runs or size(step) < self.world_size * self.batch_size:
            return deal_in_order(step, self.world_size, self.batch_size)
        own: list[list[Piece]] = [[] for _ in range(self.world_size)]
        for piece in step:
            own[piece.lane % self.world_size].append(piece)
        if not ends:
            return own
        cutters = [Cutter(pieces) for pieces in own]
        batches = [cutter.take(self.batch_size) for cutter in cutters]
        spare = Cutter(piece for cutter in cutters for piece in cutter.rest())
        return [batch + spare.take(self.batch_size - size(batch)) for batch in batches]
