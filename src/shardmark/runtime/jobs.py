"""What passes between the loop and the processes that read for it: jobs go out, and runs come back."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shardmark.checkpoint.state import LaneCursor, State
from shardmark.pipeline.block import Skip
from shardmark.pipeline.origins import Tag
from shardmark.storage.retry import Notice

Work = Callable[[Any], Generator[Any, None, None]]
"""Turns a job into its results, none of which is None. It must survive pickling, with its lambdas."""


@dataclass(frozen=True)
class Job:
    """Which lanes a process is to read, each from which sample on."""

    state: State
    starts: dict[int, int]
    collates: bool  # whether each full run is a batch


class Run(NamedTuple):
    """Up to a run length of a lane's samples. A shorter one is the lane's last."""

    lane: int
    start: int
    size: int
    payload: Any  # the batch if it is collated, or else the samples
    is_collated: bool
    tags: list[Tag]
    cursor: LaneCursor  # after it
    skips: tuple[Skip, ...] = ()
    notices: tuple[Notice, ...] = ()
    signature: str | None = None  # tells whether two copies of a foreign iterable begin alike

    @property
    def stop(self) -> int:
        return self.start + self.size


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
