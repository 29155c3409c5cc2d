"""Loads and collates one batch of a map-style dataset, in a worker or in the main process."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmark import timing
from shardmark.loader import own_state
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.global_generators import reseed
from shardmark.pipeline.origins import NOWHERE, CurrentRow
from shardmark.pipeline.seeding import seeded
from shardmark.runtime.collate import Collator
from shardmark.runtime.failure import Failure, attempt


class FetchJob(NamedTuple):
    key: tuple[int, ...]  # for seeds
    draws: list[Any]
    positions: list[int]  # of each draw in the order
    dataset_state: object = None  # to load first


class Fetched(NamedTuple):
    batch: Any
    dataset_state: object
    warnings: list[str]


@dataclass(frozen=True)
class Fetch:
    dataset: Any
    collator: Collator
    draws_indices: bool  # and we make batches of them

    def __call__(self, job: FetchJob) -> Generator[Fetched, None, None]:
        warnings: list[str] = []
        with seeded(derive_seed(job.key, job.positions[0])):
            if job.dataset_state is not None:
                own_state.load(self.dataset, *own_state.parse(job.dataset_state, 1))
                reseed(derive_seed(job.key, job.positions[0]))
            with timing.step("the dataset's __getitem__"):
                batch = attempt(self._samples, job)
            dataset_state = own_state.save([self.dataset], warnings.append)
        if not isinstance(batch, Failure):
            batch = attempt(self.collator, batch, *job.key, job.positions[0])
        yield Fetched(batch, dataset_state, warnings)

    def _samples(self, job: FetchJob) -> Any:
        indices = job.draws if self.draws_indices else job.draws[0]
        if not self.collator.batched:
            return [self.dataset[indices]]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        samples = []
        for number, index in enumerate(indices):
            if self.draws_indices:  # so that an item's augmentation does not depend on the topology
                reseed(derive_seed(job.key, job.positions[number]))
            CurrentRow.set(index if isinstance(index, int) and index >= 0 else NOWHERE)
            samples.append(self.dataset[index])
        return samples
