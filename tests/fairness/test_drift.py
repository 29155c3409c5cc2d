"""A shuffled epoch looks the same throughout, and an endless stream shows every row before it shows one twice."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
from datasets import concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ids, megabyte_of, resumed, save, saved, stream, take
from uneven import files, on_cluster, samples, text, unseen_and_repeated, worst_tenth

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
LONG_AND_SHORT = [(500, 2000)] * 8 + [(10_000, 100)] * 8
KINDS = ["parquet", "jsonl", "jsonl.gz", "csv"]


@pytest.mark.parametrize(("kind", "world_size"), [("parquet", 8), ("jsonl", 1), ("jsonl.gz", 8), ("csv", 1)])
def test_long_and_short_rows_are_even_in_rows_and_in_tokens(tmp_path, kind, world_size):
    data = StatefulIterableDataset(files(tmp_path, LONG_AND_SHORT, kind)).shuffle()
    got = samples(on_cluster(data, world_size, 64))
    assert sorted(row["id"] for row in got) == list(range(84_000))
    is_long = [row["id"] < 4000 for row in got]
    assert worst_tenth(is_long) < 0.07
    assert worst_tenth(is_long, [len(row["text"]) for row in got]) < 0.07


def test_long_and_short_rows_are_even_when_packed(tmp_path):
    data = StatefulIterableDataset(files(tmp_path, LONG_AND_SHORT)).shuffle()
    data = data.tokenize(lambda text: {"input_ids": [1 + (len(text) > 100)] * (len(text) // 10)})
    tokens = np.concatenate(
        [batch["input_ids"].flatten() for batch in StatefulDataLoader(data.pack(512, eos_token_id=0), 8)]
    )
    assert worst_tenth(tokens[tokens > 0] == 2) < 0.07


@pytest.mark.parametrize(("kind", "world_size"), [("parquet", 32), ("jsonl", 8), ("jsonl.gz", 1)])
def test_lanes_that_read_their_own_places_are_even_too(tmp_path, kind, world_size):
    copies = 8 if kind == "jsonl.gz" else 1
    shapes = [(600 // copies, 1000)] * 12 * copies + [(6000 // copies, 100)] * 12 * copies
    data = StatefulIterableDataset(files(tmp_path, shapes, kind, group=10)).shuffle(buffer_size=50)
    with megabyte_of(4 << 10):  # the files then stand for some gigabytes
        got = samples(on_cluster(data, world_size))
    assert sorted(row["id"] for row in got) == list(range(79_200))
    assert worst_tenth([row["id"] < 7200 for row in got], [len(row["text"]) for row in got]) < 0.07


@pytest.mark.parametrize("how", ["theirs", "ours", "filtered", "batched"])
def test_the_parts_of_a_shuffled_concatenation_end_together(tmp_path, how):
    long = files(tmp_path / "a", [(10_000, 1000)])
    short = files(tmp_path / "b", [(7000, 100), (3000, 100)], first=10_000)
    long = {"filtered": long.filter(lambda row: row["id"] % 3 == 0), "batched": long.map(dict, batched=True)}.get(
        how, long
    )
    both = concatenate_datasets([long, short])
    data = both.shuffle(seed=0) if how == "theirs" else StatefulIterableDataset(both).shuffle()
    got = ids(StatefulDataLoader(data, 32))
    assert sorted(got) == sorted(row["id"] for row in both)
    assert worst_tenth(np.array(got) < 10_000) < 0.07
    assert_resumes(lambda: StatefulDataLoader(data, 32), steps=300, cuts=[3 if how == "ours" else 130])


@pytest.mark.parametrize("kind", ["jsonl.gz", "csv"])
def test_a_batch_has_as_many_classes_as_in_datasets(tmp_path, kind):
    assert_as_mixed_as_datasets(files(tmp_path, [(1500, 30)] * 16, kind), 1000)


def test_a_buffer_larger_than_the_data_mixes_few_large_groups_fully(tmp_path):
    source = files(tmp_path, [(4000, 30)] * 4, group=4000).map(lambda row: {"label": row["id"] // 800})
    assert_as_mixed_as_datasets(source, 100_000, within=0.15)  # both are uniform, so they differ by chance


def assert_as_mixed_as_datasets(source, buffer_size, within=0):
    shuffled = source.shuffle(seed=0, buffer_size=buffer_size)
    ours, theirs = (take(batches) for batches in (StatefulDataLoader(shuffled, 32), shuffled.iter(32)))
    ours, theirs = (np.mean([len(set(batch["label"])) for batch in batches]) for batches in (ours, theirs))
    assert ours >= theirs - within


@pytest.mark.parametrize(("count", "lanes"), [(12, 8), (5, 8), (13, 3), (33, 32), (12, 512)])
@pytest.mark.parametrize("shuffles", [False, True])
def test_an_endless_stream_shows_all_rows_first(tmp_path, count, lanes, shuffles):
    data = StatefulIterableDataset(files(tmp_path, [(300, 60)] * count, "jsonl.gz"), lanes=lanes)
    loader = StatefulDataLoader((data.shuffle() if shuffles else data).repeat(None), 32, collate_fn=list)
    assert max(unseen_and_repeated([row["id"] for row in samples(loader, 300 * count)], 300 * count)) < 0.03


@pytest.mark.parametrize(("count", "lanes"), [(12, 8), (5, 8), (13, 3), (33, 32)])
@pytest.mark.parametrize("shuffles", [False, True])
@megabyte_of(1024)
def test_large_streams_are_shared_where_whole_ones_do_not_divide(tmp_path, count, lanes, shuffles):
    data = StatefulIterableDataset(files(tmp_path, [(900, 60)] * count, "jsonl.gz"), lanes=lanes)
    data = (data.shuffle() if shuffles else data).repeat(None)
    assert max(unseen_and_repeated(ids(StatefulDataLoader(data, 4), 225 * count), 900 * count)) < 0.03


@pytest.mark.parametrize(("count", "lanes", "shuffles"), [(5, 8, False), (13, 3, True)])
def test_shared_streams_resume(tmp_path, as_if_large, count, lanes, shuffles):
    data = StatefulIterableDataset(files(tmp_path, [(900, 60)] * count, "jsonl.gz"), lanes=lanes)
    data = (data.shuffle() if shuffles else data).repeat(None)
    assert_resumes(lambda: StatefulDataLoader(data, 100), steps=150, cuts=[9, 110])


@pytest.mark.parametrize("kind", ["jsonl.gz", "jsonl.zst", "csv.gz"])
def test_a_stream_that_is_longer_than_its_start_suggests_resumes_while_it_is_overdue(tmp_path, kind):
    """The first file's start hardly compresses, so its size is underestimated."""

    def make(number):
        return {"id": number, "text": random.Random(number).randbytes(500).hex() if number < 3000 else "same " * 200}

    save(tmp_path / f"a.{kind}", list(map(make, range(14_000))))
    save(tmp_path / f"b.{kind}", list(map(make, range(14_000, 17_000))))

    def loader():
        return StatefulDataLoader(StatefulIterableDataset(stream(tmp_path), lanes=1).shuffle(), 500)

    first = loader()
    head = ids(first, 26)
    [_, [[[[_, overdue, _], *_], *_], *_], *_] = json.loads(saved(first)["detail"][8:])["cursors"]["0"]
    assert overdue == [0]
    whole = ids(loader())
    assert head + ids(resumed(loader(), saved(first))) == whole
    assert sorted(whole) == list(range(17_000))


