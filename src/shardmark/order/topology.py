"""Which rank reads which lanes, and which rank gets which samples of a step. It never changes what a step holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardmark.order.sequence import Piece, PieceQueue, count_samples

LANES_PER_RANK = 8
"""The default. It lets a job halve, or grow up to eightfold, with each lane still on one rank."""


def batches_in_order(step: Sequence[Piece], world_size: int, batch_size: int) -> list[list[Piece]]:
    """Give each rank the next batch. On several ranks, a short step is filled up at its end with repeats."""
    if world_size == 1:
        return [list(step)]
    queue = PieceQueue(step)
    batches = [batch for _ in range(world_size) if (batch := queue.take(batch_size))]
    batches[-1] = PieceQueue(batches[-1] * batch_size).take(batch_size)
    return [batches[rank % len(batches)] for rank in range(world_size)]


@dataclass(frozen=True)
class Topology:
    """A world size and a batch size, laid over lanes and runs from ``position`` on."""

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
    def step_size(self) -> int:
        return self.world_size * self.batch_size

    def owner(self, lane: int) -> int:
        """The one reader of a lane that speaks for it."""
        if self.divides:
            return lane % self.world_size
        return self._offset(lane) // self.batch_size

    def reads(self, rank: int, lane: int) -> bool:
        """Whether a rank gets samples of a lane while no lane is dry."""
        if self.divides:
            return lane % self.world_size == rank
        after_batch_start = (self._offset(lane) - rank * self.batch_size) % self._period
        starts_in_batch = after_batch_start < self.batch_size
        reaches_into_batch = after_batch_start + self.run > self._period
        return starts_in_batch or reaches_into_batch

    def lanes_of(self, rank: int) -> list[int]:
        return [lane for lane in range(self.lanes) if self.reads(rank, lane)]

    def batches(self, step: Sequence[Piece], ends: Mapping[int, int]) -> list[list[Piece]]:
        """Each rank's batch. Ranks keep to their own lanes, and what one has too much goes to those that lack."""
        if self.world_size == 1:
            return [list(step)]
        last = step[-1]
        in_short_runs = last.lane in ends and last.stop > ends[last.lane] // self.run * self.run
        if not self.divides or in_short_runs or count_samples(step) < self.step_size:
            return batches_in_order(step, self.world_size, self.batch_size)

        own: list[list[Piece]] = [[] for _ in range(self.world_size)]
        for piece in step:
            own[piece.lane % self.world_size].append(piece)
        if not ends:
            return own
        queues = [PieceQueue(pieces) for pieces in own]
        batches = [queue.take(self.batch_size) for queue in queues]
        spare = PieceQueue(piece for queue in queues for piece in queue.rest())
        return [batch + spare.take(self.batch_size - count_samples(batch)) for batch in batches]

    @property
    def _period(self) -> int:
        """A rank's batches fall on the same samples of a turn again and again, this far apart."""
        return math.gcd(self.step_size, self.lanes * self.run)

    def _offset(self, lane: int) -> int:
        """Where within that period the lane's runs begin."""
        return (lane * self.run - self.position) % self._period
