"""The one iteration loop, of a loader and of a dataset used alone. It counts what it delivers.

An adapter decides what that is. The loop holds nothing of its owner, so that dropping a loader stops its workers.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, structs

from shardmark import timing
from shardmark.checkpoint.encoding import dump_state
from shardmark.checkpoint.state import State
from shardmark.distributed.peers import Peers
from shardmark.distributed.ranks import DataRank
from shardmark.errors import summary, whole_number
from shardmark.planning.change import ChangeReport
from shardmark.planning.in_use import without_finished_passes
from shardmark.planning.shapes import may_give_other_rows
from shardmark.runtime.adapter import DatasetAdapter, Iteration, Settings, Step
from shardmark.runtime.failure import Failure
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports
from shardmark.runtime.progress import Objects, Progress
from shardmark.runtime.workers import WorkerPool

log = logging.getLogger("shardmark")

RANK_TIMEOUT = 900.0
"""How long to wait for another rank unless ``timeout`` says: longer than it may spend on retries by default."""
_CHANGE = "to make the same change"


class Hooks(NamedTuple):
    """What the loop asks of its owner."""

    make_adapter: Callable[[], DatasetAdapter]
    overtaken: str  # the message for a loop that is used after it has been replaced
    follows_moves: bool = True  # whether it goes on from a state that is loaded or sought while it runs
    finish_batch: Callable[[Step, bool], Any] = lambda step, is_last: step.batch
    looks_ahead: bool = False  # whether ``finish_batch`` needs ``is_last``
    prepare_steps: Callable[[Iterator[Step]], Iterator[Step]] = iter


class LastStep(Struct, frozen=True):
    step: Step
    adapter: DatasetAdapter


class _Together(NamedTuple):
    """An iteration that has a coordinator, and what must stay the same for a retry to take it up again."""

    iteration: Iteration
    moves: int
    settings: tuple[object, ...]


class Loop:
    def __init__(self, endless: bool) -> None:
        self.progress = Progress(endless)
        self.reports = Reports()
        self.last: LastStep | None = None  # without its batch
        self.workers: WorkerPool | None = None
        self._peers: Peers | None = None
        self._together: _Together | None = None
        self._has_failed = False  # and the other ranks are waiting for a retry
        self._steps: Generator[Step, None, None] | None = None  # of the iteration that is under way
        self._ticket = 0  # of the one call of ``batches`` that may go on
        self._next_epoch: int | None = None
        self._resting_thread: int | None = None  # the one that iterates, unless it is within the loop's own code
        self._pid = os.getpid()  # of the process that has met the other ranks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("last", "workers", "_peers", "_together", "_steps"))

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    @property
    def is_at_rest(self) -> bool:
        """Whether the user's objects hold still. Not for another thread, nor for a signal handler within a fetch."""
        return not self.is_running or self._resting_thread == threading.get_ident()

    def take_over(self) -> int:
        """Stop any earlier loop, and return the ticket for a new one."""
        self.stop()
        self._ticket += 1
        return self._ticket

    def batches(self, ticket: int, hooks: Hooks) -> Generator[Any, None, None]:
        """The rest of the epoch. After an exception or a ``Failure``, a new loop goes on from the last batch."""
        try:
            while ticket == self._ticket:  # once, and again after each seek or load
                if (yield from self._until_moved(ticket, hooks)):
                    return
                if not hooks.follows_moves:
                    break
            raise RuntimeError(hooks.overtaken)
        except Exception as error:
            if ticket == self._ticket:
                self._fail(error)
            raise
        finally:
            if ticket == self._ticket:
                self.stop()

    def peek(self, adapter: DatasetAdapter, state: State, executor: Executor) -> Step | None:
        """The step that follows a copy of the state. It involves no other rank."""
        with closing(_releasing_workers(adapter, Iteration(state, executor, self.reports))) as steps:
            step = next(steps, None)
        if step is not None:
            if isinstance(step.batch, Failure):
                step.batch.throw()
            self.last = LastStep(structs.replace(step, batch=None), adapter)
        return step

    def load(self, adapter: DatasetAdapter, saved: Any) -> None:
        self.progress.load(adapter.accept(saved), saved)
        self.progress.allow_look()
        self._next_epoch = None

    def load_changed(self, adapter: DatasetAdapter, saved: Any) -> ChangeReport:
        report = self._go_on_from(*adapter.accept_changed(saved, partial(self.gather, adapter.settings, _CHANGE)))
        self.progress.allow_look()
        return report

    def change(self, adapter: DatasetAdapter, state: State, endless: bool) -> ChangeReport:
        """Go on from a state of this loop under another adapter. A loop that is running does so at its next batch."""
        next_epoch = self._next_epoch
        report = self._go_on_from(*adapter.take_over(state, partial(self.gather, adapter.settings, _CHANGE)))
        self.progress.endless, self._next_epoch = endless, next_epoch
        self._drop_workers()
        return report

    def _drop_workers(self) -> None:
        """They hold the dataset and the seeds that they were started with."""
        if self.workers:
            self.workers.release(is_idle=False)
            self.workers = None

    def _go_on_from(self, state: State, report: ChangeReport) -> ChangeReport:
        if report.changes:  # the step at the position has other batches now, so none of them is done
            state.ulysses_step = None
        self.progress.load(state, dump_state(without_finished_passes(state)))
        self._next_epoch = None
        if report.changes:
            log.warning("The run goes on after a change:\n%s", report)
        else:
            log.info("The run goes on, and nothing has changed.")
        return report

    def gather(self, settings: Settings, purpose: str, value: Any) -> list[Any]:
        """As a ``Gather``. ``purpose`` completes the message of a time-out."""
        if settings.rank.group is None:
            return [value]
        return self._peers_of(settings.rank).gather(value, purpose, settings.timeout or RANK_TIMEOUT)

    def _peers_of(self, rank: DataRank) -> Peers:
        if self._peers is None or self._peers.rank != rank:
            self._peers = Peers(rank)
        return self._peers

    def shut_down(self) -> None:
        """End the loop that is under way, and all workers. A later loop starts them again."""
        self._ticket += 1
        self._has_failed = False
        self.stop()
        if self.workers:
            self.workers.release(is_idle=False)

    def set_next_epoch(self, epoch: int) -> None:
        """While a loop runs, this waits for its end."""
        if self.is_running:
            self._next_epoch = whole_number("epoch", epoch, 0)
        else:
            self.progress.set_epoch(epoch)

    def collect_cursors(self, state: State | None) -> None:
        """Add to a state what the other ranks have published."""
        if self._peers and self._peers.exchange and state:
            self._peers.exchange.collect(state)

    def stop(self) -> None:
        """End the iteration that is under way. Its loop, if it is still used, starts another."""
        self._close_steps()
        if not self._has_failed:
            self._leave(finished=False)
        epoch, self._next_epoch = self._next_epoch, None
        if epoch is not None:
            self.progress.set_epoch(epoch)

    def close(self) -> None:
        """There will be no retry."""
        self._close_steps()
        if os.getpid() == self._pid:  # and not in a fork that has inherited it
            self._leave(finished=False)

    def _close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()

    def _leave(self, finished: bool) -> None:
        together, self._together = self._together, None
        self._has_failed = False
        if together and together.iteration.coordinator:
            self._publish(together.iteration)
            together.iteration.coordinator.close(finished)

    def _fail(self, error: Exception) -> None:
        self.progress.interrupt()
        if self._together and (coordinator := self._together.iteration.coordinator):
            self._has_failed = True
            coordinator.report_failure(f"it failed with {summary(error)}")

    def _pass_over(self, step: Step) -> None:
        """The user goes on with the same iterator after a failed batch, which is then left out."""
        if self._together and (coordinator := self._together.iteration.coordinator):
            coordinator.try_again()
        self._has_failed = False
        self.progress.deliver(step.advance, step.cursors, step.learned)

    def _publish(self, iteration: Iteration) -> None:
        if self._peers and self._peers.exchange and iteration.owned_lanes:
            self._peers.exchange.publish(iteration.state, iteration.owned_lanes)

    def _until_moved(self, ticket: int, hooks: Hooks) -> Generator[Any, None, bool]:
        """Returns whether the epoch has ended."""
        progress, asked_at = self.progress, time.perf_counter()
        self._close_steps()
        self._resting_thread = None
        with self.reports.clock.running(timing.PLANNING):
            adapter, moves = hooks.make_adapter(), progress.moves
            iteration = self._start(adapter)
        state = iteration.state
        steps_per_round = max(1, state.lanes * state.turn_length // adapter.step_size(state))
        publishes_every = 1 if may_give_other_rows(state.plan.tree) else steps_per_round
        self._steps = _releasing_workers(adapter, iteration)

        is_first = True
        for step, is_last in self._timed(_marking_last(hooks.prepare_steps(self._steps), hooks.looks_ahead)):
            if isinstance(step.batch, Failure):
                self._fail(step.batch.error)
                yield step.batch
                if ticket != self._ticket or moves != progress.moves:
                    return False
                self._pass_over(step)
                continue
            batch = hooks.finish_batch(step, is_last)  # first, so that a batch on which it fails is not lost
            progress.deliver(step.advance, step.cursors, step.learned)
            if self._peers and state.step % publishes_every == 0:
                self._publish(iteration)
            self.last = LastStep(structs.replace(step, batch=None), adapter)
            given_at = time.perf_counter()
            self.reports.wait_seconds += given_at - asked_at
            self.reports.first_wait_seconds += is_first * (given_at - asked_at)
            self._resting_thread = threading.get_ident()
            yield batch
            self._resting_thread = None
            if ticket != self._ticket or moves != progress.moves:
                return False
            asked_at, is_first = time.perf_counter(), False
            self.reports.training_seconds += asked_at - given_at
        progress.finish(iteration.last_cursors, iteration.next_cursors, iteration.objects)
        self._leave(finished=True)
        return True

    def _timed(self, steps: Iterator[tuple[Step, bool]]) -> Iterator[tuple[Step, bool]]:
        while True:
            with self.reports.clock.running(timing.OTHER):
                item = next(steps, None)
            if item is None:
                return
            yield item

    def _start(self, adapter: DatasetAdapter) -> Iteration:
        state = self.progress.fix(adapter.fresh)
        adapter.prepare(state)
        iteration = Iteration(state, self._executor(adapter, state), self.reports)
        iteration.restores_objects = self.progress.objects is Objects.TO_RESTORE
        self._meet(adapter, iteration)
        self.progress.objects = Objects.TO_RESTORE  # should this iteration be tried again
        return iteration

    def _executor(self, adapter: DatasetAdapter, state: State) -> Executor:
        if not adapter.settings.num_workers:
            return InlineExecutor(adapter.work)
        if self.workers and self.workers.seeds != adapter.settings.seeds:
            self._drop_workers()
        if self.workers is None or not adapter.settings.persistent_workers:
            self.workers = WorkerPool.of(adapter, state, self.reports)
        return self.workers

    def _meet(self, adapter: DatasetAdapter, iteration: Iteration) -> None:
        """Give an iteration its coordinator: that of the failed one which it takes up again, or a new one."""
        rank, failed = adapter.settings.rank, self._together if self._has_failed else None
        together = _Together(
            iteration, self.progress.moves, (rank, adapter.settings.batch_size, adapter.settings.drop_last)
        )
        coordinator = failed and failed.iteration.coordinator
        if failed and coordinator and failed[1:] == together[1:] and coordinator.try_again():
            iteration.coordinator, iteration.plan = coordinator, failed.iteration.plan
            self._together, self._has_failed = together, False
            return
        self._leave(finished=False)
        if rank.group is None:
            self._peers = None
            return
        timeout = adapter.settings.timeout or RANK_TIMEOUT
        iteration.coordinator = self._peers_of(rank).start_iteration(adapter.agreement(iteration.state), timeout)
        self._together, self._pid = together, os.getpid()


def _releasing_workers(adapter: DatasetAdapter, iteration: Iteration) -> Generator[Step, None, None]:
    finished = False
    try:
        yield from adapter.steps(iteration)
        finished = True
    finally:
        iteration.executor.release(finished and iteration.is_idle)


def _marking_last(steps: Iterator[Step], looks_ahead: bool) -> Iterator[tuple[Step, bool]]:
    if not looks_ahead:
        yield from ((step, False) for step in steps)
        return
    step = next(steps, None)
    while step is not None:
        if isinstance(step.batch, Failure):  # what lies behind it counts only if the user goes on
            yield step, False
            step = next(steps, None)
            continue
        following = next(steps, None)
        yield step, following is None
        step = following
