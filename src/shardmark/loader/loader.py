"""The loader that users hold. It counts what it delivers; the feeds decide what that is."""

import copy
import time
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from shardmark.dataset import StatefulIterableDataset, as_recipe, one, seat
from shardmark.errors import summary
from shardmark.loader import explain
from shardmark.loader.accelerated import Accelerated, data_seat
from shardmark.loader.feed import Feed, Pass, Step
from shardmark.loader.foreign import Foreign
from shardmark.loader.indexed import Indexed, told_seat
from shardmark.loader.ranks import Team, find_seat
from shardmark.loader.streams import Streams
from shardmark.loader.worker import Setup
from shardmark.loader.workers import Workers
from shardmark.node import positive
from shardmark.origins import Origin
from shardmark.progress import Progress
from shardmark.runs import Hosts, Inline, Reports
from shardmark.state import State, dump

RANK_TIMEOUT = 900.0
"""How long to wait for another rank unless ``timeout`` says: longer than it may spend on retries by default."""


class StatefulDataLoader(Accelerated, DataLoader[Any]):
    """A ``DataLoader`` that resumes exactly, on any number of workers and ranks::

        loader = StatefulDataLoader(stream, batch_size=8, num_workers=4)
        state = loader.state_dict()  # at any step, on any one rank
        loader.load_state_dict(state)  # on every rank, before the loop

    It takes a ``datasets`` stream, a ``StatefulIterableDataset``, or any torch dataset, and torch's arguments.
    ``seed`` seeds ``shuffle=True``, samplers, your functions and the collator. The data rank comes from ``rank``
    and ``world_size``, from ``group`` (a process group or ``DeviceMesh``), or from torch.distributed.
    ``sharded`` says whether a foreign iterable splits itself by rank; by default we find out.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *args: Any,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        sharded: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, datasets.IterableDatasetDict | datasets.DatasetDict):
            raise TypeError(f"This is a dict of the splits {list(dataset)}: pick one.")
        ours = isinstance(dataset, datasets.IterableDataset | StatefulIterableDataset)
        generator = kwargs.get("generator", args[9] if len(args) > 9 else None)
        self._seed = generator.initial_seed() if generator and not seed else positive("seed", seed, 0)
        if ours:
            dataset = as_recipe(dataset).shuffle(self._seed) if shuffle else as_recipe(dataset)
        super().__init__(dataset, batch_size, None if ours else shuffle, *args, **kwargs)
        implied = dataset._seat if ours else told_seat(self)
        self._told = one("rank and world size", seat(rank, world_size), implied)
        self._group, self._sharded = group, sharded
        self._progress, self._reports = Progress(ours and dataset._node.endless), Reports()
        self._team: Team | None = None
        self._workers: Workers | None = None
        self._running: list[Generator[Step, None, None]] = []  # the steps of the loop that is under way
        self._loops, self._next_epoch = 0, list[int]()
        self._last: Step | None = None
        self._last_feed: Feed
        self._waited = 0.0
        weakref.finalize(self, _close, self._running)  # at exit, too

    @property
    def epoch(self) -> int:
        """The epoch of the running loop, or else of the next."""
        return self._progress.epoch

    @property
    def padding(self) -> int:
        """How many repeats fill up the end of the last step, over all ranks. Only an epoch's last step has any."""
        return self._last.padding if self._last else 0

    def set_epoch(self, epoch: int) -> None:
        """Pick the next loop's epoch. Naming that of a state just loaded keeps its position."""
        if self._running:
            self._next_epoch[:] = [positive("epoch", epoch, 0)]
        else:
            self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain JSON. It waits for no worker and no rank."""
        if self._team and self._progress.state:
            self._team.collect(self._progress.state)
        return self._progress.save(self._fresh)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from any one rank's state. ``StateMismatchError`` leaves the loader as it was."""
        feed = self._feed()
        fresh = feed.fresh()
        self._progress.load(state_dict, fresh, feed.lanes, lambda saved: feed.adopt(saved, fresh))
        self._next_epoch.clear()

    def seek(self, step: int) -> None:
        """Make the next batch number ``step`` of this epoch, from 0. Call it on every rank."""
        feed = self._feed()
        self._progress.seek(step, feed.step_size(self._known()), feed.fresh)

    def skip(self, steps: int) -> None:
        """Pass over so many steps. Later states keep that."""
        self.seek(self._known().step + positive("steps", steps, 0))

    def peek(self) -> Any:
        """The next batch, without consuming it or involving another rank. ``provenance`` then describes it."""
        feed = self._feed()
        state = self._progress.upcoming(feed.fresh, bool(self._running))
        feed.prepare(state)
        hosts: Hosts = Inline(feed.work)
        if isinstance(feed, Foreign):  # iterating may change it
            hosts = self._pool(feed, state, False) if self.num_workers else Inline(copy.deepcopy(feed.work))
        with closing(_steps(feed, Pass(state, hosts, self._reports))) as steps:
            step = next(steps, None)
        if step is None:
            raise IndexError(f"Epoch {state.epoch} has no batch {state.step}.")
        self._last, self._last_feed = step._replace(batch=None), feed
        return self._placed(step.batch)

    def provenance(self) -> list[list[Origin]]:
        """For each sample of the last batch, the rows that went into it."""
        if self._last is None:
            raise RuntimeError("There is no last batch yet: iterate, or call peek().")
        return self._last_feed.provenance(self._last.tags)

    def explain(self) -> str:
        """The plan: how each source is read, the lanes, the memory, and what a resume will cost."""
        return explain.render(self._plan())

    def stats(self) -> dict[str, float]:
        """Counts for a logger. Those of data cover this epoch on all ranks; the rest, this loader's life here."""
        state = self._progress.finished or self._known()
        if self._team:
            self._team.collect(state)
        own = {name: self._reports.counts[name] for name in ("retries", "worker_restarts")}
        return explain.totals(state) | own | {"padding": self.padding, "wait_seconds": self._waited}

    def __len__(self) -> int:
        return self._feed().length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._stop()
        self._progress.begin()
        self._loops += 1
        return self._batches(self._loops)

    def _batches(self, loop: int) -> Iterator[Any]:
        progress, moves = self._progress, -1
        pins = self.pin_memory and torch.accelerator.is_available()
        try:
            with self._active():
                while loop == self._loops:
                    began = time.perf_counter()
                    if moves != progress.moves:  # the start, or a seek or load inside the loop
                        _close(self._running)
                        feed = self._feed()
                        moves, turn = progress.moves, self._start(feed)
                        every = max(1, turn.state.lanes * turn.state.run // feed.step_size(turn.state))  # steps a turn
                        steps = _with_last(self._running[0], self._accelerator is not None)
                    step, self.end_of_dataloader = next(steps)
                    if step is None:
                        progress.finish(turn.final)
                        return
                    progress.deliver(step.size, step.cursors)
                    if self._team and turn.shared and turn.state.step % every == 0:
                        self._team.publish(turn.state, turn.shared)
                    self._last, self._last_feed = step._replace(batch=None), feed
                    self.remainder = step.real if step.padding else 0
                    batch = self._placed(pin_memory(step.batch) if pins else step.batch)  # type: ignore[no-untyped-call]
                    self._waited += time.perf_counter() - began
                    yield batch
                raise RuntimeError("A newer loop over this loader has taken over. To look at a batch, use peek().")
        except Exception:
            if loop == self._loops:
                progress.interrupt()
            raise
        finally:
            if loop == self._loops:
                self._stop()

    def _start(self, feed: Feed) -> Pass:
        state, meeting = self._progress.fix(feed.fresh), None
        feed.prepare(state)
        if feed.seat.group is None:
            self._team = None
        else:
            self._team = self._team if self._team and self._team.seat == feed.seat else Team.of(feed.seat)
            plan = state.fingerprint | {"": state.fingerprint[""] + feed.plan(state)}
            meeting = self._team.meet(plan, self.timeout or RANK_TIMEOUT)
        if self.num_workers and not (self._workers and self.persistent_workers):
            self._workers = self._pool(feed, state, self.persistent_workers)
        hosts = self._workers if self._workers and self.num_workers else Inline(feed.work)
        turn = Pass(state, hosts, self._reports, meeting)
        self._running.append(_steps(feed, turn, self._team))
        return turn

    def _stop(self) -> None:
        _close(self._running)
        if self._next_epoch:
            self._progress.set_epoch(self._next_epoch.pop())

    def _pool(self, feed: Feed, state: State, persistent: bool) -> Workers:
        setup = Setup(
            feed.work, feed.dataset, feed.workers, feed.prefetch, feed.worker_seed(state), self.worker_init_fn
        )
        return Workers(setup, self.multiprocessing_context, self.timeout, persistent, feed.locate, self._reports)

    def _feed(self) -> Feed:
        accelerated = self._accelerator and self._group is None and data_seat(self._accelerator)
        where = find_seat(self._told or accelerated or None, self._group)
        if isinstance(self.dataset, StatefulIterableDataset):
            return Streams(self, where, self._seed)
        if isinstance(self.dataset, IterableDataset):
            return Foreign(self, where, self._seed, self._sharded)
        return Indexed(self, where, self._seed)

    def _fresh(self) -> State:
        return self._feed().fresh()

    def _known(self) -> State:
        return self._progress.state or self._fresh().at_start(self.epoch)

    def _plan(self) -> dict[str, Any]:
        return self._feed().explain(self._known().copy())

    def _save(self, state: State) -> dict[str, Any]:
        """As ``state_dict``, for a copy of ``_known()`` from before a framework fetched ahead."""
        if self._team:
            self._team.collect(state)
        return dump(state)

    def _rewind(self, state: State) -> None:
        """Take back the batches that a framework fetched ahead and never used."""
        self._stop()
        self._progress.move(state.copy())


def _steps(feed: Feed, turn: Pass, team: Team | None = None) -> Generator[Step, None, None]:
    reason, finished = "", False
    try:
        yield from feed.steps(turn)
        finished = True
    except Exception as error:
        reason = f"it failed with {summary(error)}"
        raise
    finally:
        turn.hosts.release(finished and turn.idle)
        if team and turn.shared:
            team.publish(turn.state, turn.shared)
        if turn.meeting:
            turn.meeting.close(reason, finished)


def _with_last(steps: Iterator[Step], look_ahead: bool) -> Iterator[tuple[Step | None, bool]]:
    """Each step and, if asked for, whether it is the last; then None."""
    step = next(steps, None)
    while step is not None:
        following = next(steps, None) if look_ahead else None
        yield step, look_ahead and following is None
        step = following if look_ahead else next(steps, None)
    yield None, True


def _close(running: list[Generator[Step, None, None]]) -> None:
    while running:
        running.pop().close()
