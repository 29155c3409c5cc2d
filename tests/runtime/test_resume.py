"""One order and an exact resume, on one rank."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FORMATS, Tally, ids, noise, plain, recipe, resumed, row, saved, stream, take, write
from torch.utils.data import get_worker_info

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.testing import assert_resumes


def tokens(row):
    return {"input_ids": [row["id"]] * (row["id"] % 9)}


STAGES = {
    "shuffle": lambda data: data.shuffle(1, 7),
    "two shuffles": lambda data: data.shuffle(1, 7, spread=3).shuffle(2, 5),
    "random map": lambda data: data.map(noise),
    "batched map": lambda data: data.map(lambda b: {k: v + v[:1] for k, v in b.items()}, batched=True, batch_size=3),
    "filter": lambda data: data.filter(lambda row: random.random() < 0.6),
    "select": lambda data: data.select_columns("id").shuffle(0, 4),
    "repeat": lambda data: data.shuffle(0, 4).repeat(2),
    "endless": lambda data: data.shuffle(0, 4).repeat(None),
    "shuffle after repeat": lambda data: data.repeat(None).shuffle(0, 40),
    "pack": lambda data: data.map(tokens).pack(8, eos_token_id=0, labels=True).shuffle(0, 3),
    "pack whole": lambda data: data.map(tokens).pack(6, "whole", eos_token_id=0, position_ids=True, window=2),
    "mix": lambda data: mix({"a": data.shuffle(0, 5), "b": data.map(noise).remove_columns("noise")}, {"a": 1, "b": 2}),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_files_rows_and_resumes(tmp_path, kind):
    folder = write(tmp_path, [31, 0, 9, 22], kind, group=4)
    assert list(recipe(folder, lanes=1)) == list(map(row, range(62)))
    source = stream(folder)

    def make():
        return StatefulDataLoader(StatefulIterableDataset(source, lanes=3).shuffle(0, 6), batch_size=4)

    assert sorted(ids(make())) == list(range(62)) != ids(make())
    assert_resumes(make)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_each_stage_resumes_at_every_step(tmp_path, stage, kind):
    source = stream(write(tmp_path, [70, 25], kind))
    assert_resumes(lambda: StatefulDataLoader(STAGES[stage](StatefulIterableDataset(source, lanes=2)), 5), steps=21)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    shapes = [
        ([150], "parquet"),
        ([3, 90, 0, 41], "parquet"),
        ([80, 70], "jsonl"),
        ([9] * 11, "jsonl.zst"),
        ([99], "csv"),
    ]
    return [stream(write(tmp_path_factory.mktemp("data"), *shape)) for shape in shapes]


@given(st.data())
@settings(max_examples=35)
@pytest.mark.filterwarnings("ignore:shardmark")
def test_any_recipe_continues_its_sequence_at_any_batch_size(sources, data):
    source, lanes = data.draw(st.sampled_from(sources)), data.draw(st.integers(1, 6))
    stages = data.draw(st.lists(st.sampled_from([name for name in STAGES if "pack" not in name]), max_size=3))
    stages = [name for name in stages if name != "mix" or "random map" not in stages]
    stages += data.draw(st.sampled_from([[], ["pack"], ["pack whole"]]))
    legs = data.draw(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 9)), min_size=2, max_size=4))

    def make(batch_size):
        built = StatefulIterableDataset(source, lanes=lanes)
        for name in stages:
            built = STAGES[name](built)
        return StatefulDataLoader(built, batch_size, collate_fn=list)

    got, state = [], saved(make(legs[0][0]))
    for batch_size, steps in legs:
        loader = resumed(make(batch_size), state)
        got += [sample for batch in take(loader, steps) for sample in batch]
        state = saved(loader)
        if loader.epoch:
            break
    unbroken = (sample for batch in make(legs[0][0]) for sample in plain(batch))
    count = len(got) + 1 if state["epoch"] else sum(size * steps for size, steps in legs)
    assert got == list(islice(unbroken, count))


def busy(folder, **options):
    data = recipe(folder).shuffle(3, 20).map(lambda row: noise(row)).filter(lambda row: row["id"] % 7)
    return StatefulDataLoader(data, 4, **options)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": n, "prefetch_factor": [1, 2, 10][n % 3], "persistent_workers": n % 2 == 0} for n in (1, 2, 3, 8)]
    + [
        {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
        for method in ("spawn", "forkserver")
    ],
    ids=str,
)
def test_workers_change_nothing(tmp_path, options):
    folder = write(tmp_path, [120, 55, 80])
    alone, loader = busy(folder), busy(folder, **options)
    assert [take(loader), take(loader)] == [take(alone), take(alone)]


def test_a_shuffle_of_8000_rows_resumes_with_other_workers(tmp_path):
    source = stream(write(tmp_path, [1000] * 8, group=100)).shuffle(seed=0, buffer_size=1000)
    whole, first = ids(StatefulDataLoader(source, 8)), StatefulDataLoader(source, 8, num_workers=2)
    head = ids(first, 437)
    assert head + ids(resumed(StatefulDataLoader(source, 8, num_workers=3), saved(first))) == whole
    assert sorted(whole) == list(range(8000))


def test_three_legs_join_up(tmp_path):
    folder = write(tmp_path, [25] * 4)
    got, state = [], saved(StatefulDataLoader(stream(folder)))
    for steps in (10, 25, 35, None):
        loader = resumed(StatefulDataLoader(stream(folder)), state)
        got += ids(loader, steps)
        state = saved(loader)
    assert got == ids(StatefulDataLoader(stream(folder)))


def test_every_step_resumes_when_some_workers_have_finished(tmp_path):
    source = stream(write(tmp_path, [10] * 5))
    assert_resumes(lambda: StatefulDataLoader(source, 4, num_workers=4))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "csv"])
@pytest.mark.parametrize("sizes", [[400], [30] * 14], ids=["1 file", "14 files"])
def test_all_workers_work_and_no_row_comes_twice(tmp_path, kind, sizes):
    data = recipe(write(tmp_path, sizes, kind, group=1000)).shuffle().map(lambda _: {"by": get_worker_info().id})
    batches = take(StatefulDataLoader(data, 5, num_workers=4))
    assert sorted(i for batch in batches for i in batch["id"]) == list(range(sum(sizes)))
    shares = Counter(worker for batch in batches for worker in batch["by"])
    assert len(shares) == 4
    assert min(shares.values()) >= sum(sizes) / 8


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize(("sizes", "workers"), [([3], 0), ([1, 0, 0, 2], 2), ([2, 0], 0)])
def test_fewer_rows_than_lanes(tmp_path, kind, sizes, workers):
    data = recipe(write(tmp_path, sizes, kind)).shuffle()
    assert sorted(ids(StatefulDataLoader(data, 2, num_workers=workers))) == list(range(sum(sizes)))
    counts = Counter(ids(StatefulDataLoader(data.repeat(None), 2, num_workers=workers), 24))
    assert sorted(counts) == list(range(sum(sizes)))


def test_an_empty_dataset_has_empty_epochs_and_cannot_repeat(tmp_path):
    data = recipe(write(tmp_path, [0, 0])).shuffle()
    loader = StatefulDataLoader(data, 2, num_workers=2)
    assert (list(loader), list(loader), loader.epoch) == ([], [], 2)
    with pytest.raises(Exception, match="gives no samples"):
        next(iter(StatefulDataLoader(data.repeat(None))))


def test_drop_last_drops_under_one_batch(tmp_path):
    batches = take(StatefulDataLoader(recipe(write(tmp_path, [53, 50])).shuffle(), 4, drop_last=True))
    assert [len(batch["id"]) for batch in batches] == [4] * 25


def test_a_holdout_is_never_trained_on(tmp_path):
    source = stream(write(tmp_path, [400] * 4))
    assert sorted(ids(StatefulDataLoader(source.skip(500).shuffle(seed=1), 8, num_workers=2))) == list(range(500, 1600))
    assert sorted(ids(StatefulDataLoader(source.take(500), 8, num_workers=2))) == list(range(500))


def test_a_resume_maps_only_one_block_a_lane_again(tmp_path):
    folder, calls = write(tmp_path, [2000] * 4, group=100), Tally()
    first = StatefulDataLoader(recipe(folder).shuffle(0, 100).map(calls), 8)
    take(first, 900)
    calls.read()
    take(resumed(StatefulDataLoader(recipe(folder).shuffle(0, 100).map(calls), 8), saved(first)), 8)
    assert calls.read() <= 8 * 32


def test_iterating_leaves_the_global_generators_alone(tmp_path):
    def draws(iterate):
        random.seed(1), np.random.seed(1), torch.manual_seed(1), np.random.randn()
        iterate()
        return random.random(), np.random.randn(), np.random.randn(), torch.rand(()).item()

    folder = write(tmp_path, [50])
    loaders = [busy(folder, collate_fn=noise), busy(folder, num_workers=1), StatefulDataLoader(range(9), 2, True)]
    assert draws(lambda: [list(loader) for loader in loaders]) == draws(lambda: None)


def test_random_numbers_differ_between_rows_epochs_and_seeds(tmp_path):
    data = recipe(write(tmp_path, [200])).map(noise)
    loader = StatefulDataLoader(data, 10)
    epochs = take(loader) + take(loader) + take(StatefulDataLoader(data, 10, seed=1))
    assert len({value for batch in epochs for value in batch["noise"]}) == 600


def test_a_batch_meets_many_classes_of_sorted_data(tmp_path):
    def classes(loader):
        return np.mean([len(set(batch["label"])) for batch in take(loader)])

    source = stream(write(tmp_path, [6000] * 16, group=1000, make=lambda i: {"label": i // 6000}))
    shuffled = source.shuffle(seed=0, buffer_size=1000)
    theirs = classes(shuffled.iter(32))
    assert classes(StatefulDataLoader(shuffled, 32)) >= max(9.0, theirs)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_small_sorted_data_is_shuffled_throughout(tmp_path, kind):
    loader = StatefulDataLoader(stream(write(tmp_path, [1000], kind, group=1000)), 32, shuffle=True)
    assert np.mean([len({i // 100 for i in batch["id"]}) for batch in take(loader)]) > 9
