"""Mixtures by tokens, retiring sources, batches by length, and the everyday methods of a recipe."""

import json
import threading
from collections import Counter
from pprint import pformat

import numpy as np
import psutil
import pytest
import torch
from datasets import Image, Value, concatenate_datasets, load_dataset
from PIL import Image as Picture
from support import ids, on_ranks, prose, recipe, resumed, saved, stream, take, write
from typer.testing import CliRunner

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.cli import app
from shardmark.testing import assert_resumes


def documents(folder, mark, mean, count=3000, **options):
    """Log-normal lengths. All tokens are ``mark``."""
    lengths = np.maximum(1, np.random.default_rng(mark).lognormal(np.log(mean), 1, count)).astype(int)
    write(folder, [count - 100, 100], group=50, make=lambda number: {"id": number, "n": int(lengths[number])})
    return recipe(folder, **options).shuffle(0, 50).map(lambda row: {"input_ids": [mark] * row["n"]})


@pytest.fixture
def long_and_short(tmp_path):
    return {"long": documents(tmp_path / "long", 1, 170), "short": documents(tmp_path / "short", 2, 20)}


@pytest.mark.parametrize("weight", [0.5, 0.1])
def test_weights_count_tokens(long_and_short, weight):
    def make():
        mixed = mix(long_and_short, {"long": weight, "short": 1 - weight}, by="tokens")
        return StatefulDataLoader(mixed.pack(256, eos_token_id=False, source_ids=True), 8)

    batches = take(make(), 200)
    tokens, sources = (np.array([batch[name] for batch in batches]) for name in ("input_ids", "source_ids"))
    assert (tokens == 1).mean() == pytest.approx(weight, abs=0.01)
    assert np.array_equal(sources, tokens - 1)
    assert_resumes(make, steps=30, cuts=[1, 17])


def test_a_schedule_counts_tokens_and_a_resume_reweights(long_and_short):
    def make(weights):
        return StatefulDataLoader(mix(long_and_short, weights, by="tokens").pack(256, eos_token_id=False), 8)

    def share(loader, steps):
        return (np.array([batch["input_ids"] for batch in take(loader, steps)]) == 1).mean()

    first = make({0: {"long": 1, "short": 0}, 100 * 8 * 256: {"long": 1, "short": 3}})
    assert share(first, 96) == 1
    take(first, 16)
    assert share(first, 200) == pytest.approx(0.25, abs=0.01)
    second = resumed(make({"long": 3, "short": 1}), saved(first))
    take(second, 80)
    assert share(second, 200) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("by", ["samples", "tokens"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_sources_retire_after_their_passes(tmp_path, by, world_size):
    sources = {"a": documents(tmp_path / "a", 1, 9, 130), "b": documents(tmp_path / "b", 2, 5, 900)}

    def make(**max_passes):
        return StatefulDataLoader(mix(sources, {"a": 1, "b": 1}, by=by, max_passes=max_passes), 1, collate_fn=list)

    def run(rank):
        loader = make(a=2, b=1)
        return [(row["input_ids"][0], row["id"]) for [row] in loader if not loader.padding or rank < 3 - loader.padding]

    counts = Counter(row for rows in on_ranks(world_size, run) for row in rows)
    assert counts == {(1, number): 2 for number in range(130)} | {(2, number): 1 for number in range(900)}
    marks = [row["input_ids"][0] for [row] in take(make(a=2), 3000)]
    assert (marks.count(1), len(marks)) == (260, 3000)
    assert_resumes(lambda: make(a=2, b=1), steps=1200, cuts=[500, 700, 1159])


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_explain_tells_the_passes(long_and_short, by):
    loader = StatefulDataLoader(mix(long_and_short, {"long": 1, "short": 3}, by=by).pack(256, eos_token_id=False), 8)
    plan = {name: str(share) for name, share in loader._plan(300)["mixture in 300 steps"].items()}
    take(loader, 300)
    assert plan["long"].startswith("25.0%")
    for name, line in plan.items():
        assert float(line.split()[-2]) == pytest.approx(loader.stats()[f"rows/{name}"] / 3000, rel=0.3)


def test_batches_by_length(tmp_path):
    data = documents(tmp_path, 7, 200, 6000, lanes=2).map(lambda row: {"labels": row["input_ids"]})
    batches = list(StatefulDataLoader(data.batch_by_length(16_384), None))
    assert sorted(number for batch in batches for number in batch["id"].tolist()) == list(range(6000))
    for batch in batches:
        mask = torch.arange(batch["n"].max()) < batch["n"][:, None]
        assert batch["input_ids"].numel() <= 16_384
        assert torch.equal(batch["attention_mask"], mask.long())
        assert torch.equal(batch["input_ids"], 7 * mask)
        assert torch.equal(batch["labels"], torch.where(mask, 7, -100))
    slots = sum(batch["input_ids"].numel() for batch in batches)
    assert sum(batch["n"].sum() for batch in batches) > 0.95 * slots
    assert slots > 0.5 * 16_384 * len(batches)

    def run(state, steps):
        loader = resumed(StatefulDataLoader(data.batch_by_length(16_384), None, num_workers=1), state)
        return [batch["id"] for batch in take(loader, steps)], saved(loader)

    _, state = run(saved(StatefulDataLoader(data.batch_by_length(16_384), None)), 11)
    later = [batch for rank_batches, _ in on_ranks(3, lambda rank: run(state, 9)) for batch in rank_batches]
    assert sorted(later) == sorted(batch["id"].tolist() for batch in batches[11:38])
    with pytest.raises(DataError, match=r"part-00.*max_tokens is 500"):
        take(StatefulDataLoader(data.batch_by_length(500), None))


BEFORE_SLICE = {
    "nothing": lambda data: data,
    "shuffle": lambda data: data.shuffle(0, 30),
    "filter": lambda data: data.filter(lambda row: row["id"] > 900),
}


@pytest.mark.parametrize("before", BEFORE_SLICE)
@pytest.mark.parametrize("count", [0, 5, 301])
def test_take_and_skip_split_a_recipe(tmp_path, before, count):
    data = BEFORE_SLICE[before](recipe(write(tmp_path, [900, 3, 500]), lanes=6))
    loader = StatefulDataLoader(data.take(count), 4)
    taken, rest = ids(loader), ids(StatefulDataLoader(data.skip(count).shuffle(1).repeat(2), 7, num_workers=2))
    assert len(taken) == count
    assert before != "nothing" or sorted(taken) == list(range(count))
    assert sorted(ids(loader)) == sorted(taken)
    assert sorted(2 * taken + rest) == sorted(2 * ids(StatefulDataLoader(data, 4)))
    assert {n for each in on_ranks(2, lambda rank: ids(StatefulDataLoader(data.take(count), 3))) for n in each} == set(
        taken
    )
    assert_resumes(lambda: StatefulDataLoader(data.take(count).repeat(3), 16), steps=45, cuts=[1, 18, 40])


def test_take_ends_an_endless_stream(long_and_short):
    data = mix(long_and_short, {"long": 1, "short": 1}).pack(64, eos_token_id=0).take(1001)
    assert sum(len(batch["input_ids"]) for batch in StatefulDataLoader(data, 8)) == 1001


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.rename_column("id", "number"),
        lambda data: data.cast_column("id", Value("string")),
        lambda data: data.cast_column("id", Value("float32")).with_format("numpy"),
        lambda data: data.with_format("torch"),
        lambda data: data.with_format("torch").map(lambda row: {"twice": 2 * row["id"], "list": [1, 2]}),
        lambda data: data.with_format("numpy").filter(lambda batch: batch["id"] % 2 == 0, batched=True),
        lambda data: data.with_format("torch").with_format(None),
    ],
)
def test_methods_give_what_those_of_datasets_give(tmp_path, kind, change):
    source = stream(write(tmp_path, [40, 7], kind))._resolve_features()
    ours, theirs = (pformat(list(change(data))) for data in (StatefulIterableDataset(source, lanes=1), source))
    assert ours == theirs


