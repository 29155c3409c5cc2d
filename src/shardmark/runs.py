"""The receiving end of lanes: runs wait here until they are delivered, and only then do their cursors count."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from shardmark.errors import warn
from shardmark.lanes import Job, Run
from shardmark.node import Policy
from shardmark.order import Piece
from shardmark.state import Cursor, State


class Hosts(Protocol):
    """The processes that do jobs: workers, or this one."""

    count: int

    def submit(self, host: int, job: Any) -> None: ...

    def receive(self, host: int, redo: Callable[[], Iterable[Any]]) -> Any:
        """The host's next result. ``redo`` gives the jobs that a replacement must do, should it have died."""

    def release(self, idle: bool) -> None:
        """End a pass. ``idle`` says that every result was received."""


class Inline:
    """Does jobs in this process, and only as far as results are asked for."""

    count = 1

    def __init__(self, work: Callable[[Any], Iterator[Any]]) -> None:
        self._work = work
        self._results: list[Any] = []

    def submit(self, host: int, job: Any) -> None:
        self._results.append(self._work(job))

    def receive(self, host: int, redo: Callable[[], Iterable[Any]]) -> Any:
        while (result := next(self._results[0], None)) is None:
            del self._results[0]
        return result

    def release(self, idle: bool) -> None:
        while self._results:
            self._results.pop().close()


class Reports:
    """Counts and warnings that outlast a pass."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._said: set[str] = set()

    def once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


class Runs:
    def __init__(
        self,
        hosts: Hosts,
        state: State,
        counts: Mapping[int, int],
        collates: bool,
        policies: Mapping[str, Policy],
        reports: Reports,
    ) -> None:
        """Start the lanes of ``counts``, each at the run that holds that sample."""
        self._hosts, self._state, self._collates = hosts, state.copy(), collates
        self._policies, self._reports = policies, reports
        self._host_of = {lane: i % hosts.count for i, lane in enumerate(counts)}
        self._next = {lane: n // state.run * state.run for lane, n in counts.items() if n != state.ends.get(lane)}
        self._waiting: dict[tuple[int, int], Run] = {}
        self._faults = Counter({name: totals.faults for name, totals in state.totals().items()})
        self._redo = [partial(self._jobs, host) for host in range(hosts.count)]
        for host, redo in enumerate(self._redo):
            for job in redo():
                hosts.submit(host, job)

    def __contains__(self, lane: int) -> bool:
        return lane in self._host_of

    def get(self, lane: int, start: int) -> Run:
        """The run that holds a sample."""
        key = lane, start - start % self._state.run
        while key not in self._waiting:
            self._receive(self._host_of[lane])
        return self._waiting[key]

    def release(self, pieces: Iterable[Piece]) -> dict[int, Cursor]:
        """Let go of the runs that these pieces complete, and return their cursors."""
        cursors = {}
        for lane, start, stop in pieces:
            if lane in self._host_of and stop == (run := self.get(lane, start)).start + run.size:
                cursors[lane] = self._close(run)
        return cursors

    def finish(self, lanes: Iterable[int]) -> dict[int, Cursor]:
        """At the end of the order: the last cursors, which count what was skipped after a lane's last sample."""
        for lane in lanes:
            while lane in self._next:
                self._receive(self._host_of[lane])
        return {run.lane: self._close(run) for run in list(self._waiting.values()) if not run.size}

    @property
    def idle(self) -> bool:
        return not self._next

    def _jobs(self, host: int) -> list[Job]:
        starts = {lane: start for lane, start in self._next.items() if self._host_of[lane] == host}
        state = self._state.copy()
        known = ((lane, state.cursors.get(lane)) for lane in starts)
        state.cursors = {lane: cursor for lane, cursor in known if cursor and cursor.count <= starts[lane]}
        return [Job(state, starts, self._collates)] if starts else []

    def _receive(self, host: int) -> None:
        run: Run = self._hosts.receive(host, self._redo[host])
        self._waiting[run.lane, run.start] = run
        self._state.cursors[run.lane], self._next[run.lane] = run.cursor, run.start + run.size
        if run.size < self._state.run:
            del self._next[run.lane]
        for message in run.news:
            if message:
                self._reports.once(message)
            else:
                self._reports.counts["retries"] += 1

    def _close(self, run: Run) -> Cursor:
        for skip in run.skips:
            logging.getLogger("shardmark").warning("Skipped %s", skip.message)
            self._faults[skip.source] += 1
            self._policies[skip.source].tolerate(self._faults[skip.source], skip)
        del self._waiting[run.lane, run.start]
        return run.cursor
