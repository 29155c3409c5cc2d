"""Map-style datasets, samplers and iterables that are not ours, for several test files."""

import random

import numpy as np
import torch
import torch.distributed as dist
from support import noise
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, RandomSampler, get_worker_info

from shardmark import StatefulDataLoader


class Augmented(torch_data.Dataset):
    def __init__(self, size=22, calls=None):
        self.size, self.calls = size, calls or (lambda _: None)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if isinstance(index, list):
            return torch_data.default_collate([self[i] for i in index])
        self.calls(index)
        return {"id": index} | noise(index)


class Uneven(torch_data.Sampler):
    """Batches of one to three, shuffled by the global generator."""

    def __iter__(self):
        order = random.sample(range(22), 22)
        while order:
            size = 1 + len(order) % 3
            yield order[:size]
            order = order[size:]


def forms(data):
    return {
        "shuffle": {"batch_size": 4, "shuffle": True},
        "sampler": {"batch_size": 4, "sampler": RandomSampler(data)},
        "batch_sampler": {"batch_sampler": BatchSampler(RandomSampler(data), 4, False)},
        "sampler of batches": {"batch_size": None, "sampler": BatchSampler(RandomSampler(data), 4, False)},
        "own generator": {
            "batch_size": 4,
            "sampler": torch_data.SubsetRandomSampler(range(22), torch.Generator().manual_seed(5)),
        },
        "uneven": {"batch_sampler": Uneven()},
    }


FORMS = list(forms(range(22)))


def form(name, data=None, **options):
    data = data or Augmented()
    return StatefulDataLoader(data, **forms(data)[name], **options)


class Counting(torch_data.IterableDataset):
    """Shuffles with the global generator or its own. ``split`` says by what it splits itself."""

    def __init__(self, size, split="", shuffle=None):
        self.size, self.split, self.shuffle = size, split, shuffle
        self.generator = torch.Generator().manual_seed(5 + (dist.get_rank() if dist.is_initialized() else 0))

    def order(self):
        order = (
            torch.randperm(self.size, generator=self.generator).tolist()
            if self.shuffle == "own"
            else [*range(self.size)]
        )
        {"global": random.shuffle, "entropy": random.SystemRandom().shuffle}.get(self.shuffle, len)(order)
        order = order[dist.get_rank() :: dist.get_world_size()] if "rank" in self.split else order
        order = order[: 9 if dist.get_rank() else None] if "uneven" in self.split else order
        info = get_worker_info() if "worker" in self.split else None
        return order[info.id :: info.num_workers] if info else order

    def __iter__(self):
        return ({"id": i} | (noise(i) if self.shuffle else {}) for i in self.order())


class Stateful(Counting):
    def __init__(self, size, calls):
        super().__init__(size, "worker")
        self.calls, self.at, self.start, self.random = calls, 0, 0, np.random.default_rng(0)

    def __iter__(self):
        self.at, self.start = self.start, 0
        for i in self.order()[self.at :]:
            self.at += 1
            yield self.calls({"id": i, "noise": self.random.random()})

    def state_dict(self):
        odd = {1: (b"x", {2.5}), "t": torch.arange(3), "a": np.eye(2), "n": np.float32(1), "inf": float("inf")}
        return {"at": self.at, "random": self.random.bit_generator.state, "odd": odd}

    def load_state_dict(self, state):
        assert repr(state["odd"]) == repr(self.state_dict()["odd"])
        self.start, self.random.bit_generator.state = state["at"], state["random"]
