"""From the runs of lanes to one rank's batches, in the one order."""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any

from shardmark.order.sequence import Piece, PieceQueue, count_samples, walk
from shardmark.order.topology import Topology
from shardmark.pipeline.origins import Tag
from shardmark.runtime.adapter import Iteration, Settings, Step
from shardmark.runtime.jobs import Run
from shardmark.runtime.runs import RunBuffer


class Ending(Enum):
    """How a rank learns that a lane is dry."""

    NEVER = auto()  # the stream is endless
    LOOKING = auto()  # it reads every lane itself
    VOTING = auto()  # the lane's owner says so


class Delivery:
    """``runs`` must hold the lanes that ``rank`` reads, from the state's known position on."""

    def __init__(
        self, iteration: Iteration, runs: RunBuffer, topology: Topology, rank: int, settings: Settings
    ) -> None:
        self._iteration = iteration
        self._state = iteration.state
        self._runs = runs
        self._topology = topology
        self._rank = rank
        self._settings = settings
        self._counts = self._state.lane_counts()
        self._live_owned = [
            lane for lane in self._counts if topology.owner(lane) == rank and lane not in self._state.ends
        ]
        self._told = self._heard = -1  # turns

    def steps(self, ending: Ending) -> Generator[Step, None, None]:
        state, topology = self._state, self._topology
        order = PieceQueue(walk(self._counts, state.run, state.ends, self._probe(ending)))
        self._catch_up(order)
        while pieces := order.take(topology.step_size):
            samples = count_samples(pieces)
            if samples < topology.step_size and self._settings.drop_last:
                self._runs.release(pieces)
                break
            batches = topology.batches(pieces, state.ends)
            if ending is Ending.VOTING and (state.ends or not topology.divides):
                self._hand_over(batches)
            batch, tags = self._assemble(batches[self._rank])
            padding = topology.step_size - samples if topology.world_size > 1 else 0
            yield Step(batch, tags, samples, samples, padding, self._runs.release(pieces))
        used = [lane for lane in self._counts if lane in self._runs and state.ends[lane]]
        self._iteration.last_cursors = self._runs.finish(used)
        self._iteration.is_idle = self._runs.is_idle

    def _catch_up(self, order: PieceQueue) -> None:
        """After a seek, pass over the samples up to the position, to learn which lanes run dry on the way."""
        state = self._state
        while passed := order.take(min(self._topology.step_size, state.position - state.known)):
            state.cursors.update(self._runs.release(passed))
            state.known += count_samples(passed)

    def _probe(self, ending: Ending) -> Callable[[int, int], None]:
        if ending is Ending.NEVER:
            return lambda lane, turn: None
        return self._look if ending is Ending.LOOKING else self._vote

    def _end_within(self, lane: int, turn: int) -> tuple[int, int] | None:
        """The lane's samples and its dropped tokens, if its run in this turn is its last."""
        run = self._runs.get(lane, turn * self._state.run)
        return (run.stop, run.cursor.dropped_tokens) if run.size < self._state.run else None

    def _look(self, lane: int, turn: int) -> None:
        if lane not in self._state.ends and (end := self._end_within(lane, turn)):
            self._state.end_lane(lane, *end)

    def _vote(self, lane: int, turn: int) -> None:
        """Tell one turn ahead, so that nobody waits for a rank that is less than a turn behind."""
        if turn <= self._heard:
            return
        coordinator = self._iteration.coordinator
        assert coordinator
        for untold in range(max(turn, self._told + 1), turn + 2):
            due = [own for own in self._live_owned if self._counts[own] < (untold + 1) * self._state.run]
            ends = {own: end for own in due if (end := self._end_within(own, untold))}
            self._live_owned = [own for own in self._live_owned if own not in ends]
            coordinator.tell(ends)
        self._told = turn + 1
        self._heard = turn
        for dry_lane, end in coordinator.hear("to say which of its lanes are dry").items():
            self._state.end_lane(dry_lane, *end)

    def _hand_over(self, batches: list[list[Piece]]) -> None:
        """Give this rank's runs to the ranks that need them and do not read their lanes."""
        coordinator, topology = self._iteration.coordinator, self._topology
        assert coordinator
        wanted = {}
        for rank, batch in enumerate(batches):
            for piece in batch:
                if not topology.reads(rank, piece.lane) and topology.owner(piece.lane) == self._rank:
                    wanted[self._key(piece)] = piece
        for key, piece in wanted.items():
            coordinator.give(key, self._runs.holding(piece))

    def _key(self, piece: Piece) -> str:
        return f"{piece.lane}/{piece.start // self._state.run}"

    def _run_of(self, piece: Piece) -> Run:
        if piece.lane in self._runs:
            return self._runs.holding(piece)
        assert self._iteration.coordinator
        run: Run = self._iteration.coordinator.receive(self._key(piece), self._topology.owner(piece.lane))
        return run

    def _assemble(self, pieces: list[Piece]) -> tuple[Any, list[Tag]]:
        samples, tags = [], []
        for piece in pieces:
            run = self._run_of(piece)
            if run.is_collated:  # the batch is this one run
                return run.payload, run.tags
            within = slice(piece.start - run.start, piece.stop - run.start)
            samples += run.payload[within]
            tags += run.tags[within]
        first = pieces[0]
        return self._settings.collator(samples, self._state.epoch, first.lane, first.start), tags
