"""Map-style data, foreign iterables, and DataLoader's arguments."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from support import Tally, ids, on_ranks, recipe, resumed, saved, take, write
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info
from torch_datasets import FORMS, Augmented, Counting, Stateful, form

from shardmark import StatefulDataLoader, StateMismatchError
from shardmark.testing import assert_resumes


@pytest.mark.parametrize("name", FORMS)
def test_map_style_resumes_whatever_the_global_generator_does(name):
    assert sorted(ids(form(name))) == list(range(22)) != ids(form(name)) != ids(form(name, seed=1))
    assert take(form(name, num_workers=3)) == take(form(name))
    assert_resumes(lambda: form(name))
    assert name == "uneven" or len(form(name)) == 6


def test_map_style_loads_no_consumed_item():
    calls, first = Tally(), StatefulDataLoader(Augmented(1000), 10, True)
    take(first, 90)
    take(resumed(StatefulDataLoader(Augmented(1000, calls), 10, True), saved(first)))
    assert calls.read() == 100


def test_map_style_continues_on_any_topology_with_its_augmentation():
    whole, first = take(StatefulDataLoader(Augmented(), 1, True)), StatefulDataLoader(Augmented(), 5, True)
    take(first, 1)
    ranks = [resumed(StatefulDataLoader(Augmented(), 2, True, rank=r, world_size=3), saved(first)) for r in range(3)]
    got = [value for step in zip(*map(take, ranks)) for batch in step for value in batch["noise"]]
    assert got[:17] == [batch["noise"][0] for batch in whole[5:]]
    assert (len(got), ranks[0].padding, len(ranks[0])) == (18, 1, 4)


def test_generator_supplies_the_seed():
    def order(**options):
        return take(StatefulDataLoader(range(50), 50, True, **options))

    assert order(generator=torch.Generator().manual_seed(7)) == order(seed=7) != order()


class OwnSplit(DistributedSampler):
    pass


@pytest.mark.parametrize("kind", [DistributedSampler, OwnSplit])
def test_a_distributed_sampler_is_split_once(kind):
    def run(rank):
        data = Augmented(24)
        loader, reference = StatefulDataLoader(data, 4, sampler=kind(data, seed=3)), kind(data, seed=3)
        reference.set_epoch(1)
        assert len(loader) == len(take(loader)) == 3
        head = ids(loader, 1)
        return head + ids(resumed(StatefulDataLoader(data, 4, sampler=kind(data, seed=3)), saved(loader))), list(
            reference
        )

    (first, theirs), (second, others) = on_ranks(2, run)
    for at in (0, 4, 8):
        assert sorted(first[at : at + 4] + second[at : at + 4]) == sorted(theirs[at : at + 4] + others[at : at + 4])


def test_torchs_arguments_work_as_in_torch(tmp_path):
    table = Dataset.from_dict({"x": range(10), "s": list("abcdefghij")})
    for options in [
        {"batch_size": None},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 4, "collate_fn": len},
        {"in_order": False},
    ]:
        for data in (table, table.to_iterable_dataset(), Counting(10)):
            ours, theirs = recipe_of(data), {} if "in_order" in options else options  # torch 2.5 lacks it
            assert take(StatefulDataLoader(ours, **options)) == take(DataLoader(data, **theirs))
    for options in [{"sampler": [0]}, {"batch_sampler": [[0]]}, {"prefetch_factor": 2}, {"num_workers": -1}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            StatefulDataLoader(recipe(write(tmp_path, [3])), **options)


def recipe_of(data):
    from shardmark import StatefulIterableDataset

    return StatefulIterableDataset(data, lanes=1) if hasattr(data, "num_shards") else data


def test_default_collation_of_columns_equals_torchs(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "i": pa.array([1, 2], pa.int8()),
        "u": pa.array([1, 2], pa.uint32()),
        "f": pa.array([0.1, 2], pa.float32()),
    }
    columns |= {
        "b": [True, False],
        "s": ["a", "b"],
        "y": [b"a", b"b"],
        "l": [[1, 2], [3, 4]],
        "d": [{"x": 1}, {"x": 2}],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    data = recipe(tmp_path, lanes=1)
    assert repr(StatefulDataLoader(data, 2).peek()) == repr(torch_data.default_collate(list(data)))


def test_workers_have_their_info_their_init_and_their_timeout(tmp_path):
    def init(index):
        os.environ["WORKER"] = str(index)

    def report(rows):
        info = get_worker_info()
        return os.getpid(), os.environ["WORKER"], info.id, info.num_workers, len(info.dataset)

    loader = StatefulDataLoader(
        range(8), 4, num_workers=2, worker_init_fn=init, collate_fn=report, persistent_workers=True
    )
    first = list(loader)
    assert [batch[1:] for batch in first] == [("0", 0, 2, 8), ("1", 1, 2, 8)]
    assert list(loader) == first
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(StatefulDataLoader(range(8), num_workers=1, timeout=0.2, collate_fn=lambda _: time.sleep(60)))
    with pytest.raises(ZeroDivisionError):
        list(StatefulDataLoader(range(8), num_workers=1, worker_init_fn=lambda _: 1 / 0))


@pytest.mark.filterwarnings("ignore:shardmark")
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", ["global", "own"])
def test_a_foreign_iterable_resumes_by_replay(workers, shuffle):
    def make():
        return StatefulDataLoader(Counting(29, "worker", shuffle), 4, num_workers=workers)

    assert sorted(ids(make())) == list(range(29))
    assert [len(batch["id"]) for batch in take(make())] == [4] * 7 + [1]
    assert take([make().peek()]) == take(make(), 1)
    assert_resumes(make)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_foreign_iterable_resumes_through_its_own_state(workers):
    calls = Tally()
    assert_resumes(lambda: StatefulDataLoader(Stateful(21, calls), 4, num_workers=workers))
    first = StatefulDataLoader(Stateful(400, calls), 4, num_workers=workers)
    take(first, 90)
    calls.read()
    take(resumed(StatefulDataLoader(Stateful(400, calls), 4, num_workers=workers), saved(first)))
    assert calls.read() == 40
    with pytest.raises(StateMismatchError, match=f"num_workers={workers}.*num_workers=1"):
        resumed(StatefulDataLoader(Stateful(400, calls), 4, num_workers=1), saved(first))


@pytest.mark.parametrize("shuffle", [None, "global", "own"])
def test_an_iterable_that_ignores_workers_is_delivered_once(shuffle):
    loader = StatefulDataLoader(Counting(30, shuffle=shuffle), 4, num_workers=3, persistent_workers=True)
    with pytest.warns(UserWarning, match="only the first worker"):
        assert sorted(ids(loader)) == sorted(ids(loader)) == list(range(30))


@pytest.mark.filterwarnings("ignore:shardmark")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("split", "shuffle"), [("worker", "global"), ("", "own"), ("rank worker", "global")])
def test_a_foreign_iterable_on_ranks(split, shuffle, workers):
    def run(rank):
        def make():
            return StatefulDataLoader(Counting(48, split, shuffle), 4, num_workers=workers)

        whole, first = take(make()), make()
        take(first, 2)
        states = [None, None]
        dist.all_gather_object(states, saved(first))
        assert take(resumed(make(), states[rank])) == take(resumed(make(), states[0])) == whole[2:]
        return whole

    batches = [batch for part in on_ranks(2, run) for batch in part]
    assert sorted(i for batch in batches for i in batch["id"]) == list(range(48))
    alike = 4 if workers and split else 0  # the workers' copies draw their first batch under one seed
    assert "rank" in split or len({value for batch in batches for value in batch["noise"]}) == 48 - alike


def test_uneven_iterables_take_equal_steps_and_unseeded_ones_are_noticed():
    def run(rank):
        with pytest.warns(UserWarning, match="begin again"):
            batches = take(StatefulDataLoader(Counting(48, "rank uneven"), 4, sharded=True))
        with pytest.warns(UserWarning, match="every row is delivered on every rank"):
            take(StatefulDataLoader(Counting(48, shuffle="entropy"), 4))
        return len(batches), {i for batch in batches for i in batch["id"]}

    assert on_ranks(2, run) == [(6, set(range(0, 48, 2))), (6, set(range(1, 18, 2)))]


def test_a_length_that_is_too_small_skips_nothing():
    class Packing(Counting):
        def __len__(self):
            return 10

    loader = StatefulDataLoader(Packing(37), 4, num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match="__len__ is wrong: it says 10.*37.*nothing was skipped") as caught:
        assert [ids(loader) for _ in range(3)] == [list(range(37))] * 3
    ours = [w for w in caught if "use of fork()" not in str(w.message)]  # Python 3.12 warns of any fork beside threads
    assert (len(ours), len(loader)) == (1, 3)
