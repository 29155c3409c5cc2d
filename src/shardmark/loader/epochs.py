"""Notices the epochs that a program sets beside its loader, and a new loader for which it has set none."""

import weakref
from collections import deque
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from shardmark.checkpoint.state import State
from shardmark.dataset import StatefulIterableDataset
from shardmark.errors import warn
from shardmark.order.seeds import digest

_REMEMBERED = 16


class EpochWatcher:
    """Watches the objects whose ``set_epoch`` steers torch's loader: a stream, a recipe, a dataset or a sampler."""

    def __init__(self, owners: Sequence[object]) -> None:
        self._owners = [each for each in owners if hasattr(each, "set_epoch")]
        self._seen = [(0, 0)] * len(self._owners)

    def take_news(self) -> int | None:
        """The epoch that one of them has been given since the last call."""
        before, self._seen = self._seen, list(map(_read_epoch, self._owners))
        return next((now[1] for then, now in zip(before, self._seen) if now != then), None)


def _read_epoch(owner: object) -> tuple[int, int]:
    """A count of the calls of ``set_epoch``, which only a recipe has, and the epoch."""
    if isinstance(owner, StatefulIterableDataset):
        return owner._read_epoch()
    epoch = getattr(owner, "epoch", getattr(owner, "_epoch", 0))
    return 0, max(0, int(epoch)) if isinstance(epoch, Integral) else 0


class _Finished(NamedTuple):
    """An epoch that some loader has run to its end."""

    dataset: "weakref.ref[Any] | int"  # the id of one that takes no weak reference, such as a list
    order: str  # a digest of all else that decides it


_finished: deque[_Finished] = deque(maxlen=_REMEMBERED)
_warned: deque[_Finished] = deque(maxlen=_REMEMBERED)


def note_finished(dataset: object, state: State) -> None:
    _finished.append(_record(dataset, state))


def warn_if_finished(dataset: object, state: State) -> None:
    record = _record(dataset, state)
    if any(_is_same(record, each) for each in _finished) and not any(_is_same(record, each) for each in _warned):
        _warned.append(record)
        warn(
            f"This new loader repeats epoch {state.epoch} in the same order as one that has just finished it. "
            "Keep one loader for all epochs, or call set_epoch on each new one."
        )


def _record(dataset: object, state: State) -> _Finished:
    order = digest(state.epoch, state.plan.seeds, state.fingerprint, state.reader_options)
    try:
        return _Finished(weakref.ref(dataset), order)
    except TypeError:
        return _Finished(id(dataset), order)


def _is_same(first: _Finished, second: _Finished) -> bool:
    """It never compares the datasets themselves, as ``==`` on weak references would."""
    both_ids = isinstance(first.dataset, int) and isinstance(second.dataset, int)
    return first.order == second.order and (
        first.dataset == second.dataset if both_ids else first.dataset is second.dataset
    )
