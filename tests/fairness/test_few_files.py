"""Few large files are as fair as many, and are read no more often than they must be."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from datasets import concatenate_datasets, interleave_datasets
from support import ids, megabyte_of, resumed, save, saved, stream, take
from uneven import on_cluster, samples, unseen_and_repeated, worst_tenth

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
LONG_AND_SHORT = [(250, 400), (2500, 30)] * 4


@pytest.fixture(autouse=True)
def large():
    """Over 512 KB is large, and a piece of a compressed file has 4 KB."""
    with megabyte_of(8 << 10):
        yield


def files(folder, shapes, kind="jsonl.gz", first=0):
    """A file for each pair of a number of rows and their random bytes, which no compression shrinks."""
    for label, (rows, nbytes) in enumerate(shapes):
        texts = {number: random.Random(number).randbytes(nbytes).hex() for number in range(first, first + rows)}
        each = [{"id": number, "label": label, "text": text} for number, text in texts.items()]
        save(folder / f"part-{label:03d}.{kind}", each, group=20)
        first += rows
    return stream(folder)


def same(batch):
    return batch


@pytest.mark.parametrize(("world_size", "batched"), [(1, False), (3, False), (1, True)])
def test_rows_that_differ_tenfold_do_not_drift(tmp_path, world_size, batched):
    data = StatefulIterableDataset(files(tmp_path, LONG_AND_SHORT))
    data = (data.map(same, batched=True, batch_size=50) if batched else data).shuffle(0, 50)
    got = samples(on_cluster(data, world_size))
    assert sorted(row["id"] for row in got) == list(range(11_000))
    is_long = [len(row["text"]) > 100 for row in got]
    assert worst_tenth(is_long) < 0.07
    assert worst_tenth(is_long, [len(row["text"]) for row in got]) < 0.07
    first_pass = samples(on_cluster(data.repeat(None), world_size), 11_000)
    assert unseen_and_repeated([row["id"] for row in first_pass], 11_000)[0] < 0.03


@pytest.mark.parametrize("seed", [0, 3])
def test_long_rows_that_wait_for_a_large_batch_do_not_pile_up_at_the_end(tmp_path, seed):
    data = StatefulIterableDataset(files(tmp_path, [(500, 400), (5000, 30)] * 4))
    got = samples(on_cluster(data.map(same, batched=True, batch_size=200).shuffle(seed), 1, 32))
    assert worst_tenth([len(row["text"]) > 100 for row in got], [len(row["text"]) for row in got]) < 0.07


def test_long_rows_do_not_drift_among_more_files_than_a_lane_has_open(tmp_path):
    shapes = [(10, 1000)] * 80 + [(200, 45)] * 80
    got = samples(on_cluster(StatefulIterableDataset(files(tmp_path, shapes, "parquet")).shuffle(0, 50), 1))
    assert sorted(row["id"] for row in got) == list(range(16_800))
    assert worst_tenth([row["label"] < 80 for row in got], [len(row["text"]) for row in got]) < 0.07


@pytest.mark.parametrize("rare", [(3, 4), (11, 30), (22, 39)])
def test_a_rare_kind_of_file_does_not_drift(tmp_path, rare):
    """Two of forty files have half of the rows, and a third kind lies between."""
    shapes = [(2000, 6) if label in rare else (200, 100) if label == 17 else (100, 200) for label in range(40)]
    got = samples(on_cluster(StatefulIterableDataset(files(tmp_path, shapes)).shuffle(0, 50), 1))
    assert sorted(row["id"] for row in got) == list(range(7900))
    assert worst_tenth([row["label"] in rare for row in got]) < 0.07


def test_a_filter_that_thins_some_files_causes_no_drift(tmp_path):
    data = StatefulIterableDataset(files(tmp_path, [(900, 100)] * 8)).shuffle(0, 50)
    got = samples(on_cluster(data.filter(lambda row: row["label"] < 3 or row["id"] % 10 == 0), 1))
    assert len(got) == 3150 and worst_tenth([row["label"] < 3 for row in got]) < 0.07


def test_packed_lanes_are_weighed_by_tokens(tmp_path):
    for label in range(8):  # text that repeats itself has many more tokens a byte
        texts = (random.Random(f"{label} {i}").randbytes(100).hex() * (1 + 5 * (label % 2)) for i in range(700))
        save(tmp_path / f"{label}.jsonl.gz", [{"text": text} for text in texts])
    data = StatefulIterableDataset(stream(tmp_path)).shuffle(0, 20)
    data = data.tokenize(lambda text: [1 + (len(text) > 200)] * (len(text) // 20)).pack(32, eos_token_id=0)
    tokens = np.concatenate([batch["input_ids"].flatten() for batch in StatefulDataLoader(data, 8)])
    assert worst_tenth(tokens[tokens > 0] == 2) < 0.07


@pytest.mark.parametrize(("lanes", "batched"), [(None, False), (None, True), (1, True)])
def test_a_batch_has_as_many_classes_as_in_datasets(tmp_path, lanes, batched):
    source = files(tmp_path, [(700 + 20 * label, 50) for label in range(16)])
    shuffled = (source.map(same, batched=True, batch_size=100) if batched else source).shuffle(0, buffer_size=100)
    ours, theirs = (take(batches) for batches in (StatefulDataLoader(shuffled, 32, lanes=lanes), shuffled.iter(32)))
    ours, theirs = (np.mean([len(set(batch["label"])) for batch in batches]) for batches in (ours, theirs))
    assert ours >= theirs


def test_short_turns_resume_and_take_another_batch_size(tmp_path):
    data = files(tmp_path, LONG_AND_SHORT).shuffle(0, buffer_size=20)
    assert "turn length: 4" in StatefulDataLoader(data, 32).explain()
    assert_resumes(lambda: StatefulDataLoader(data, 32), steps=60, cuts=[37])
    running = iter(loader := StatefulDataLoader(data, 32))
    head = ids(running, 11)
    assert loader.change(batch_size=32).changes == ()
    assert loader.change(batch_size=64).max_repeated_rows == 0
    state = saved(loader)
    tail = ids(running)
    assert sorted(head + tail) == list(range(11_000))
    assert ids(resumed(StatefulDataLoader(data, 64), state), 9) == tail[: 9 * 64]
    assert "turn length: 8" in loader.explain()


def test_parts_with_batched_maps_are_mixed_in_every_stretch(tmp_path):
    first, second = files(tmp_path / "a", [(3000, 100)] * 3), files(tmp_path / "b", [(2500, 60)] * 4, first=9000)
    both = concatenate_datasets([each.map(same, batched=True, batch_size=64) for each in (first, second)])
    got = np.array(ids(StatefulDataLoader(StatefulIterableDataset(both, lanes=1).shuffle(0, 200), 50)))
    assert np.abs((got < 9000).reshape(-1, 500).mean(1) - 9 / 19).max() < 0.15


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_an_interleave_of_uneven_files_has_the_rows_of_datasets(tmp_path, kind, is_filtered):
    uneven = files(
        tmp_path / "a", [(rows, 96_000 // rows) for rows in (100, 200, 400, 800, 1200, 1600, 2400, 3200)], kind
    )
    other = files(tmp_path / "b", [(2200, 150)] * 2, kind, first=10_000)
    uneven = uneven.filter(lambda row: row["label"] in (2, 6)) if is_filtered else uneven
    both = interleave_datasets([uneven, other], [0.7, 0.3], seed=0)
    expected = (2800 if is_filtered else 9900) / 0.7
    assert len(list(both)) == pytest.approx(expected, rel=0.02)
    assert len(ids(StatefulDataLoader(both, 16, lanes=8))) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("lanes", [None, 16])
@pytest.mark.parametrize("keeps", [lambda number: number % 100 == 0, lambda number: 2900 < number < 3010])
def test_pack_drops_under_one_sequence_after_a_strict_filter(tmp_path, keeps, lanes):
    data = StatefulIterableDataset(files(tmp_path, LONG_AND_SHORT, "parquet")).filter(lambda row: keeps(row["id"]))
    data = data.shuffle().map(lambda row: {"input_ids": [1] * 72}).pack(64, eos_token_id=0)
    tokens = 73 * sum(map(keeps, range(11_000)))
    assert len(samples(StatefulDataLoader(data, 2, collate_fn=list, lanes=lanes))) == tokens // 64


@pytest.mark.parametrize(("world_size", "most"), [(64, 1.5), (48, 1.7), (1024, 16)])
def test_a_rank_opens_few_files_and_explain_says_how_many(tmp_path, monkeypatch, world_size, most):
    from shardmark.formats.jsonl import JsonLinesReader

    data = files(tmp_path, [(150 + number % 3, 60) for number in range(128)]).shuffle(0, buffer_size=2).repeat(None)
    opened, read = Counter(), JsonLinesReader._compressed_pieces

    def counted(self, reading):
        opened[reading.lane.passes] += 1
        return read(self, reading)

    shares = []
    for rank in range(0, world_size, world_size // 5 + 1):
        loader = StatefulDataLoader(data, 2, rank=rank, world_size=world_size)
        told = float(re.search(r"repeated reads \(1 is none\): (.*)", loader.explain())[1])
        loader.peek()
        with monkeypatch.context() as patched:
            patched.setattr(JsonLinesReader, "_compressed_pieces", counted)
            opened.clear()
            take(loader, 8 + 12_000 // world_size)
            loader.close()
        shares.append(opened[0] * world_size / 128)
    assert max(shares) <= most
    assert told == pytest.approx(np.mean(shares), rel=0.25)
