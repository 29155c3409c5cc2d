"""Datasets and samplers that have a state_dict of their own, and iterators that go on after an exception."""

import gc
import multiprocessing
import os
import random
from contextlib import suppress
from itertools import islice

import pytest
from support import plain, resumed, saved, take
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info
from torchdata.stateful_dataloader import sampler as torchdata_samplers

from shardmark import StatefulDataLoader, StateMismatchError

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def epochs(loader, count=3):
    return [take(loader) for _ in range(count)]


def assert_resumes_over_epochs(make):
    """Cut before, within and after each of two epochs. Only the state carries what the objects drew at their birth."""
    first, batches, states = make(), [], []
    for epoch in range(3):
        states.append((epoch, len(batches), saved(first)))
        for batch in first:
            batches.append(plain(batch))
            states.append((epoch, len(batches), saved(first)))
    for epoch, done, state in states:
        if epoch < 2:
            rest = [batch for part in epochs(resumed(make(), state), 3 - epoch) for batch in part]
            assert rest == batches[done:], f"after {done} batches"


class KeepsItsEpoch(Sampler):
    """Its state holds no position."""

    def __init__(self):
        self.state = {"seed": int.from_bytes(os.urandom(4), "big"), "epoch": 0}

    def __iter__(self):
        self.state["epoch"] += 1
        return iter(random.Random(str(self.state)).sample(range(22), 22))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class KeepsItsPlace(KeepsItsEpoch):
    """It goes on from a loaded position once. The training loop may change ``scale``."""

    def __init__(self):
        super().__init__()
        self.state |= {"at": 0, "scale": 1}
        self.start = 0

    def __iter__(self):
        self.state["at"], self.start = self.start, 0
        for index in random.Random(self.state["seed"]).sample(range(22), 22)[self.state["at"] :]:
            self.state["at"] += 1
            yield index * self.state["scale"]

    def load_state_dict(self, state):
        self.state, self.start = state, state["at"]


class Batches(KeepsItsPlace):
    def __iter__(self):
        return ([index] * (1 + index % 3) for index in super().__iter__())


SAMPLERS = {
    "epoch": lambda: {"sampler": KeepsItsEpoch(), "batch_size": 4},
    "place": lambda: {"sampler": KeepsItsPlace(), "batch_size": 4},
    "batches": lambda: {"batch_sampler": Batches()},
    "within a batch sampler": lambda: {"batch_sampler": torchdata_samplers.BatchSampler(KeepsItsPlace(), 4, False)},
    "torchdata's": lambda: {"sampler": torchdata_samplers.StatefulDistributedSampler(range(22), 1, 0), "batch_size": 4},
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in SAMPLERS), ("place", 2)])
def test_a_samplers_state_is_saved(name, workers):
    assert_resumes_over_epochs(lambda: StatefulDataLoader(range(22), num_workers=workers, **SAMPLERS[name]()))


def test_what_the_loop_does_to_a_sampler_is_kept():
    def make():
        return StatefulDataLoader(range(220), 4, sampler=KeepsItsPlace())

    loader = make()
    batches = iter(loader)
    list(islice(batches, 2))
    loader.sampler.state["scale"] = 10
    state = saved(loader)
    rest = take(batches)
    assert take(resumed(make(), state)) == rest
    assert [index % 10 for batch in rest for index in batch] == [0] * 14
    loader.sampler.state["scale"] = 3  # between two epochs
    assert take(resumed(make(), saved(loader))) == take(loader, 6)
    assert loader.sampler.state["scale"] == 3


class CountsItsCalls:
    def __init__(self):
        self.calls = int.from_bytes(os.urandom(4), "big")

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS)
def test_a_map_style_datasets_state_is_saved(options):
    assert_resumes_over_epochs(lambda: StatefulDataLoader(CountsItsCalls(), 5, **options))


