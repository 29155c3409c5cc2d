"""The receiving end of lanes. Turns wait here until they are delivered, and only then do their cursors count."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import DataError, StateMismatchError
from shardmark.order.sequence import Piece
from shardmark.pipeline import checks
from shardmark.pipeline.lane import FaultPolicy
from shardmark.planning.weights import needs_cursors_of_teams
from shardmark.runtime.jobs import Executor, InlineExecutor, Job, Turn
from shardmark.runtime.notices import Reports
from shardmark.storage.retry import Notice

log = logging.getLogger("shardmark")


class TurnBuffer:
    """Starts the lanes of ``counts``, each at the turn that holds that sample.

    If it ``collates``, whole turns arrive as batches. ``may_share_out`` says that their samples may still be needed.
    """

    def __init__(
        self,
        executor: Executor,
        state: State,
        counts: Mapping[int, int],
        reports: Reports,
        policies: Mapping[str, FaultPolicy],
        collates: bool,
        may_share_out: bool = False,
        turns_in_batch: int = 1,
    ) -> None:
        self._executor = executor
        self._reports = reports
        self._policies = policies
        # Without workers nothing is gained by collating before it is known where the samples go.
        self._collates = collates and not (may_share_out and isinstance(executor, InlineExecutor))
        self._keeps_samples = may_share_out
        self._turns_at_once = max(1, turns_in_batch // executor.count)
        self._received = state.copy()  # with the cursors of the turns received, from which a new worker would go on
        self._delivered = dict(state.cursors)
        self._turn_length = state.turn_length
        self._worker_of = {lane: number % executor.count for number, lane in enumerate(counts)}
        self._next_start = {  # of each lane that has turns to come
            lane: count - count % state.turn_length for lane, count in counts.items() if count != state.ends.get(lane)
        }
        self._waiting: dict[tuple[int, int], Turn] = {}
        self._faults = Counter({name: totals.faults for name, totals in state.totals().items()})
        self.signatures: list[str | None] | None = None  # of the turns that are let go of, if it is set to a list
        self._generated: dict[Hashable, str] = {}
        self._submit_jobs()

    def __contains__(self, lane: int) -> bool:
        return lane in self._worker_of

    @property
    def is_idle(self) -> bool:
        return not self._next_start

    @property
    def last_cursors(self) -> dict[int, LaneCursor]:
        """Of the turns received, whether or not they were delivered."""
        return self._received.cursors

    def get(self, lane: int, sample: int) -> Turn:
        """The turn in which a sample is, or would be if the lane went on."""
        key = lane, sample - sample % self._turn_length
        while key not in self._waiting:
            if lane not in self._next_start:
                raise _ends_early(lane, sample)
            self._receive(self._worker_of[lane])
        return self._waiting[key]

    def release(self, pieces: Iterable[Piece]) -> dict[int, LaneCursor]:
        """Let go of the turns that these pieces complete, and return the lanes' cursors after the pieces."""
        cursors = {}
        for piece in pieces:
            lane, start, stop = piece
            if lane in self._worker_of:
                turn = self.get(lane, start)
                cursor = self._close(turn) if stop == turn.stop else self._within(turn, piece)
                cursors[lane] = self._delivered[lane] = cursor
        return cursors

    def holding(self, piece: Piece) -> Turn:
        """The turn with all of a piece's samples."""
        turn = self.get(piece.lane, piece.start)
        if piece.stop > turn.stop:
            raise _ends_early(piece.lane, piece.stop)
        return turn

    def delivered_cursor(self, lane: int) -> LaneCursor:
        """One that lies in front of all the lane's samples that are still to be delivered."""
        return self._delivered.get(lane) or LaneCursor()

    def forget_before(self, piece: Piece) -> None:
        """For a lane whose turns are another rank's to count."""
        self._waiting = {key: turn for key, turn in self._waiting.items() if turn.stop > piece.start}

    def finish(self, lanes: Iterable[int]) -> dict[int, LaneCursor]:
        """At the end of the order: the last cursors, which count what was skipped after a lane's last sample."""
        for lane in lanes:
            while lane in self._next_start:
                self._receive(self._worker_of[lane])
        return {turn.lane: self._close(turn) for turn in list(self._waiting.values()) if not turn.size}

    def go_on_with(self, findings: dict[str, list[int]]) -> None:
        """For readers that have stopped after their first turns, until those have been compared."""
        self._received.findings = dict(findings)
        self._submit_jobs()

    def _submit_jobs(self) -> None:
        for worker in range(self._executor.count):
            for job in self._unfinished(worker):
                self._executor.submit(worker, job)

    def _unfinished(self, worker: int) -> list[Job]:
        starts = {lane: start for lane, start in self._next_start.items() if self._worker_of[lane] == worker}
        if not starts:
            return []
        state = self._received.copy()
        own = {lane: cursor for lane, cursor in state.cursors.items() if cursor.count <= starts.get(lane, -math.inf)}
        others = {lane: cursor for lane, cursor in state.cursors.items() if lane not in starts}
        state.cursors = own | others if needs_cursors_of_teams(state) else own
        return [Job(state, starts, self._collates, self._keeps_samples, self._turns_at_once)]

    def _receive(self, worker: int) -> None:
        turns: list[Turn] = self._executor.receive(worker, partial(self._unfinished, worker))
        for turn in turns:
            self._waiting[turn.lane, turn.start] = turn
            self._received.cursors[turn.lane] = turn.cursor
            if turn.size == self._turn_length:
                self._next_start[turn.lane] = turn.start + turn.size
            else:
                del self._next_start[turn.lane]
            if turn.notices:
                self._note(turn.notices)

    def _note(self, notices: tuple[Notice, ...]) -> None:
        self._reports.note(notices)
        for rows, signature in (notice.generated for notice in notices if notice.generated):
            if self._generated.setdefault(rows, signature) != signature:
                raise DataError(
                    "A generator gives other rows in each worker, so the workers cannot share them out. Seed it, or "
                    "let it draw from the global random generators, or use at most one worker."
                )

    def _within(self, turn: Turn, piece: Piece) -> LaneCursor:
        """No bookmark points into a turn. So the cursor in front of it gets a check of the samples that are out."""
        cursor = self.delivered_cursor(turn.lane)
        samples, check = cursor.beyond
        if cursor.count + samples != piece.start:  # after a seek, or from an old cursor of another rank
            return cursor
        tags = turn.tags[piece.start - turn.start : piece.stop - turn.start]
        return replace(cursor, beyond=(samples + len(tags), checks.add(check, checks.of_rows(tags))))

    def _close(self, turn: Turn) -> LaneCursor:
        for skip in turn.skips:
            if skip.tokens:  # which is no fault
                continue
            log.warning("Skipped %s", skip.message)
            self._faults[skip.source] += 1
            self._policies[skip.source].check_count(self._faults[skip.source], skip)
        del self._waiting[turn.lane, turn.start]
        if self.signatures is not None:
            self.signatures.append(turn.signature)
        return turn.cursor


def _ends_early(lane: int, samples: int) -> StateMismatchError:
    return StateMismatchError(
        f"Lane {lane} has fewer than the {samples} samples that the state gives it. "
        "The state is damaged, or the data or one of your functions has changed."
    )
