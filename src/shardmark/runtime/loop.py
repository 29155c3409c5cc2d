"""The one iteration loop, of a loader and of a dataset used alone. It counts what it delivers.

An adapter decides what that is. The loop holds nothing of its owner, so that dropping a loader stops its workers.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from shardmark.checkpoint.state import State
from shardmark.distributed.peers import Peers
from shardmark.errors import summary, whole_number
from shardmark.runtime.adapter import DatasetAdapter, Iteration, Step
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.progress import Progress
from shardmark.runtime.reports import Reports
from shardmark.runtime.workers import WorkerPool

RANK_TIMEOUT = 900.0
"""How long to wait for another rank unless ``timeout`` says: longer than it may spend on retries by default."""


class Hooks(NamedTuple):
    """What the loop asks of its owner."""

    make_adapter: Callable[[], DatasetAdapter]
    overtaken: str  # the message for a loop that is used after it has been replaced
    follows_moves: bool = True  # whether it goes on from a state that is loaded or sought while it runs
    finish_batch: Callable[[Step, bool], Any] = lambda step, is_last: step.batch
    looks_ahead: bool = False  # whether ``finish_batch`` needs ``is_last``


class LastStep(NamedTuple):
    step: Step
    adapter: DatasetAdapter


class Loop:
    def __init__(self, endless: bool) -> None:
        self.progress = Progress(endless)
        self.reports = Reports()
        self.last: LastStep | None = None  # without its batch
        self.workers: WorkerPool | None = None
        self._peers: Peers | None = None
        self._steps: Generator[Step, None, None] | None = None  # of the iteration that is under way
        self._ticket = 0  # of the one call of ``batches`` that may go on
        self._next_epoch: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("last", "workers", "_peers", "_steps"))

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def take_over(self) -> int:
        """Stop any earlier loop, and return the ticket for a new one."""
        self.stop()
        self._ticket += 1
        return self._ticket

    def batches(self, ticket: int, hooks: Hooks) -> Iterator[Any]:
        """The rest of the epoch. After an exception, the next loop goes on from the last batch delivered."""
        try:
            while ticket == self._ticket:  # once, and again after each seek or load
                if (yield from self._until_moved(ticket, hooks)):
                    return
                if not hooks.follows_moves:
                    break
            raise RuntimeError(hooks.overtaken)
        except Exception:
            if ticket == self._ticket:
                self.progress.interrupt()
            raise
        finally:
            if ticket == self._ticket:
                self.stop()

    def peek(self, adapter: DatasetAdapter, state: State, executor: Executor) -> Step | None:
        """The step that follows a copy of the state. It involves no other rank."""
        with closing(_cleaning_up(adapter, Iteration(state, executor, self.reports), None)) as steps:
            step = next(steps, None)
        if step is not None:
            self.last = LastStep(step._replace(batch=None), adapter)
        return step

    def load(self, adapter: DatasetAdapter, saved: Any) -> None:
        self.progress.load(adapter.accept(saved), saved)
        self._next_epoch = None

    def set_next_epoch(self, epoch: int) -> None:
        """While a loop runs, this waits for its end."""
        if self.is_running:
            self._next_epoch = whole_number("epoch", epoch, 0)
        else:
            self.progress.set_epoch(epoch)

    def collect_cursors(self, state: State | None) -> None:
        """Add to a state what the other ranks have published."""
        if self._peers and state:
            self._peers.exchange.collect(state)

    def stop(self) -> None:
        """End the iteration that is under way. Its loop, if it is still used, starts another."""
        self.close_steps()
        epoch, self._next_epoch = self._next_epoch, None
        if epoch is not None:
            self.progress.set_epoch(epoch)

    def close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()

    def _until_moved(self, ticket: int, hooks: Hooks) -> Generator[Any, None, bool]:
        """Returns whether the epoch has ended."""
        progress, asked_at = self.progress, time.perf_counter()
        self.close_steps()
        adapter, moves = hooks.make_adapter(), progress.moves
        iteration = self._start(adapter)
        state = iteration.state
        steps_per_turn = max(1, state.lanes * state.run // adapter.step_size(state))
        self._steps = _cleaning_up(adapter, iteration, self._peers)

        for step, is_last in _marking_last(self._steps, hooks.looks_ahead):
            batch = hooks.finish_batch(step, is_last)  # first, so that a batch on which it fails is not lost
            progress.deliver(step.advance, step.cursors)
            if self._peers and iteration.owned_lanes and state.step % steps_per_turn == 0:
                self._peers.exchange.publish(state, iteration.owned_lanes)
            self.last = LastStep(Step(None, *step[1:]), adapter)
            self.reports.wait_seconds += time.perf_counter() - asked_at
            yield batch
            if ticket != self._ticket or moves != progress.moves:
                return False
            asked_at = time.perf_counter()
        progress.finish(iteration.last_cursors)
        return True

    def _start(self, adapter: DatasetAdapter) -> Iteration:
        settings = adapter.settings
        state = self.progress.fix(adapter.fresh)
        adapter.prepare(state)
        coordinator = None
        if settings.rank.group is None:
            self._peers = None
        else:
            if self._peers is None or self._peers.rank != settings.rank:
                self._peers = Peers(settings.rank)
            coordinator = self._peers.start_iteration(adapter.agreement(state), settings.timeout or RANK_TIMEOUT)
        if not settings.num_workers:
            return Iteration(state, InlineExecutor(adapter.work), self.reports, coordinator)
        if self.workers is None or not settings.persistent_workers:
            self.workers = WorkerPool(adapter, state, self.reports, settings.persistent_workers)
        return Iteration(state, self.workers, self.reports, coordinator)


def _cleaning_up(adapter: DatasetAdapter, iteration: Iteration, peers: Peers | None) -> Generator[Step, None, None]:
    """The adapter's steps. However they end, the workers and the other ranks learn of it."""
    reason, finished = "", False
    try:
        yield from adapter.steps(iteration)
        finished = True
    except Exception as error:
        reason = f"it failed with {summary(error)}"
        raise
    finally:
        iteration.executor.release(finished and iteration.is_idle)
        if peers and iteration.owned_lanes:
            peers.exchange.publish(iteration.state, iteration.owned_lanes)
        if iteration.coordinator:
            iteration.coordinator.close(reason, finished)


def _marking_last(steps: Iterator[Step], looks_ahead: bool) -> Iterator[tuple[Step, bool]]:
    if not looks_ahead:
        yield from ((step, False) for step in steps)
        return
    step = next(steps, None)
    while step is not None:
        following = next(steps, None)
        yield step, following is None
        step = following