def test_other_workers_for_such_a_dataset_warn_and_a_peek_leaves_it_alone():
    loader = StatefulDataLoader(CountsItsCalls(), 5, num_workers=2)
    take(loader, 3)
    with pytest.warns(UserWarning, match="saved with num_workers=2, and differ"):
        other = resumed(StatefulDataLoader(CountsItsCalls(), 5), saved(loader))
    assert take([other.peek()]) == take(other, 1)


def own_part(size):
    info = get_worker_info()
    return range(info.id, size - 9 * info.id, info.num_workers) if info else range(size)


class SetsItselfUp(IterableDataset):
    """It is its own iterator, and has no state until ``__iter__``."""

    def __iter__(self):
        self.left = list(own_part(23))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left[:] = state["left"]


class CountsItsEpochs(IterableDataset):
    def __init__(self):
        self.epoch = self.at = 0

    def __iter__(self):
        for number in own_part(23)[self.at :]:
            self.at += 1
            yield 100 * self.epoch + number
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [SetsItselfUp, CountsItsEpochs])
def test_an_iterables_state_is_loaded_in_torchdatas_order_and_outlasts_the_epoch(kind, options):
    assert_resumes_over_epochs(lambda: StatefulDataLoader(kind(), 4, **options))


def test_a_state_from_step_0_rewinds_the_dataset():
    loader = StatefulDataLoader(CountsItsEpochs(), 4)
    state, whole = saved(loader), epochs(loader, 2)
    assert epochs(resumed(loader, state), 2) == whole


class Faulty:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 23

    def __getitem__(self, index):
        if index in self.bad:
            raise KeyError(index)
        return index


class FaultyIterable(Faulty, IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(23))


def faulty_collator(rows):
    if rows[0] in (4, 20):
        raise KeyError(rows[0])
    return rows


def with_errors(batches, steps=99):
    found = []
    while len(found) < steps:
        try:
            found.append(plain(next(batches)))
        except KeyError:
            found.append("error")
        except StopIteration:
            break
    return found


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Faulty, FaultyIterable])
@pytest.mark.parametrize(("bad", "collator"), [({5, 17}, None), ((), faulty_collator)])
def test_the_same_iterator_goes_on_after_an_exception_as_torchs_does(kind, bad, collator, workers):
    def make(loader=StatefulDataLoader):
        return loader(kind(bad), 4, num_workers=workers, collate_fn=collator)

    expected = with_errors(iter(make(DataLoader)))
    assert with_errors(iter(make())) == expected
    assert expected.count("error") == 2
    loader = make()
    with_errors(iter(loader), 3)
    assert with_errors(iter(resumed(make(), saved(loader)))) == expected[3:]


@pytest.mark.parametrize("kind", [Faulty, FaultyIterable])
def test_a_new_loop_tries_the_failed_batch_again(kind):
    data = kind({9})
    loader = StatefulDataLoader(data, 4)
    assert with_errors(iter(loader), 3)[2] == "error"
    data.bad = ()
    assert take(loader) == take(DataLoader(data, 4))[2:]


def test_an_exception_that_leaves_the_loop_ends_the_workers():
    loader = StatefulDataLoader(Faulty({9}), 4, num_workers=2)
    gc.disable()
    try:
        with suppress(KeyError):
            take(loader)
        assert not multiprocessing.active_children()
    finally:
        gc.enable()


def test_a_replay_that_misses_a_left_out_exception_is_refused():
    loader = StatefulDataLoader(FaultyIterable({5}), 4)
    with_errors(iter(loader), 3)
    with pytest.raises(StateMismatchError, match="did not come again"):
        take(resumed(StatefulDataLoader(FaultyIterable(()), 4), saved(loader)))


def test_an_error_in_worker_init_fn_comes_from_iter():
    with pytest.raises(ZeroDivisionError):
        iter(StatefulDataLoader(range(8), num_workers=2, worker_init_fn=lambda _: 1 / 0))
