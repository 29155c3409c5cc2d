"""What the loader needs from an adapter beyond what the loop does, and the seeding that two adapters share."""

import random
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardmark.checkpoint.state import State
from shardmark.order.seeds import derive_seed
from shardmark.runtime.adapter import DatasetAdapter, Gather
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports


class LoaderAdapter(DatasetAdapter):
    @abstractmethod
    def length(self, state: Callable[[], State]) -> int:
        """The steps of an epoch, or TypeError."""

    @abstractmethod
    def explain(self, state: State, steps: int) -> dict[str, Any]:
        """The plan, for ``explain.render``."""

    def reshuffles(self) -> bool:
        """Whether each epoch is meant to have another order."""
        return False

    def has_own_data(self, state: State, gather: Gather) -> bool:
        """Before a first loop on several ranks: whether each has its own part. It raises if that cannot be told."""
        return False

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        """One whose work leaves the dataset as it is."""
        return InlineExecutor(self.work)

    def with_own_states(self, state: State) -> State:
        """The state, with those that the user's objects have now. They must be between two epochs."""
        return state

    def refreshed(self, state: State) -> State:
        """The state of the iteration that is under way, with what the training loop has since done to the objects."""
        return state

    def count_steps(self, samples: int, ranks: int) -> int:
        steps, rest = divmod(samples, ranks * self.settings.batch_size)
        return steps + bool(rest and not self.settings.drop_last)


def seed_shuffling(owner: Any, epoch: int, seed: int) -> None:
    """Make a sampler or an iterable shuffle by the seed and the epoch alone, and so alike on all ranks."""
    if hasattr(owner, "set_epoch"):
        owner.set_epoch(epoch)
    generator = getattr(owner, "generator", None)
    seed = derive_seed(seed, epoch, "generator")
    if isinstance(generator, torch.Generator):
        owner.generator = torch.Generator().manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        owner.generator = np.random.default_rng(seed)
    elif isinstance(generator, random.Random | np.random.RandomState):
        owner.generator = type(generator)(seed % 2**32)


SAY_IF_SHARDED = (
    "Pass sharded=True if each rank has its own part of the data, or sharded=False if all have the same and the loader "
    "is to split it."
)
