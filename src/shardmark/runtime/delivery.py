"""From the turns of lanes to one rank's batches, in the one order.

Steps are planned a little ahead. A rank sends off what others lack of a step when it plans it, and not when it is due.
"""

import copy
from collections import deque
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any

import msgspec

from shardmark import timing
from shardmark.order.sequence import Piece, PieceQueue, count_samples, walk
from shardmark.order.topology import Topology
from shardmark.pipeline.origins import Tag
from shardmark.runtime.adapter import Iteration, Settings, Step
from shardmark.runtime.handover import Part, Receiver, pack, part_of
from shardmark.runtime.turns import TurnBuffer

STEPS_AHEAD = 3


class Ending(Enum):
    """How a rank learns that a lane is dry."""

    NEVER = auto()  # the stream is endless
    LOOKING = auto()  # it reads every lane itself
    VOTING = auto()  # the lane's owner says so


class _PlannedStep(msgspec.Struct):
    position: int
    pieces: list[Piece]  # of all ranks
    samples: int
    own: list[Piece]
    to_give: dict[int, list[Piece]]  # by receiver, until they are sent
    messages: dict[int, bytes] = {}  # by sender
    received: dict[Piece, Part] = {}


class Agreed:
    """What the other ranks already count on. It outlives an exception, so that a retry takes up the same steps."""

    def __init__(self, iteration: Iteration) -> None:
        self.first_counts = iteration.state.lane_counts()
        self.live_lanes = [lane for lane in iteration.owned_lanes if lane not in iteration.state.ends]
        self.told = self.heard = -1  # rounds
        self.steps: deque[_PlannedStep] = deque()