def test_cast_column_decodes_paths_and_stops_decoding(tmp_path):
    Picture.new("RGB", (3, 2)).save(tmp_path / "a.png")
    folder = write(tmp_path / "rows", [5], make=lambda number: {"id": number, "image": str(tmp_path / "a.png")})
    for data in (recipe(folder).shuffle(), recipe(folder).map(lambda row: {"more": 1})):
        decoded = data.cast_column("image", Image())
        assert [(row["image"].size, "id" in row) for row in decoded] == [((3, 2), True)] * 5
    stored = StatefulIterableDataset(
        load_dataset("imagefolder", data_files=[str(tmp_path / "a.png")], streaming=True)["train"]
    )
    assert next(iter(stored.cast_column("image", Image(decode=False))))["image"]["path"].endswith("a.png")


PROGRESS = {
    "plain": lambda data: data,
    "large buffer": lambda data: data.shuffle(0, 100_000),
    "filtered": lambda data: data.shuffle(0, 300).filter(lambda row: row["id"] % 3),
    "twice": lambda data: data.shuffle(0, 300).repeat(2),
    "packed": lambda data: data.shuffle().tokenize(lambda text: [1] * (len(text) // 20)).pack(32, eos_token_id=0),
    "mixed": lambda data: mix({"a": data, "b": data.shuffle()}, {"a": 1, "b": 1}, max_passes={"a": 1, "b": 1}),
}


@pytest.mark.parametrize("name", PROGRESS)
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.zst"])
def test_progress_is_within_two_points(tmp_path, name, kind):
    write(tmp_path, [6000, 300, 2500, 3200], kind, 100, prose)
    loader = StatefulDataLoader(PROGRESS[name](recipe(tmp_path)), 16)
    told = []
    for step, _ in enumerate(loader):
        told.append(loader.stats()["progress"])
        if step == 300:
            state = saved(loader)
    assert np.abs(told - np.arange(1, len(told) + 1) / len(told)).max() <= 0.02
    assert loader.stats()["progress"] == 1
    take(resumed(loader, state), 9)
    assert loader.stats()["progress"] == pytest.approx(310 / len(told), abs=0.02)


def test_inspect_shows_progress_by_source(tmp_path):
    parts = [stream(write(tmp_path / name, [size])) for name, size in (("a", 1000), ("b", 3000))]
    loader = StatefulDataLoader(mix({"a": parts[0], "both": concatenate_datasets(parts)}, {"a": 1, "both": 1}), 8)
    take(loader, 400)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    progress = json.loads(CliRunner().invoke(app, ["inspect", str(tmp_path / "state.json"), "--json"]).output)[
        "progress"
    ]
    assert (progress["a"], progress["both"]) == pytest.approx((1.6, 0.4), abs=0.06)


@pytest.mark.parametrize("workers", [0, 2])
def test_close_stops_workers_and_threads(tmp_path, as_if_large, workers):
    write(tmp_path, [3000, 50], make=prose)
    before = set(psutil.Process().children()), set(threading.enumerate())
    with StatefulDataLoader(
        recipe(tmp_path).shuffle(), 4, num_workers=workers, persistent_workers=bool(workers)
    ) as loader:
        whole = take(loader)
        loader.set_epoch(0)
        batches = iter(loader)
        next(batches)
    assert set(psutil.Process().children()) <= before[0]
    assert not [each for each in set(threading.enumerate()) - before[1] if each.name.startswith("shardmark")]
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert take(resumed(loader, saved(loader))) == whole[1:]
