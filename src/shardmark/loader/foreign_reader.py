"""Reads one copy of a foreign iterable as a lane. Its own ``state_dict``, if it has one, is the cursor."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from shardmark.checkpoint import plain_data
from shardmark.checkpoint.state import LaneCursor
from shardmark.distributed.wire import dumps
from shardmark.errors import StateMismatchError, damaged_state, summary
from shardmark.loader.adapter import seed_shuffling
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.seeding import seeded
from shardmark.runtime.collate import Collator
from shardmark.runtime.jobs import Job, Run
from shardmark.runtime.worker import WatchedWorkerInfo
from shardmark.storage.retry import Notice

SAME_AS_FIRST = ""
"""The signature of a worker's copy that cannot have split itself."""


class OwnState(NamedTuple):
    """What the iterable and its iterator save themselves. Either may be None."""

    dataset: Any
    iterator: Any


def parse_own_state(cursor: LaneCursor | None) -> OwnState | None:
    if cursor is None or cursor.bookmark is None:
        return None
    try:
        return OwnState(*plain_data.decode(cursor.bookmark))
    except Exception as error:
        raise damaged_state(f"the iterable's own state does not decode: {summary(error)}") from None


@dataclass(frozen=True)
class ForeignReader:
    """Calling it with a job of one lane yields that lane's runs."""

    dataset: Any
    collator: Collator
    salt: int  # the rank, if we were told that the ranks' copies differ

    def __call__(self, job: Job) -> Generator[Run, None, None]:
        [(lane, start)] = job.starts.items()
        epoch, run = job.state.epoch, job.state.run
        own_state = parse_own_state(job.state.cursors.get(lane))
        count = job.state.cursors[lane].count if own_state else 0
        samples = self._open(epoch, own_state)
        notices = []
        if count < start:
            notices.append(
                Notice("The iterable has no state to resume from, and is replayed. Give it state_dict methods.")
            )
        while True:
            # All copies begin under one seed, so that one that shuffles and then splits itself covers the data.
            with seeded(derive_seed(self.collator.seed, epoch, self.salt, lane if count else 0, count)):
                taken = _take(samples, run)
            first, count = count, count + len(taken)
            is_full = len(taken) == run
            if first < start and not is_full:
                raise StateMismatchError(f"The iterable ends after {count} samples, and the state has it at {start}.")
            if first >= start:
                signature = None if first else _signature(taken, lane)
                payload = self.collator(taken, epoch, lane, first) if is_full else taken
                cursor = LaneCursor(count, self._save(samples, notices))
                yield Run(lane, first, len(taken), payload, is_full, [], cursor, (), tuple(notices), signature)
                notices.clear()
            if not is_full:
                return

    def _open(self, epoch: int, own_state: OwnState | None) -> Iterator[Any]:
        with seeded(derive_seed(self.collator.seed, epoch, self.salt)):
            seed_shuffling(self.dataset, epoch, derive_seed(self.collator.seed, self.salt))
            if own_state and own_state.dataset is not None:
                _load(self.dataset, own_state.dataset)
            samples: Iterator[Any] = iter(self.dataset)
            if own_state and own_state.iterator is not None:
                _load(samples, own_state.iterator)
        return samples

    def _save(self, samples: Any, notices: list[Notice]) -> object:
        owners: list[Any] = [self.dataset, None if samples is self.dataset else samples]
        states = [owner.state_dict() if hasattr(owner, "load_state_dict") else None for owner in owners]
        if all(state is None for state in states):
            return None
        try:
            return plain_data.encode(states)
        except TypeError as error:
            notices.append(
                Notice(f"The iterable's state holds a {error}, which is not plain data, so a resume replays it.")
            )
            return None


def _take(samples: Iterator[Any], count: int) -> list[Any]:
    """Without calling ``__iter__`` again, as ``islice`` would: many iterables start over and return themselves."""
    taken: list[Any] = []
    with suppress(StopIteration):
        while len(taken) < count:
            taken.append(next(samples))
    return taken


def _load(owner: Any, own_state: Any) -> None:
    try:
        owner.load_state_dict(own_state)
    except Exception as error:
        raise StateMismatchError(f"The iterable does not take its own saved state: {summary(error)}") from error


def _signature(samples: list[Any], lane: int) -> str:
    if lane and get_worker_info() and not WatchedWorkerInfo.was_asked:
        return SAME_AS_FIRST
    try:
        return hashlib.blake2b(dumps(samples), digest_size=8).hexdigest()
    except Exception:
        return repr(samples)[:1000]
