"""Our dataset alone, and in other loaders."""

import pickle
from collections import Counter

import pytest
from support import ids, noise, recipe, take, write
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from shardmark import DataError
from shardmark.testing import assert_resumes


def test_our_dataset_alone(tmp_path):
    def make():
        return recipe(write(tmp_path, [20, 13])).shuffle(0, 5).map(noise)

    assert_resumes(make)
    data = make()
    assert take(data) != take(data)
    parts = [recipe(tmp_path, rank=rank, world_size=3).shuffle() for rank in range(3)]
    assert sorted(row["id"] for part in parts for row in part) == list(range(33))


@pytest.mark.parametrize("workers", [0, 3])
def test_our_dataset_in_a_plain_loader(tmp_path, workers):
    data = recipe(write(tmp_path, [70, 31])).shuffle()
    data.set_epoch(0)
    loader = DataLoader(data, 4, num_workers=workers, persistent_workers=bool(workers))
    epochs = [ids(loader), ids(loader)]
    data.set_epoch(0)
    assert ids(loader) == epochs[0] != epochs[1]
    assert Counter(epochs[0]) == Counter(epochs[1]) == Counter(range(101))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore")
def test_our_dataset_in_torchdatas_loader(tmp_path, workers):
    folder = write(tmp_path, [30, 11])

    def make():
        return TorchdataLoader(recipe(folder).shuffle(0, 5).map(noise), 4, num_workers=workers)

    loader = make()
    steps = [(take([batch])[0], loader.state_dict()) for batch in loader]
    assert sorted(i for batch, _ in steps for i in batch["id"]) == list(range(41))
    for cut, (_, state) in enumerate(steps, 1):
        again = make()
        again.load_state_dict(state)
        assert take(again) == [batch for batch, _ in steps[cut:]]


def test_alone_it_tries_again_from_the_last_sample_after_an_exception(tmp_path):
    failures = [ValueError("once")]

    def flaky(row):
        if row["id"] == 777 and failures:
            raise failures.pop()
        return row

    folder = write(tmp_path, [900, 7, 330])
    data, got = recipe(folder).shuffle(0, 20).map(flaky), []
    with pytest.raises(DataError, match="once"):
        for row in data:
            got.append(row)
    assert 0 < len(got) < 1237
    assert got + take(data) == take(recipe(folder).shuffle(0, 20))


def test_alone_it_pickles_while_it_runs_and_refuses_to_go_on_once_moved(tmp_path):
    data = recipe(write(tmp_path, [90, 7, 33])).shuffle(0, 20).repeat(None)
    samples = iter(data)
    take(samples, 50)
    assert take(pickle.loads(pickle.dumps(data)), 200) == take(samples, 200)
    data.set_epoch(3)
    with pytest.raises(RuntimeError, match="moved"):
        next(samples)
