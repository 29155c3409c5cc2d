"""Reads one copy of a foreign iterable as a lane. Its own ``state_dict``, if it has one, is the cursor."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from shardmark.checkpoint.state import LaneCursor, Totals
from shardmark.distributed.wire import dumps
from shardmark.errors import StateMismatchError
from shardmark.loader import own_state
from shardmark.loader.adapter import seed_shuffling
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.global_generators import reseed
from shardmark.pipeline.seeding import seeded
from shardmark.runtime.collate import Collator
from shardmark.runtime.failure import Failure, attempt
from shardmark.runtime.jobs import Job, Run
from shardmark.runtime.worker import WatchedWorkerInfo
from shardmark.storage.retry import Notice

SAME_AS_FIRST = ""
"""The signature of a worker's copy that cannot have split itself."""


def parse_own_states(cursor: LaneCursor) -> list[Any]:
    """What the iterable and its iterator save themselves. Either may be None."""
    return own_state.parse(cursor.bookmark, 2)


@dataclass(frozen=True)
class ForeignReader:
    """Calling it with a job of one lane yields that lane's runs."""

    dataset: Any
    collator: Collator
    salt: int  # the rank, if we were told that the ranks' copies differ
    goes_on: bool  # after an exception, which then takes the place of a batch

    def __call__(self, job: Job) -> Generator[Run, None, None]:
        [(lane, start)] = job.starts.items()
        epoch, run = job.state.epoch, job.state.run
        cursor = job.state.cursors.get(lane, LaneCursor())
        count, faults = (0, 0) if cursor.bookmark is None else (cursor.count, _faults(cursor))
        samples = self._open(epoch, cursor)
        warnings = []
        if count < start:
            warnings.append("The iterable has no state to resume from, and is replayed. Give it state_dict methods.")
        may_be_at_its_end = not count and cursor.bookmark is not None
        while True:
            # All copies begin under one seed, so that one that shuffles and then splits itself covers the data.
            with seeded(derive_seed(self.collator.seed, epoch, self.salt, lane if count else 0, count)):
                taken = attempt(_take, samples, run)
            has_failed = isinstance(taken, Failure)
            faults += has_failed
            if has_failed and not (self.goes_on and (count >= start or faults <= _faults(cursor))):
                taken.throw()
            if may_be_at_its_end and taken == []:  # it took the state after the last epoch for one within this
                samples, may_be_at_its_end = self._open(epoch, LaneCursor()), False
                continue
            may_be_at_its_end = False
            size = run if has_failed else len(taken)
            first, count = count, count + size
            if first < start and size < run:
                raise StateMismatchError(f"The iterable ends after {count} samples, and the state has it at {start}.")
            if first < start and count == cursor.count and faults < _faults(cursor):
                raise StateMismatchError(
                    "A batch was left out after an exception that did not come again in the replay, so the iterable's "
                    "place is lost. Give it state_dict methods."
                )
            if first >= start:
                signature = None if first else _signature(taken, lane)
                payload = self.collator(taken, epoch, lane, first) if size == run and not has_failed else taken
                owners = [self.dataset, None if samples is self.dataset else samples]
                totals = {"": Totals(faults=faults)} if faults else {}
                after = LaneCursor(count, own_state.save(owners, warnings.append), totals)
                yield Run(
                    lane, first, size, payload, size == run, [], after, (), tuple(map(Notice, warnings)), signature
                )
                warnings.clear()
            if size < run:
                return

    def first_cursor(self, epoch: int) -> LaneCursor | None:
        """Of an iterable that is between two epochs."""
        with seeded(self._opening_seed(epoch)):
            saved = own_state.save_if_ready([self.dataset, None])
        return None if saved is None else LaneCursor(0, saved)

    def _opening_seed(self, epoch: int) -> int:
        return derive_seed(self.collator.seed, epoch, self.salt)

    def _open(self, epoch: int, cursor: LaneCursor) -> Iterator[Any]:
        """In torchdata's order: the iterable's state, ``__iter__``, and then the state of what that returned."""
        dataset = self.dataset
        dataset_state, iterator_state = parse_own_states(cursor)
        with seeded(self._opening_seed(epoch)):
            is_there = not cursor.count and own_state.save_if_ready([dataset, None]) == cursor.bookmark
            if not cursor.count and not is_there:
                _load_before_iter(dataset, dataset_state)
                reseed(self._opening_seed(epoch))
            seed_shuffling(dataset, epoch, derive_seed(self.collator.seed, self.salt))
            if cursor.count:
                _load_before_iter(dataset, dataset_state)
            samples: Iterator[Any] = iter(dataset)
            if cursor.count and samples is dataset and own_state.save_if_ready([dataset, None]) != cursor.bookmark:
                iterator_state = dataset_state  # its __iter__ has started over
            own_state.load(samples, iterator_state if cursor.count else None)
        return samples


def _faults(cursor: LaneCursor) -> int:
    return sum(totals.faults for totals in cursor.totals.values())


def _take(samples: Iterator[Any], count: int) -> list[Any]:
    """Without calling ``__iter__`` again, as ``islice`` would: many iterables start over and return themselves."""
    taken: list[Any] = []
    with suppress(StopIteration):
        while len(taken) < count:
            taken.append(next(samples))
    return taken


def _load_before_iter(dataset: Any, state: Any) -> None:
    try:
        own_state.load(dataset, state)
    except StateMismatchError:
        if not isinstance(dataset, Iterator):
            raise
        own_state.load(iter(dataset), state)  # it is its own iterator, and sets itself up in __iter__


def _signature(samples: object, lane: int) -> str:
    if lane and get_worker_info() and not WatchedWorkerInfo.was_asked:
        return SAME_AS_FIRST
    try:
        return hashlib.blake2b(dumps(samples), digest_size=8).hexdigest()
    except Exception:
        return repr(samples)[:1000]
