"""What the loader needs from each kind of dataset."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from shardmark.lanes import UNNAMED
from shardmark.loader.meeting import Meeting
from shardmark.loader.ranks import Seat
from shardmark.origins import Origin, Tag, Trace
from shardmark.randomness import derive, seeded
from shardmark.runs import Hosts, Reports
from shardmark.state import Cursor, State


class Step(NamedTuple):
    batch: Any
    tags: list[Tag]
    size: int  # by which the position moves
    real: int  # samples on all ranks together
    padding: int  # repeats after those
    cursors: dict[int, Cursor]


@dataclass
class Pass:
    """One run through the steps. Without a meeting, the rank is on its own."""

    state: State
    hosts: Hosts
    reports: Reports
    meeting: Meeting | None = None
    idle: bool = False  # set by the feed: the hosts have nothing left to do
    shared: list[int] = field(default_factory=list)  # set by the feed: lanes whose cursors other ranks need
    final: dict[int, Cursor] = field(default_factory=dict)  # set by the feed at the end


@dataclass(frozen=True)
class Collator:
    """The user's ``collate_fn``, seeded by its batch's place in the order."""

    function: Callable[[Any], Any]
    batched: bool
    seed: int

    def seeded(self, *place: int) -> AbstractContextManager[None]:
        plain = self.function in (default_collate, default_convert)
        return nullcontext() if plain else seeded(derive(self.seed, "collate", *place))

    def __call__(self, samples: list[Any], *place: int) -> Any:
        with self.seeded(*place):
            return self.function(samples if self.batched else samples[0])


class Feed(ABC):
    """Made anew for each use, from the loader's attributes as they then are. It keeps no hold on the loader."""

    work: Callable[[Any], Iterator[Any]]  # what hosts do with a job
    lanes: int | None = None  # if the user pinned them

    def __init__(self, loader: DataLoader[Any], seat: Seat, seed: int) -> None:
        self.dataset: Any = loader.dataset
        self.seat, self.seed = seat, seed
        self.batch_size, self.drop_last = loader.batch_size or 1, loader.drop_last
        self.workers, self.prefetch = loader.num_workers, max(1, loader.prefetch_factor or 1)
        self.collator = Collator(loader.collate_fn, loader.batch_sampler is not None, seed)

    @abstractmethod
    def fresh(self) -> State: ...

    @abstractmethod
    def steps(self, turn: Pass) -> Generator[Step, None, None]: ...

    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def explain(self, state: State) -> dict[str, Any]: ...

    def adopt(self, saved: State, fresh: State) -> None:  # noqa: B027
        """Bring a checked state up to date, or refuse it."""

    def prepare(self, state: State) -> None:  # noqa: B027
        """Do once what every worker needs."""

    def step_size(self, state: State) -> int:
        return self.batch_size * self.seat.world_size

    def worker_seed(self, state: State) -> int:
        return derive(self.seed, state.epoch, self.seat.rank) >> 2

    def plan(self, state: State) -> list[str]:
        """What the ranks must agree on, besides the fingerprint."""
        ends, weights = sorted(state.ends.items()), [era.schedule for era in state.eras[-1:]]
        return [
            f"epoch {state.epoch}, position {state.position}",
            f"{state.lanes} lanes, runs of {state.run}, batch_size={self.batch_size}, drop_last={self.drop_last}",
            f"dry lanes {derive(ends, state.known):x}",
            f"contents {[content.digest for _, content in sorted(state.contents.items())]}",
            f"weights {weights}",
        ]

    def locate(self, code: int) -> Origin:
        return Origin(UNNAMED, type(self.dataset).__name__, code)

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        locate = self.locate
        return [list(map(locate, tag.codes)) if isinstance(tag, Trace) else [locate(tag)] for tag in tags]


def align(owner: Any, epoch: int, seed: int) -> None:
    """Make a sampler or an iterable shuffle by the seed and the epoch alone, and so alike on all ranks."""
    if hasattr(owner, "set_epoch"):
        owner.set_epoch(epoch)
    generator, seed = getattr(owner, "generator", None), derive(seed, epoch, "generator")
    if isinstance(generator, torch.Generator):
        owner.generator = torch.Generator().manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        owner.generator = np.random.default_rng(seed)
    elif isinstance(generator, random.Random | np.random.RandomState):
        owner.generator = type(generator)(seed % 2**32)
