"""The feed of map-style datasets. The sampler runs here; workers fetch and collate."""

import copy
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from shardmark.loader.feed import Collator, Feed, Pass, Step, align
from shardmark.loader.ranks import Seat
from shardmark.order import Piece, deal_in_order
from shardmark.origins import Trail
from shardmark.randomness import derive, permutation, reseed, seeded
from shardmark.state import State

_CHUNK = 4096  # of the sampler's output, drawn under one seed


class _Job(NamedTuple):
    key: tuple[int, ...]
    units: list[Any]  # indices, or one batch of a sampler that makes its own
    places: list[int]


@dataclass(frozen=True)
class _Fetch:
    dataset: Any
    collator: Collator
    groups: bool  # the units are indices that we made a batch of

    def __call__(self, job: _Job) -> Iterator[tuple[Any]]:
        index = job.units if self.groups else job.units[0]
        with seeded(derive(job.key, job.places[0])):
            if not self.collator.batched:
                samples = [self.dataset[index]]
            elif getattr(self.dataset, "__getitems__", None):
                samples = self.dataset.__getitems__(index)
            else:
                samples = []
                for number, each in enumerate(index):
                    if self.groups:  # so that an item's augmentation does not depend on the topology
                        reseed(derive(job.key, job.places[number]))
                    Trail.leave(each if isinstance(each, int) and each >= 0 else -1)
                    samples.append(self.dataset[each])
        yield (self.collator(samples, *job.key, job.places[0]),)


def inner_sampler(loader: DataLoader[Any]) -> tuple[Any, BatchSampler | None]:
    """The sampler whose output is the order, and the plain ``BatchSampler`` around it, if there is one."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return (outer.sampler, outer) if type(outer) is BatchSampler else (outer, None)


def told_seat(loader: DataLoader[Any]) -> tuple[int, int] | None:
    """The rank and world size of a sampler that is already distributed."""
    sampler = inner_sampler(loader)[0]
    for each in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(getattr(each, "num_replicas", None), int) and hasattr(each, "rank"):
            return each.rank, each.num_replicas  # type: ignore[union-attr]
    return None


class Indexed(Feed):
    def __init__(self, loader: DataLoader[Any], seat: Seat, seed: int) -> None:
        super().__init__(loader, seat, seed)
        self.sampler, batches = inner_sampler(loader)
        self.batch_size, self.drop_last = (batches.batch_size, batches.drop_last) if batches else (1, False)
        self.work = self.fetch = _Fetch(self.dataset, self.collator, batches is not None)
        self.rank, self.world_size, self.split = seat.rank, seat.world_size, ""
        if type(self.sampler) is DistributedSampler:  # undo its split, so that ours can change at a resume
            whole = self.sampler = copy.copy(self.sampler)
            whole.num_samples = whole.total_size = whole.total_size if whole.drop_last else len(self.dataset)
            whole.rank, whole.num_replicas = 0, 1
        elif told_seat(loader):
            self.rank, self.world_size, self.split = 0, 1, f", split over {seat.world_size} ranks"

    def fresh(self) -> State:
        items, draws = (len(each) if hasattr(each, "__len__") else "?" for each in (self.dataset, self.sampler))
        settings = [
            f"{name}={getattr(self.sampler, name)}"
            for name in ("seed", "shuffle")
            if type(self.sampler) is DistributedSampler
        ]
        sampler = f"{type(self.sampler).__name__} of {draws}{self.split}"
        return State(fingerprint={"": [f"map-style data of {items} items", sampler, *settings, f"seed={self.seed}"]})

    def step_size(self, state: State) -> int:
        return self.world_size * self.batch_size

    def length(self) -> int:
        steps, rest = divmod(len(self.sampler), self.world_size * self.batch_size)
        return steps + bool(rest and not self.drop_last)

    def explain(self, state: State) -> dict[str, Any]:
        resume = "draws the sampler's indices again, and loads no item twice"
        return {"data": state.fingerprint[""], "read by": "seeking", "ranks": self.seat.world_size, "resume": resume}

    def steps(self, turn: Pass) -> Generator[Step, None, None]:
        hosts, plans = turn.hosts, enumerate(self._plans(turn.state))
        flying: deque[tuple[int, _Job, Step]] = deque()
        while True:
            for number, (job, step) in islice(plans, hosts.count * self.prefetch - len(flying)):
                flying.append((number % hosts.count, job, step))
                hosts.submit(number % hosts.count, job)
            if not flying:
                break
            host, _, step = flying[0]
            [batch] = hosts.receive(host, lambda: [job for other, job, _ in flying if other == flying[0][0]])
            flying.popleft()
            yield step._replace(batch=batch)
        turn.idle = True

    def _plans(self, state: State) -> Iterator[tuple[_Job, Step]]:
        full, position = self.step_size(state), state.position
        key = (self.seed, state.epoch, self.seat.rank if self.split else 0)
        order = islice(self._order(state.epoch), position, None)
        while (units := list(islice(order, full))) and (len(units) == full or not self.drop_last):
            batches = deal_in_order([Piece(0, 0, len(units))], self.world_size, self.batch_size)
            picks = [[i for _, start, stop in batch for i in range(start, stop)] for batch in batches]
            own = [units[i] for i in picks[self.rank]]
            sizes = [len(unit) if self.collator.batched and not self.fetch.groups else 1 for unit in units]
            padding = sum(sizes[i] for batch in picks for i in batch) - sum(sizes)
            tags = list(own[0]) if self.collator.batched and not self.fetch.groups else own
            job = _Job(key, own, [position + i for i in picks[self.rank]])
            yield job, Step(None, tags, len(units), sum(sizes), padding, {})
            position += len(units)

    def _order(self, epoch: int) -> Iterator[Any]:
        sampler = self.sampler
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            yield from map(int, permutation(len(sampler), derive(self.seed, epoch)))
            return
        for each in (sampler, getattr(sampler, "sampler", None)):
            align(each, epoch, self.seed)
        units = None
        for number in count():
            with seeded(derive(self.seed, epoch, "sampler", number)):
                units = iter(sampler) if units is None else units
                chunk = [list(unit) if isinstance(unit, list) else unit for unit in islice(units, _CHUNK)]
            yield from chunk
            if len(chunk) < _CHUNK:
                return
