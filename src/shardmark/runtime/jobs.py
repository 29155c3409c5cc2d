"""What passes between the loop and the processes that read for it: jobs go out, and turns come back."""

import pickle
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from msgspec.structs import astuple

from shardmark import timing
from shardmark.checkpoint.state import LaneCursor, State, Totals
from shardmark.distributed.wire import dumps
from shardmark.pipeline.block import Skip
from shardmark.pipeline.origins import Tag, Trace
from shardmark.storage.retry import Notice

Work = Callable[[Any], Generator[Any, None, None]]
"""Turns a job into its results, none of which is None. It must survive pickling, with its lambdas."""


@dataclass(frozen=True)
class Job:
    """Which lanes a process is to read, each from which sample on. Its results are lists of turns."""

    state: State
    starts: dict[int, int]
    collates: bool  # whether each full turn is a batch
    keeps_samples: bool = False  # as well, since a batch may yet be cut up or go to another rank
    turns_at_once: int = 1  # that one batch needs of this process. They cost less to hand over together.


class Turn(msgspec.Struct):
    """The samples that a lane gives at a time. A turn that is shorter than the others is the lane's last."""

    lane: int
    start: int
    size: int
    payload: Any  # the batch if it is collated, or else the samples
    is_collated: bool
    tags: list[Tag]
    cursor: LaneCursor  # after it
    skips: tuple[Skip, ...] = ()
    notices: tuple[Notice, ...] = ()
    pickled_samples: bytes | None = None  # of a collated turn, if the job keeps them and they can be pickled
    signature: str | None = None  # of its samples, while copies of a foreign iterable are being compared

    def __reduce__(self) -> tuple[Any, ...]:
        """Its records travel as plain tuples, since pickle takes longer over each class than over a few rows."""
        fields = astuple(self)
        count, bookmark, totals, *others = astuple(self.cursor)
        cursor = count, msgspec.to_builtins(bookmark), {name: astuple(each) for name, each in totals.items()}, *others
        tags = [tag if type(tag) is int else tuple(tag) for tag in self.tags]  # type: ignore[arg-type]
        return _turn_of, (fields[:5], tags, cursor, fields[7:])

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def has_samples(self) -> bool:
        return not self.is_collated or self.pickled_samples is not None

    def samples(self) -> list[Any]:
        if not self.is_collated:
            return list(self.payload)
        if self.pickled_samples is None:
            raise TypeError(
                "Ranks must share out a batch that a worker has collated, and its samples cannot be pickled. "
                "Make them plain values, arrays or tensors."
            )
        return list(pickle.loads(self.pickled_samples))


def _turn_of(first_fields: Any, tags: list[Any], cursor: Any, last_fields: Any) -> Turn:
    count, bookmark, totals, *others = cursor
    typed_cursor = LaneCursor(count, bookmark, {name: Totals(*each) for name, each in totals.items()}, *others)
    typed_tags = [tag if type(tag) is int else Trace._make(tag) for tag in tags]
    fields: Any = *first_fields, typed_tags, typed_cursor, *last_fields
    return Turn(*fields)


def pickle_samples(samples: list[Any]) -> bytes | None:
    """Call it before the collator, which may change them."""
    try:
        with timing.step(timing.MOVING):
            return dumps(samples)
    except Exception:  # which matters only if they are needed
        return None


class Executor(Protocol):
    """The processes that do jobs: workers, or this one. Each does its jobs in the order that it got them."""

    count: int

    def submit(self, worker: int, job: Any) -> None: ...

    def receive(self, worker: int, unfinished: Callable[[], Iterable[Any]]) -> Any:
        """A worker's next result. ``unfinished`` gives the jobs that a replacement must do, should it have died."""

    def release(self, is_idle: bool) -> None:
        """End an iteration. ``is_idle`` says that every result was received."""


class InlineExecutor:
    """Does jobs in this process, and only as far as results are asked for."""

    count = 1

    def __init__(self, work: Work) -> None:
        self._work = work
        self._under_way: list[Generator[Any, None, None]] = []

    def submit(self, worker: int, job: Any) -> None:
        self._under_way.append(self._work(job))

    def receive(self, worker: int, unfinished: Callable[[], Iterable[Any]]) -> Any:
        while (result := next(self._under_way[0], None)) is None:
            del self._under_way[0]
        return result

    def release(self, is_idle: bool) -> None:
        while self._under_way:
            self._under_way.pop().close()
