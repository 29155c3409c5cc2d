"""Epochs that are set beside the loader, looks at a first batch, and states that are given to the dataset."""

import warnings

import pytest
from support import ids, recipe, resumed, saved, stream, take, write
from torch.utils.data import DistributedSampler
from torch_datasets import Augmented, Counting, Stateful

from shardmark import StatefulDataLoader, StatefulIterableDataset


class Reshuffled(Counting):
    def set_epoch(self, epoch):
        self.epoch = epoch


def steered(kind, folder):
    """The object whose ``set_epoch`` the program calls, and what makes a loader."""
    if kind == "sampler":
        sampler = DistributedSampler(range(50), 1, 0)
        return sampler, lambda: StatefulDataLoader(Augmented(50), 8, sampler=sampler)
    if kind == "iterable":
        data = Reshuffled(50, shuffle="global")
        return data, lambda: StatefulDataLoader(data, 8)
    data = recipe(folder).shuffle(0) if kind == "recipe" else stream(folder).shuffle(seed=0)
    given = StatefulIterableDataset(data).map(dict) if kind == "stream under a recipe" else data
    return data, lambda: StatefulDataLoader(given, 8, lanes=3)


@pytest.mark.filterwarnings("ignore:.*no state to resume")
@pytest.mark.parametrize("kind", ["stream", "recipe", "stream under a recipe", "sampler", "iterable"])
def test_set_epoch_beside_the_loader_counts(tmp_path, kind):
    write(tmp_path, [31, 4, 15])
    unbroken = steered(kind, tmp_path)[1]()
    whole = [take(unbroken) for _ in range(4)]
    assert len(set(map(str, whole))) == 4
    owner, make = steered(kind, tmp_path)
    for epoch in (0, 2, 1):
        owner.set_epoch(epoch)
        assert (make().epoch, take([make().peek()]), take(make())) == (epoch, whole[epoch][:1], whole[epoch])
    owner.set_epoch(2)
    loader = make()
    assert [take(loader), take(loader)] == whole[2:]
    owner.set_epoch(1)
    assert take(loader, 3) == whole[1][:3]
    owner, make = steered(kind, tmp_path)
    second = resumed(make(), saved(loader))
    owner.set_epoch(1)
    assert [take(second), take(second)] == [whole[1][3:], whole[2]]


def test_a_new_loader_that_repeats_an_epoch_warns_once(tmp_path):
    shuffled, unshuffled = stream(write(tmp_path, [31, 4])).shuffle(seed=0), stream(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(2):
            take(StatefulDataLoader(unshuffled, 8))
            take(StatefulDataLoader(shuffled, 8, seed=seed))
            take(StatefulDataLoader(stream(tmp_path).shuffle(seed=0), 8))
        (on_purpose := StatefulDataLoader(shuffled, 8)).set_epoch(0)
        take(on_purpose)
        assert not [each for each in caught if "repeats epoch" in str(each.message)]
        for _ in range(3):
            take(StatefulDataLoader(shuffled, 8))
    assert sum("repeats epoch 0" in str(each.message) for each in caught) == 1


@pytest.fixture(params=["stream", "endless", "map-style", "iterable", "iterable in workers"])
def make(request, tmp_path):
    data = recipe(write(tmp_path, [31, 4, 15])).shuffle()
    makers = {
        "stream": lambda: StatefulDataLoader(data, 8),
        "endless": lambda: StatefulDataLoader(data.repeat(None), 8),
        "map-style": lambda: StatefulDataLoader(Augmented(50), 8, True),
        "iterable": lambda: StatefulDataLoader(Stateful(50, dict), 8),
        "iterable in workers": lambda: StatefulDataLoader(Stateful(50, dict), 8, num_workers=2),
    }
    return makers[request.param]


@pytest.mark.filterwarnings("ignore:.*repeats epoch", "error:.*abandons")
def test_a_first_loop_of_one_batch_is_a_look(make):
    whole, loader = take(make(), 7), make()
    assert take(loader, 1) == whole[:1]
    assert saved(loader)["position"] == 8  # it may as well have been trained on
    assert (take([loader.peek()]), loader.epoch, take(loader, 3)) == (whole[:1], 0, whole[:3])
    second = resumed(make(), saved(loader))
    held = iter(second)
    assert take(held, 1) == whole[3:4]
    second.set_epoch(second.epoch)
    assert take(second, 4) == whole[3:]


def test_two_batches_or_a_later_loop_are_no_look():
    unbroken, first, second = (StatefulDataLoader(Augmented(50), 8, True, seed=1) for _ in range(3))
    take(first, 2), take(second, 1), take(second, 1)
    take(unbroken)
    assert take(first) == take(second) == take(unbroken)


def test_a_look_at_a_recipe_alone_starts_no_epoch(tmp_path):
    data = recipe(write(tmp_path, [31, 4])).shuffle(0)
    first = next(iter(data))
    assert [first, *list(data)[1:]] == list(recipe(tmp_path).shuffle(0))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("source", [stream, recipe])
def test_a_state_in_the_dataset_is_not_ignored(tmp_path, source, when):
    take(first := source(write(tmp_path, [31, 4])), 9)
    data = source(tmp_path)
    loader = StatefulDataLoader(data, 4) if when == "after" else None
    data.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"loader\.state_dict\(\).*loader\.load_state_dict"):
        take(loader or StatefulDataLoader(data, 4))


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_recipe_that_a_loader_reads_gives_no_state_of_row_0(tmp_path, lanes):
    data = recipe(write(tmp_path, [31, 4]))
    ids(loader := StatefulDataLoader(data, 4, lanes=lanes), 3)
    for dataset in (data, loader.dataset):
        with pytest.raises(RuntimeError, match=r"loader\.state_dict"):
            dataset.state_dict()
    take(data, 5)
    assert data.state_dict()["position"] == 5
