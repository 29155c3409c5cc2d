"""Which rank reads which lanes, and which rank gets which samples of a step. It never changes what a step holds.

Lane ``i`` is read by rank ``i % world_size``. A rank keeps its own samples of a step, and what it has too many of goes
to the ranks that lack some. Ranks that cannot hand samples over share lanes instead, in the cheaper of two ways.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from shardmark.order.sequence import Piece, PieceQueue, count_samples

LANES_PER_RANK = 8
"""The default. A job that loses ranks then has nearly the same number of lanes on each of the others."""


def divisors(lanes: int) -> set[int]:
    """The numbers of ranks, or of teams, among which so many lanes divide evenly."""
    small = {size for size in range(1, math.isqrt(lanes) + 1) if lanes % size == 0}
    return small | {lanes // size for size in small}


def largest_divisor(lanes: int, limit: float) -> int:
    return max(each for each in divisors(lanes) if each <= max(1, limit))


def short_turn(batch_size: int, lanes: int) -> int:
    """The longest turn with which a batch draws on so many lanes of a rank, and ends with a turn."""
    return largest_divisor(batch_size, batch_size / min(lanes, LANES_PER_RANK))


def batches_in_order(step: Sequence[Piece], world_size: int) -> list[list[Piece]]:
    """Give each rank the next batch, all of one size. If the step does not divide, its first samples come again."""
    batch_size = math.ceil(count_samples(step) / world_size)
    queue = PieceQueue(itertools.cycle(step))
    return [queue.take(batch_size) for _ in range(world_size)]


class Topology:
    """A world size and a batch size, laid over lanes and turns from ``position`` on."""

    def __init__(
        self,
        lanes: int,
        turn_length: int,
        world_size: int,
        batch_size: int,
        position: int = 0,
        hands_over: bool = False,
    ) -> None:
        self.lanes = lanes
        self.turn_length = turn_length
        self.world_size = world_size
        self.batch_size = batch_size
        self.hands_over = hands_over
        self.step_size = world_size * batch_size
        self.divides = world_size == 1 or (lanes % world_size == 0 and batch_size % turn_length == 0)
        """Whether each rank can fill its batches from its own lanes, while none is dry."""

        self._position = position
        # After so many samples, a rank's batches fall on the same lanes again.
        self._period = math.gcd(self.step_size, lanes * turn_length)
        # The first way to share: all ranks read the lanes that are left when each has as many as the others.
        self._first_shared = lanes if hands_over or self.divides else lanes - lanes % world_size
        # The second: ranks take the batches in order, and each reads the lanes that its batches touch.
        self._in_order = False
        if not hands_over and not self.divides:
            touched = sum(self._touches(0, lane) for lane in range(lanes))
            self._in_order = batch_size % turn_length != 0 or touched <= lanes // world_size + lanes % world_size

    def owner(self, lane: int) -> int:
        """The one reader of a lane that speaks for it."""
        return self._offset(lane) // self.batch_size if self._in_order else lane % self.world_size

    def reads(self, rank: int, lane: int) -> bool:
        if self._in_order:
            return self._touches(rank, lane)
        return lane % self.world_size == rank or lane >= self._first_shared

    def lanes_of(self, rank: int) -> list[int]:
        return [lane for lane in range(self.lanes) if self.reads(rank, lane)]

    def batches(self, step: Sequence[Piece], ends: Mapping[int, int]) -> list[list[Piece]]:
        """Each rank's batch."""
        if self.world_size == 1:
            return [list(step)]
        last = step[-1]
        in_short_turns = last.lane in ends and last.stop > ends[last.lane] // self.turn_length * self.turn_length
        if self._in_order or in_short_turns or count_samples(step) < self.step_size:
            return batches_in_order(step, self.world_size)

        batches: list[list[Piece]] = [[] for _ in range(self.world_size)]
        room = [self.batch_size] * self.world_size
        spare: list[Piece] = []
        for piece in step:
            lane, start, stop = piece
            rank = lane % self.world_size
            kept = min(room[rank], stop - start) if lane < self._first_shared else 0
            room[rank] -= kept
            if kept:
                batches[rank].append(piece if kept == stop - start else Piece(lane, start, start + kept))
            if kept < stop - start:
                spare.append(Piece(lane, start + kept, stop))
        if spare:
            queue = PieceQueue(sorted(spare, key=lambda piece: piece.lane % self.world_size))
            for batch, lacking in zip(batches, room):
                batch += queue.take(lacking)
        return batches

    def _touches(self, rank: int, lane: int) -> bool:
        """Whether a rank that takes its batches in order gets samples of a lane, while no lane is dry."""
        after_batch_start = (self._offset(lane) - rank * self.batch_size) % self._period
        starts_in_batch = after_batch_start < self.batch_size
        reaches_into_batch = after_batch_start + self.turn_length > self._period
        return starts_in_batch or reaches_into_batch

    def _offset(self, lane: int) -> int:
        """Where within the period the lane's turns begin."""
        return (lane * self.turn_length - self._position) % self._period
