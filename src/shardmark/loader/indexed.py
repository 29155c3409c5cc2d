"""The adapter of map-style datasets. The sampler runs here, and workers fetch and collate.

The order is the sampler's *draws*: indices, or whole batches if the sampler makes its own.
"""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import State
from shardmark.distributed.ranks import RankAndSize
from shardmark.loader.adapter import LoaderAdapter, seed_shuffling
from shardmark.order.seeds import derive_seed, permutation
from shardmark.order.sequence import Piece
from shardmark.order.topology import batches_in_order
from shardmark.pipeline.origins import NOWHERE, CurrentRow
from shardmark.pipeline.seeding import reseed, seeded
from shardmark.runtime.adapter import Iteration, Settings, Step
from shardmark.runtime.collate import Collator

_CHUNK = 4096  # of the sampler's draws, made under one seed


class _Job(NamedTuple):
    key: tuple[int, ...]  # for seeds
    draws: list[Any]
    positions: list[int]  # of each draw in the order


class _Submitted(NamedTuple):
    worker: int
    job: _Job
    step: Step  # as yet without its batch


@dataclass(frozen=True)
class _Fetch:
    dataset: Any
    collator: Collator
    draws_indices: bool  # and we make batches of them

    def __call__(self, job: _Job) -> Generator[tuple[Any], None, None]:
        with seeded(derive_seed(job.key, job.positions[0])):
            samples = self._samples(job)
        yield (self.collator(samples, *job.key, job.positions[0]),)  # in a tuple, since a batch may be None

    def _samples(self, job: _Job) -> Any:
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


def _unwrap_sampler(loader: DataLoader[Any]) -> tuple[Any, BatchSampler | None]:
    """The sampler whose draws are the order, and the plain ``BatchSampler`` around it, if there is one."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return (outer.sampler, outer) if type(outer) is BatchSampler else (outer, None)


def sampler_rank(loader: DataLoader[Any]) -> RankAndSize | None:
    """The rank and world size of a sampler that is already distributed."""
    sampler, _ = _unwrap_sampler(loader)
    for each in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(getattr(each, "num_replicas", None), int) and hasattr(each, "rank"):
            return each.rank, each.num_replicas  # type: ignore[union-attr]
    return None


class IndexedAdapter(LoaderAdapter):
    def __init__(self, loader: DataLoader[Any], settings: Settings) -> None:
        sampler, batches = _unwrap_sampler(loader)
        batch_size, drop_last = (1, False) if batches is None else (batches.batch_size, batches.drop_last)
        super().__init__(loader.dataset, replace(settings, batch_size=batch_size, drop_last=drop_last))
        self.work = _Fetch(self.dataset, settings.collator, draws_indices=batches is not None)
        self._draws_batches = settings.collator.batched and batches is None
        is_torchs = type(sampler) is DistributedSampler
        self._sampler = _undistributed(sampler, len(self.dataset)) if is_torchs else sampler
        self._splits_itself = not is_torchs and sampler_rank(loader) is not None
        self._rank, self._world_size = (0, 1) if self._splits_itself else settings.rank[:2]

    def fresh(self) -> State:
        sampler = f"{type(self._sampler).__name__} of {_size(self._sampler)}"
        if self._splits_itself:
            sampler += f", split over {self.settings.rank.world_size} ranks"
        lines = [f"map-style data of {_size(self.dataset)} items", sampler]
        if type(self._sampler) is DistributedSampler:
            lines += [f"seed={self._sampler.seed}", f"shuffle={self._sampler.shuffle}"]
        return State(order=2, fingerprint={"": [*lines, f"seed={self.settings.seed}"]})

    def adopt(self, saved: State, fresh: State) -> None:
        has_lanes = (saved.lanes, saved.run) != (1, 1) or saved.ends or saved.cursors or saved.weight_changes
        require(not has_lanes, "it has lanes, which map-style data has not")

    def step_size(self, state: State) -> int:
        return self._world_size * self.settings.batch_size

    def length(self) -> int:
        return self.count_steps(len(self._sampler), self._world_size)

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        return {
            "data": state.fingerprint[""],
            "read by": "seeking",
            "ranks": self.settings.rank.world_size,
            "resume": "draws the sampler's indices again, and loads no item twice",
        }

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        executor = iteration.executor
        workers = itertools.cycle(range(executor.count))
        planned = self._plan_steps(iteration.state)
        submitted: deque[_Submitted] = deque()

        def unfinished(worker: int) -> list[_Job]:
            return [each.job for each in submitted if each.worker == worker]

        while True:
            room = executor.count * self.settings.prefetch_factor - len(submitted)
            for job, step in itertools.islice(planned, room):
                submitted.append(_Submitted(next(workers), job, step))
                executor.submit(submitted[-1].worker, job)
            if not submitted:
                break
            worker = submitted[0].worker
            [batch] = executor.receive(worker, partial(unfinished, worker))
            yield submitted.popleft().step._replace(batch=batch)
        iteration.is_idle = True

    def _plan_steps(self, state: State) -> Iterator[tuple[_Job, Step]]:
        step_size, position = self.step_size(state), state.position
        key = (self.settings.seed, state.epoch, self.settings.rank.rank if self._splits_itself else 0)
        order = itertools.islice(self._draws(state.epoch), position, None)
        while draws := list(itertools.islice(order, step_size)):
            if len(draws) < step_size and self.settings.drop_last:
                return
            yield self._plan_step(draws, position, key)
            position += len(draws)

    def _plan_step(self, draws: list[Any], position: int, key: tuple[int, ...]) -> tuple[_Job, Step]:
        batches = batches_in_order([Piece(0, 0, len(draws))], self._world_size, self.settings.batch_size)
        picks = [[i for _, start, stop in batch for i in range(start, stop)] for batch in batches]
        own = [draws[i] for i in picks[self._rank]]
        sizes = [len(draw) if self._draws_batches else 1 for draw in draws]
        padding = sum(sizes[i] for batch in picks for i in batch) - sum(sizes)
        tags = list(own[0]) if self._draws_batches else own
        job = _Job(key, own, [position + i for i in picks[self._rank]])
        return job, Step(None, tags, len(draws), sum(sizes), padding, {})

    def _draws(self, epoch: int) -> Iterator[Any]:
        sampler, seed = self._sampler, self.settings.seed
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            yield from map(int, permutation(len(sampler), derive_seed(seed, epoch)))
            return
        for each in (sampler, getattr(sampler, "sampler", None)):
            seed_shuffling(each, epoch, seed)
        draws = None
        for number in itertools.count():
            with seeded(derive_seed(seed, epoch, "sampler", number)):
                draws = iter(sampler) if draws is None else draws
                # A copy of each list, since a sampler may fill the same one again.
                chunk = [list(draw) if isinstance(draw, list) else draw for draw in itertools.islice(draws, _CHUNK)]
            yield from chunk
            if len(chunk) < _CHUNK:
                return


def _undistributed(sampler: DistributedSampler[Any], items: int) -> DistributedSampler[Any]:
    """Undo its split, so that ours can change at a resume."""
    whole = copy.copy(sampler)
    whole.num_samples = whole.total_size = sampler.total_size if sampler.drop_last else items
    whole.rank = 0
    whole.num_replicas = 1
    return whole


def _size(sized: Any) -> int | str:
    return len(sized) if hasattr(sized, "__len__") else "?"
