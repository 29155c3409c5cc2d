"""What the loop needs from each kind of dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from shardmark.checkpoint.encoding import dump_state, parse_state
from shardmark.checkpoint.fingerprint import check_same_recipe
from shardmark.checkpoint.plan import Seeds, decisions
from shardmark.checkpoint.state import Fingerprint, LaneCursor, State
from shardmark.distributed.coordinator import Coordinator
from shardmark.distributed.ranks import DataRank
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.origins import Origin, OriginLookup, Tag, Trace
from shardmark.planning.change import NO_CHANGE, ChangeReport
from shardmark.runtime.collate import Collator
from shardmark.runtime.jobs import Executor, Work
from shardmark.runtime.lookup import IndexLookup
from shardmark.runtime.notices import Reports
from shardmark.runtime.progress import Learned, Objects

Gather = Callable[[Any], list[Any]]
"""Gives each rank the plain values that all ranks of its group have passed. Without a group, there is only its own."""


@dataclass(frozen=True)
class Settings:
    """A loader's arguments as they are now. The defaults are those of a dataset that is iterated alone."""

    rank: DataRank = field(default_factory=DataRank)
    seeds: Seeds = field(default_factory=Seeds)
    batch_size: int = 1
    drop_last: bool = False
    collator: Collator = field(default_factory=Collator)
    timeout: float = 0
    num_workers: int = 0
    prefetch_factor: int = 1
    persistent_workers: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    needs_equal_batches: bool = False  # on all ranks, since accelerate gathers them
    prefers_file_order: bool = False  # to speed, so an unshuffled stream gets one lane on any cluster

    @property
    def function_seed(self) -> int:
        """That of all the user's code. Ranks that each have their own data have different ones."""
        return self.collator.seed

    def with_seeds(self, seeds: Seeds) -> "Settings":
        return replace(self, seeds=seeds, collator=replace(self.collator, seed=seeds.functions))


class Step(msgspec.Struct, frozen=True):
    """One rank's batch, and what delivering it does to the state."""

    batch: Any  # or a ``Failure``, if the loop may go on without it
    tags: list[Tag]
    advance: int  # by which the position moves
    samples: int  # on all ranks together
    padding: int  # repeats after those
    cursors: dict[int, LaneCursor]
    learned: Learned | None = None


@dataclass
class Iteration:
    """One walk through the steps from a state on. Without a coordinator, the rank is on its own."""

    state: State
    executor: Executor
    reports: Reports
    coordinator: Coordinator | None = None
    plan: Any = None  # the adapter's record of what the other ranks count on, which a retry gets back
    restores_objects: bool = True  # from the state; or else the user's dataset and sampler go on as they are
    # The adapter sets the rest.
    owned_lanes: list[int] = field(default_factory=list)  # whose cursors the other ranks need from this one
    last_cursors: dict[int, LaneCursor] = field(default_factory=dict)  # at the end
    next_cursors: dict[int, LaneCursor] = field(default_factory=dict)  # at the end: the next epoch's first
    objects: Objects = Objects.BETWEEN_EPOCHS  # at the end
    is_idle: bool = False  # at the end: the executor has nothing left to do


class DatasetAdapter(ABC):
    """Made anew for each use, since a loader's attributes may change. It keeps no hold on the loader."""

    work: Work  # what the executor does with a job

    def __init__(self, dataset: Any, settings: Settings) -> None:
        self.dataset = dataset
        self.settings = settings
        self.origins: OriginLookup = IndexLookup(dataset)

    @abstractmethod
    def fresh(self) -> State:
        """The state of a first start."""

    def adopt(self, saved: State, fresh: State) -> None:  # noqa: B027
        """Check the rest of a state whose fingerprint fits, and bring it up to date."""

    @abstractmethod
    def steps(self, iteration: Iteration) -> Generator[Step, None, None]: ...

    def accept(self, saved: Mapping[str, Any]) -> State:
        """The state to go on from, or ``StateMismatchError``."""
        state, fresh = parse_state(saved), self.fresh()
        check_same_recipe(state, fresh)
        state.old_plan = None  # only a recipe has a plan
        self.adopt(state, fresh)
        return state

    def accept_changed(self, saved: Mapping[str, Any], gather: Gather) -> tuple[State, ChangeReport]:
        """As ``accept``, for a state whose recipe may differ. Only a recipe of ours can."""
        return self.accept(saved), NO_CHANGE

    def take_over(self, state: State, gather: Gather) -> tuple[State, ChangeReport]:
        """As ``accept_changed``, for the state of a running loader whose dataset or batch size has been replaced."""
        return self.accept_changed(dump_state(state), gather)

    def prepare(self, state: State) -> None:  # noqa: B027
        """Do once what every worker needs."""

    def step_size(self, state: State) -> int:
        """By how much a full step moves the position."""
        return self.settings.batch_size * self.settings.rank.world_size

    def worker_seed(self, state: State) -> int:
        return derive_seed(self.settings.function_seed, state.epoch, self.settings.rank.rank) >> 2

    def agreement(self, state: State) -> Fingerprint:
        """All that the ranks must agree on."""
        return state.fingerprint | {"": state.fingerprint[""] + self.shared_settings(state)}

    def shared_settings(self, state: State) -> list[str]:
        batches = f"batch_size={self.settings.batch_size}, drop_last={self.settings.drop_last}"
        return [
            f"epoch {state.epoch}, position {state.position}",
            f"{state.lanes} lanes, turns of {state.turn_length}, {batches}",
            f"{decisions(state.plan.tree)}",
            f"dry lanes {derive_seed(sorted(state.ends.items()), state.known):x}",
            f"contents {[content.digest for _, content in sorted(state.contents.items())]}",
            f"options {sorted(state.reader_options.items())}",
            f"{state.last_change} (after a change of recipe, all ranks must load the same state)",
            f"weights {state.weights}",
            f"{state.plan.seeds}",
            f"date {state.plan.date}",
        ]

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        locate = self.origins.locate
        return [list(map(locate, tag.codes)) if isinstance(tag, Trace) else [locate(tag)] for tag in tags]
