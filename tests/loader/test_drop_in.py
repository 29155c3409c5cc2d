"""What programs that were written for torch's or torchdata's loader rely on."""

import sys

import pytest
import torch
from accelerate import skip_first_batches
from support import on_ranks, recipe, take, write
from torch.utils.data import DataLoader, IterableDataset

from shardmark import StatefulDataLoader
from shardmark.testing import assert_resumes


class StartsOver(IterableDataset):
    def __iter__(self):
        self.number = 0
        return self

    def __next__(self):
        self.number += 1
        if self.number > 23:
            raise StopIteration
        return self.number


@pytest.mark.filterwarnings("ignore:shardmark")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_that_starts_over_in_iter_and_returns_itself(workers):
    assert take(StatefulDataLoader(StartsOver(), 4, num_workers=workers), 20) == take(DataLoader(StartsOver(), 4))
    assert_resumes(lambda: StatefulDataLoader(StartsOver(), 4, num_workers=workers))


def test_torchdatas_argument_and_a_type_parameter_are_accepted():
    assert take(StatefulDataLoader[int](range(5), 2, snapshot_every_n_steps=3)) == [[0, 1], [2, 3], [4]]


class Seeds:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.initial_seed()


def test_the_seed_in_a_worker_fits_an_int64():
    assert len({seed for batch in take(StatefulDataLoader(Seeds(), 8, num_workers=1)) for seed in batch}) == 40


def test_a_loader_of_a_stream_is_true(tmp_path):
    assert StatefulDataLoader(recipe(write(tmp_path, [3])))
    assert not StatefulDataLoader([])


def test_skip_first_batches_is_refused(tmp_path):
    def run(rank):  # in a process of its own, since accelerate keeps a global state
        with pytest.raises(TypeError, match=r"loader\.skip"):
            skip_first_batches(StatefulDataLoader(recipe(write(tmp_path, [30])), 4), 2)

    on_ranks(1, run)


def test_a_new_loop_after_ctrl_c_in_a_notebook_warns(monkeypatch):
    loader = StatefulDataLoader(range(20), 4)
    take(loader, 2)
    monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    loader.load_state_dict(loader.state_dict())
    assert take(loader, 2) == [[8, 9, 10, 11], [12, 13, 14, 15]]
    with pytest.warns(UserWarning, match="interrupted at step 4 of epoch 0"):
        take(loader)
