"""Counts the seconds that each step of loading takes. A second counts for the innermost step alone.

Each loop and each worker has a clock. ``step`` uses the one that is running in its thread, if there is any.
"""

import threading
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")

FETCHING = "fetching"
DECODING = "decoding"
COLLATING = "collating"
MOVING = "moving between processes"
WAITING_FOR_RANKS = "waiting for other ranks"
WAITING_FOR_WORKERS = "waiting for workers"
PLANNING = "planning"
OTHER = "bookkeeping"


class Clock:
    """``with clock.running(...)`` makes it the clock of this thread."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._step = OTHER
        self._since = 0.0
        self._outer: Clock | None = None

    def running(self, name: str) -> "Clock":
        self._step = name
        return self

    def __enter__(self) -> None:
        self._outer, _current.clock, self._since = _current.clock, self, perf_counter()

    def __exit__(self, *error: object) -> None:
        self.switch_to(OTHER)
        _current.clock, self._outer = self._outer, None

    def switch_to(self, name: str) -> str:
        """Returns the step that it was at."""
        now, earlier = perf_counter(), self._step
        self.seconds[earlier] = self.seconds.get(earlier, 0.0) + now - self._since
        self._step, self._since = name, now
        return earlier

    def add(self, seconds: Mapping[str, float]) -> None:
        for name, each in seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + each


class _Current(threading.local):
    clock: Clock | None = None


_current = _Current()


class step:
    """The time within its ``with`` block counts for this name. No generator may yield within the block."""

    __slots__ = ("_clock", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        self._clock = _current.clock

    def __enter__(self) -> None:
        if self._clock:
            self._name = self._clock.switch_to(self._name)

    def __exit__(self, *error: object) -> None:
        if self._clock:
            self._clock.switch_to(self._name)


class Timed(Generic[T]):
    """An iterator for whose items the time counts as a step. Unlike a generator, it keeps no item alive."""

    def __init__(self, items: Iterator[T], name: str) -> None:
        self._items = items
        self._name = name

    def __iter__(self) -> "Timed[T]":
        return self

    def __next__(self) -> T:
        with step(self._name):
            return next(self._items)


def count_as(name: str, seconds: float) -> None:
    """So many seconds of the present step count for this name. It is for steps that are too short for ``step``."""
    if clock := _current.clock:
        clock.add({name: seconds})
        clock.add({clock._step: -seconds})


def count_wait_for(thread: Clock, waited: float) -> None:
    """This thread has just waited so long for another. That counts for the other's steps, in their proportions."""
    if total := sum(thread.seconds.values()):
        for name, seconds in thread.seconds.items():
            count_as(name, waited * seconds / total)