def test_lanes_that_end_far_apart_are_reported(tmp_path, as_if_large):
    """All files begin with long rows, so weighing them by their first piece cannot show that three go on otherwise."""
    for file in range(8):
        lengths = [2000] * 10 + ([2000] * 90 if file < 5 else [100] * 1800)
        rows = [{"id": number, "text": text(5000 * file + number, length)} for number, length in enumerate(lengths)]
        save(tmp_path / f"{file}.jsonl.gz", rows)
    with pytest.warns(UserWarning, match="epoch came from under half"):
        take(StatefulDataLoader(stream(tmp_path).shuffle(seed=0), 4))


SHAPES = st.lists(st.tuples(st.integers(0, 2500), st.sampled_from([20, 100, 400])), min_size=1, max_size=20)


@given(SHAPES, st.sampled_from(KINDS), st.sampled_from([1, 2, 3, 8, 64, 1024]), st.sampled_from([50, 5000]), st.data())
@settings(max_examples=12)
def test_any_files_on_any_cluster(tmp_path_factory, shapes, kind, world_size, group, data):
    shapes = data.draw(st.permutations([(4000, 50), *shapes]))
    source = files(tmp_path_factory.mktemp("data"), [shape for shape in shapes if shape[0]], kind, group)
    expected = sorted(row["id"] for row in source)
    shuffled = StatefulIterableDataset(source).shuffle(data.draw(st.integers(0, 9)))
    got = samples(on_cluster(shuffled, world_size))
    assert sorted(row["id"] for row in got) == expected

    # The classes: stretches of the data, as if it were sorted, and a random half of the files.
    numbers = np.array([row["id"] for row in got])
    edges = np.linspace(0, len(got), 4)
    chosen = data.draw(st.sets(st.integers(0, 20)))
    classes = [(low <= numbers) & (numbers < high) for low, high in pairwise(edges)]
    classes.append([row["label"] in chosen for row in got])
    lengths = np.array([len(row["text"]) for row in got])
    for weights in (np.ones(len(got)), lengths):
        chance = 1.5 * np.sqrt(10 * (weights**2).sum()) / weights.sum()  # three deviations of a perfect shuffle
        assert max(worst_tenth(is_member, weights) for is_member in classes) < max(0.07, chance)

    first_pass = samples(on_cluster(shuffled.repeat(None), world_size), len(expected))
    step = 8 * world_size / len(expected)  # the last step reaches into the next pass
    assert max(unseen_and_repeated([row["id"] for row in first_pass], len(expected))) < 0.03 + min(step, 0.02)
