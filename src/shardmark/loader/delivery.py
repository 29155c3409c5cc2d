"""From the runs of lanes to one rank's batches, in the one order."""

from collections.abc import Generator
from typing import Any

from shardmark.lanes import Run
from shardmark.loader.feed import Collator, Pass, Step
from shardmark.order import Cutter, Piece, Topology, size, walk
from shardmark.origins import Tag
from shardmark.runs import Runs


class Delivery:
    """With ``votes``, a rank learns of dry lanes from their owners. Without, it reads all that can run dry."""

    def __init__(
        self, turn: Pass, runs: Runs, counts: dict[int, int], topology: Topology, rank: int, collator: Collator
    ) -> None:
        self.turn, self.state, self.runs, self.counts = turn, turn.state, runs, counts
        self.topology, self.rank, self.collator = topology, rank, collator
        self._owned = [lane for lane in counts if topology.owner(lane) == rank and lane not in self.state.ends]
        self._told = self._heard = -1  # turns

    def steps(self, ending: str, drop_last: bool) -> Generator[Step, None, None]:
        """``ending`` says how a dry lane is found: "never", by "looking", or by "voting"."""
        state, topology = self.state, self.topology
        probe = {"never": lambda lane, turn: None, "looking": self._look, "voting": self._vote}[ending]
        order = Cutter(walk(self.counts, state.run, state.ends, probe))
        full = topology.world_size * topology.batch_size
        while state.known < state.position and (passed := order.take(min(full, state.position - state.known))):
            state.cursors.update(self.runs.release(passed))
            state.known += size(passed)
        while (pieces := order.take(full)) and ((real := size(pieces)) == full or not drop_last):
            batches = topology.deal(pieces, state.ends)
            if ending == "voting" and (state.ends or not topology.divides):
                self._hand_over(batches)
            batch, tags = self._assemble(batches[self.rank])
            padding = full - real if topology.world_size > 1 else 0
            yield Step(batch, tags, real, real, padding, self.runs.release(pieces))
        self.runs.release(pieces)
        self.turn.final = self.runs.finish(lane for lane in self.counts if lane in self.runs and state.ends[lane])
        self.turn.idle = self.runs.idle

    def _end(self, lane: int, turn: int) -> int | None:
        run = self.runs.get(lane, turn * self.state.run)
        return run.start + run.size if run.size < self.state.run else None

    def _look(self, lane: int, turn: int) -> None:
        if lane not in self.state.ends and (end := self._end(lane, turn)) is not None:
            self.state.ends[lane] = end

    def _vote(self, lane: int, turn: int) -> None:
        """Tell one turn ahead, so that nobody waits for a rank that is less than a turn behind."""
        if turn <= self._heard:
            return
        meeting = self.turn.meeting
        assert meeting
        for ahead in range(max(turn, self._told + 1), turn + 2):
            due = [own for own in self._owned if self.counts[own] < (ahead + 1) * self.state.run]
            news = {own: end for own in due if (end := self._end(own, ahead)) is not None}
            self._owned = [own for own in self._owned if own not in news]
            meeting.tell(news)
        self._told, self._heard = turn + 1, turn
        self.state.ends.update(meeting.hear())

    def _hand_over(self, batches: list[list[Piece]]) -> None:
        assert self.turn.meeting
        topology = self.topology
        lacking = (
            piece for rank, batch in enumerate(batches) for piece in batch if not topology.reads(rank, piece.lane)
        )
        for lane, turn in {(piece.lane, piece.start // self.state.run) for piece in lacking}:
            if topology.owner(lane) == self.rank:
                self.turn.meeting.give(f"{lane}/{turn}", self.runs.get(lane, turn * self.state.run))

    def _run(self, piece: Piece) -> Run:
        if piece.lane in self.runs:
            return self.runs.get(piece.lane, piece.start)
        assert self.turn.meeting
        key = f"{piece.lane}/{piece.start // self.state.run}"
        run: Run = self.turn.meeting.receive(key, self.topology.owner(piece.lane))
        return run

    def _assemble(self, pieces: list[Piece]) -> tuple[Any, list[Tag]]:
        samples, tags = [], []
        for piece in pieces:
            run = self._run(piece)
            if run.collated:  # the batch is this one run
                return run.payload, run.tags
            samples += run.payload[piece.start - run.start : piece.stop - run.start]
            tags += run.tags[piece.start - run.start : piece.stop - run.start]
        return self.collator(samples, self.state.epoch, pieces[0].lane, pieces[0].start), tags