class Delivery:
    """``turns`` must hold the lanes that ``rank`` reads, from the state's known position on."""

    def __init__(
        self,
        iteration: Iteration,
        turns: TurnBuffer,
        topology: Topology,
        rank: int,
        settings: Settings,
        receiver: Receiver | None = None,
    ) -> None:
        self._iteration = iteration
        self._state = iteration.state
        self._turns = turns
        self._topology = topology
        self._rank = rank
        self._receiver = receiver
        self._settings = settings
        self._coordinator = iteration.coordinator if topology.hands_over else None
        if self._coordinator is None or iteration.plan is None:
            iteration.plan = Agreed(iteration)
        self._agreed: Agreed = iteration.plan
        self._dropped: list[Piece] = []  # by drop_last

    def steps(self, ending: Ending) -> Generator[Step, None, None]:
        state, planned = self._state, self._agreed.steps
        if self._coordinator and (ending is Ending.VOTING or not self._topology.divides):
            self._coordinator.open_courier()
        self._forget_delivered()
        start = planned[-1].position + planned[-1].samples if planned else state.known
        counts = state.lane_counts_at(start)
        order = PieceQueue(walk(counts, state.turn_length, state.ends, self._probe(ending)))
        self._catch_up(order)

        position = state.position
        while step := self._plan_from(position, order):
            batch, tags = self._assemble(step)
            padding = -step.samples % self._topology.world_size
            position += step.samples
            yield Step(batch, tags, step.samples, step.samples, padding, self._turns.release(step.pieces))
            self._forget_delivered()
        used = [lane for lane in range(state.lanes) if lane in self._turns and state.ends[lane]]
        self._iteration.last_cursors = self._turns.finish(used)
        self._iteration.is_idle = self._turns.is_idle

    @property
    def _samples_change_hands(self) -> bool:
        return bool(self._coordinator and (self._state.ends or not self._topology.divides))

    def _forget_delivered(self) -> None:
        planned = self._agreed.steps
        while planned and planned[0].position < self._state.position:
            planned.popleft()

    def _catch_up(self, order: PieceQueue) -> None:
        """After a seek, pass over the samples up to the position, to learn which lanes run dry on the way."""
        state = self._state
        while passed := order.take(min(self._topology.step_size, state.position - state.known)):
            state.cursors.update(self._turns.release(passed))
            state.known += count_samples(passed)

    def _plan_from(self, position: int, order: PieceQueue) -> _PlannedStep | None:
        """Plan the step at a position and, if samples change hands, some more. None at the end."""
        planned, step_size = self._agreed.steps, self._topology.step_size
        horizon = position + (STEPS_AHEAD * step_size if self._samples_change_hands else 0)
        for earlier in planned:  # which has something left to give only after a failure
            self._give(earlier)
        while (start := planned[-1].position + planned[-1].samples if planned else position) <= horizon:
            pieces = order.take(step_size)
            if not pieces:
                break
            if self._settings.drop_last and count_samples(pieces) < step_size:
                self._dropped = pieces
                break
            planned.append(self._plan(start, pieces))
            self._give(planned[-1])
        for step in planned:
            if step.position == position:
                return step
        self._turns.release(self._dropped)
        return None

    def _plan(self, position: int, pieces: list[Piece]) -> _PlannedStep:
        batches = self._topology.batches(pieces, self._state.ends)
        to_give: dict[int, list[Piece]] = {}
        if self._samples_change_hands:
            for rank, batch in enumerate(batches):
                for piece in batch:
                    if piece.lane in self._turns and rank != self._rank:
                        to_give.setdefault(rank, []).append(piece)
        return _PlannedStep(position, pieces, count_samples(pieces), batches[self._rank], to_give)

    def _give(self, step: _PlannedStep) -> None:
        for receiver in list(step.to_give):
            assert self._coordinator
            with timing.step(timing.MOVING):
                self._coordinator.give(receiver, step.position, pack(self._turns, step.to_give[receiver]))
            del step.to_give[receiver]

    def _part(self, step: _PlannedStep, piece: Piece) -> Part:
        if piece.lane in self._turns:
            return part_of(self._turns, piece)
        if piece not in step.received:
            assert self._coordinator and self._receiver
            sender = self._topology.owner(piece.lane)
            if sender not in step.messages:  # which is kept, since unpacking may fail and be tried again
                step.messages[sender] = self._coordinator.receive(sender, step.position)
            with timing.step(timing.MOVING):
                step.received |= self._receiver.unpack(step.messages[sender])
        return step.received[piece]

    def _assemble(self, step: _PlannedStep) -> tuple[Any, list[Tag]]:
        first = step.own[0]
        if len(step.own) == 1 and first.lane in self._turns:
            turn = self._turns.holding(first)
            if turn.is_collated and (turn.start, turn.stop) == (first.start, first.stop):
                return turn.payload, turn.tags
        has_repeats = step.samples % self._topology.world_size
        samples: list[Any] = []
        tags: list[Tag] = []
        for piece in step.own:
            its_samples, its_tags = self._part(step, piece)
            samples += map(copy.copy, its_samples) if has_repeats else its_samples  # a collator may change them
            tags += its_tags
        return self._settings.collator(samples, self._state.epoch, first.lane, first.start + self._state.shift), tags

    def _probe(self, ending: Ending) -> Callable[[int, int], None]:
        if ending is Ending.NEVER:
            return lambda lane, round_number: None
        return self._look if ending is Ending.LOOKING else self._vote

    def _end_within(self, lane: int, round_number: int) -> tuple[int, int] | None:
        """The lane's samples and its dropped tokens, if its turn in this round is its last."""
        turn_length = self._topology.turn_length
        turn = self._turns.get(lane, round_number * turn_length)
        return (turn.stop, turn.cursor.dropped_tokens) if turn.size < turn_length else None

    def _look(self, lane: int, round_number: int) -> None:
        if lane not in self._state.ends and (end := self._end_within(lane, round_number)):
            self._state.end_lane(lane, *end)

    def _vote(self, lane: int, round_number: int) -> None:
        """Tell one round ahead, so that nobody waits for a rank that is less than a round behind."""
        plan = self._agreed
        if round_number <= plan.heard:
            return
        assert self._coordinator
        for untold in range(max(round_number, plan.told + 1), round_number + 2):
            due = [own for own in plan.live_lanes if plan.first_counts[own] < (untold + 1) * self._state.turn_length]
            ends = {own: end for own in due if (end := self._end_within(own, untold))}
            self._coordinator.tell(ends)
            plan.live_lanes = [own for own in plan.live_lanes if own not in ends]
            plan.told = untold
        for dry_lane, end in self._coordinator.hear("to say which of its lanes are dry").items():
            self._state.end_lane(dry_lane, *end)
        plan.heard = round_number
