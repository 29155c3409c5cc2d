"""Ordinary programs, with torch's loader and with ours: which rows come, and what the seed and the epoch change."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node
from support import on_ranks, stream, take, write
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, get_worker_info

from shardmark import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
ROWS = 46


class Items(torch_data.Dataset):
    def __init__(self, numbers=range(ROWS), draw=lambda: torch.rand(()).item()):
        self.numbers, self.draw = list(numbers), draw

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return {"id": self.numbers[index], "noise": self.draw()}


class Lines(torch_data.IterableDataset):
    """It splits itself by rank, and by worker if ``worker_init_fn`` has not done that."""

    def __init__(self, rank, ranks):
        self.numbers, self.epoch, self.is_split = list(range(ROWS))[rank::ranks], 0, False

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        numbers, worker = random.Random(self.epoch).sample(self.numbers, len(self.numbers)), get_worker_info()
        numbers = numbers[worker.id :: worker.num_workers] if worker and not self.is_split else numbers
        return ({"id": number, "noise": torch.rand(()).item()} for number in numbers)


def one_loader(loader, before_epoch=lambda epoch: None):
    return [take(loader) for epoch in range(2) if not before_epoch(epoch)]


def shuffled_items(make, seed, rank, ranks, folder):
    torch.manual_seed(seed)
    return one_loader(make(Items(range(rank, ROWS, ranks)), 4, shuffle=True))


def seeded_after_the_loader_is_built(make, seed, rank, ranks, folder):
    loader = make(Items(range(rank, ROWS, ranks)), 4, shuffle=True, num_workers=2)
    torch.manual_seed(seed + 100 * rank)
    return one_loader(loader)


def generator_of_the_loader(make, seed, rank, ranks, folder):
    table = Dataset.from_dict({"id": range(ROWS)}).shard(ranks, rank)
    return one_loader(make(table, 4, shuffle=True, generator=torch.Generator().manual_seed(seed)))


def generator_of_the_sampler(make, seed, rank, ranks, folder):
    data = Items(range(rank, ROWS, ranks))
    return one_loader(make(data, 4, sampler=RandomSampler(data, generator=torch.Generator().manual_seed(seed))))


def seed_in_worker_init_fn(make, seed, rank, ranks, folder):
    data = Items(range(rank, ROWS, ranks), np.random.rand)
    batches = take(make(data, 4, num_workers=2, worker_init_fn=lambda worker: np.random.seed(10 * seed + worker)))
    return [batches]  # torch would repeat its numbers in the next epoch, which nobody wants


def distributed_sampler(make, seed, rank, ranks, folder):
    torch.manual_seed(seed)
    sampler = DistributedSampler(Items(), ranks, rank)
    return one_loader(make(Items(), 4, sampler=sampler), sampler.set_epoch)


def new_loader_for_each_epoch(make, seed, rank, ranks, folder):
    sampler = DistributedSampler(range(ROWS), ranks, rank, seed=10 * seed)
    return [take(make(Items(draw=int), 4, sampler=sampler)) for epoch in range(2) if not sampler.set_epoch(epoch)]


def random_collator(make, seed, rank, ranks, folder):
    def masked(samples):
        return {"id": samples, "noise": torch.rand(len(samples))}

    torch.manual_seed(seed)
    return one_loader(make(list(range(ROWS))[rank::ranks], 4, collate_fn=masked))


def stream_with_set_epoch(make, seed, rank, ranks, folder):
    data = split_dataset_by_node(stream(folder).shuffle(seed=seed, buffer_size=20), rank, ranks)
    return [take(make(data, 4)) for epoch in range(2) if not data.set_epoch(epoch)]


def stream_with_a_random_map_and_a_look(make, seed, rank, ranks, folder):
    torch.manual_seed(seed)
    data = stream(folder).map(lambda row: {"noise": torch.rand(()).item()})
    loader = make(split_dataset_by_node(data, rank, ranks), 4)
    next(iter(loader))
    return one_loader(loader)


def generator_that_reads_a_stream(make, seed, rank, ranks, folder):
    data = IterableDataset.from_generator(lambda: (row for row in stream(folder)))
    return one_loader(make(split_dataset_by_node(data, rank, ranks), 4))


def iterable_that_splits_itself(make, seed, rank, ranks, folder):
    torch.manual_seed(seed)
    data = Lines(rank, ranks)
    return [take(make(data, 4, num_workers=2)) for epoch in range(2) if not data.set_epoch(epoch)]


def iterable_split_in_worker_init_fn(make, seed, rank, ranks, folder):
    def split(worker):
        data.numbers, data.is_split = data.numbers[worker::2], True

    data = Lines(rank, ranks)
    return one_loader(make(data, 4, num_workers=2, worker_init_fn=split), data.set_epoch)


PROGRAMS = [
    shuffled_items,
    seeded_after_the_loader_is_built,
    generator_of_the_loader,
    generator_of_the_sampler,
    seed_in_worker_init_fn,
    distributed_sampler,
    new_loader_for_each_epoch,
    random_collator,
    stream_with_set_epoch,
    stream_with_a_random_map_and_a_look,
    generator_that_reads_a_stream,
    iterable_that_splits_itself,
    iterable_split_in_worker_init_fn,
]


def what_matters(ranks):
    """``ranks`` has for each rank the epochs of the runs with the seeds 1, 2 and 1 again."""

    def column(name, run, epoch):
        return [value for runs in ranks for batch in runs[run][epoch] for value in batch.get(name, ())]

    found = {"rows": Counter(column("id", 0, 0)), "rows of the last epoch": Counter(column("id", 1, -1))}
    for name in ("id", "noise"):
        found[f"{name} is reproducible"] = column(name, 0, -1) == column(name, 2, -1)
        found[f"{name} follows the seed"] = column(name, 0, 0) != column(name, 1, 0)
        found[f"{name} follows the epoch"] = column(name, 0, 0) != column(name, 0, -1)
    return found


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_means_the_same_with_both_loaders(tmp_path, program, world_size):
    write(tmp_path, [19, 4, 15, 8])

    def run(make):
        runs = []
        for seed in (1, 2, 1):
            torch.manual_seed(0)
            runs.append(program(make, seed, dist.get_rank() if world_size > 1 else 0, world_size, tmp_path))
        return runs

    def both(rank):
        return run(DataLoader), run(StatefulDataLoader)

    theirs, ours = map(what_matters, zip(*(on_ranks(2, both) if world_size > 1 else [both(0)])))
    assert theirs["rows"] == Counter(range(ROWS))
    assert ours == theirs
