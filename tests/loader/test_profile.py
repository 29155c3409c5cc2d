"""``profile()``: each step is made the slow one in turn, by sleeping far longer than all else takes."""

import json
import time

import pytest
import torch
from datasets import Features, Image, IterableDataset, load_dataset
from support import on_ranks, recipe, row, take, write

from shardmark import StatefulDataLoader, mix

PAUSE = 0.02
pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def slowly(value):
    time.sleep(PAUSE)
    return value


def quickly(value):
    return value


class SlowToPickle:
    def __reduce__(self):
        return slowly((str, ()))


class SlowItems(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return slowly(index)


def slow_rows():
    return (slowly(row(number)) for number in range(100))


CASES = {
    "map(slowly)": lambda data: (data.map(quickly).shuffle(0, 4).map(slowly).filter(quickly), {}),
    "filter(slowly)": lambda data: (data.map(quickly).filter(slowly), {}),
    "tokenize": lambda data: (data.tokenize(lambda text: slowly(text.encode())).pack(20, eos_token_id=0), {}),
    "collating": lambda data: (data, {"collate_fn": lambda rows: list(map(slowly, rows))}),
    "the generator": lambda data: (IterableDataset.from_generator(slow_rows), {}),
    "the dataset's __getitem__": lambda data: (SlowItems(), {}),
}


def profile_after(loader, steps=None):
    take(loader, steps)
    profile = loader.profile()
    assert json.loads(json.dumps(profile)) == profile and str(profile).endswith(profile.verdict)
    return profile, max(profile.keys() - {"planning"}, key=profile.get)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("rows"), [70, 3, 27])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("step", CASES)
def test_the_slow_step_is_named(folder, step, workers):
    data, options = CASES[step](recipe(folder, lanes=2))
    profile, slowest = profile_after(StatefulDataLoader(data, 4, num_workers=workers, **options))
    assert slowest == step and profile[step] >= 90 * PAUSE
    assert f"for {step}: " in profile.verdict and "more workers" in profile.verdict
    assert ("faster encoder" in profile.verdict) == (step == "tokenize")


def test_slow_decoding_is_not_blamed_on_the_function_that_asks_for_it(folder, monkeypatch):
    monkeypatch.setattr(Image, "decode_example", lambda self, value, **options: slowly(1))
    pictures = recipe(folder).map(
        lambda _: {"image": b"x"}, remove_columns=["id", "text"], features=Features(image=Image())
    )
    assert profile_after(StatefulDataLoader(pictures.map(quickly), 4))[1] == "decoding"


def test_a_slow_server_is_named_with_the_cache(hub, repo, as_if_large):
    write(hub.root / repo, [900, 4000], "jsonl")
    loader = StatefulDataLoader(load_dataset(repo, split="train", streaming=True), 16)
    hub.latency = 0.1
    profile, slowest = profile_after(loader, 60)
    assert slowest == "fetching" and "cache_dir=" in profile.verdict


def test_the_remedies_for_workers_lanes_and_nothing(folder):
    moving = recipe(folder).map(lambda _: {"value": SlowToPickle()})
    profile, slowest = profile_after(StatefulDataLoader(moving, 4, num_workers=1, collate_fn=list))
    assert slowest == "moving between processes" and "fewer workers" in profile.verdict
    assert (
        "more lanes"
        in profile_after(StatefulDataLoader(recipe(folder, lanes=1).map(slowly), 4, num_workers=1))[0].verdict
    )

    for _ in (loader := StatefulDataLoader(recipe(folder, lanes=1), 20)):
        time.sleep(0.3)
    assert "nothing to do" in loader.profile().verdict


def test_a_slow_rank_is_named_by_the_others(folder):
    def run(rank):
        collate = (lambda rows: list(map(slowly, rows))) if rank else list
        return profile_after(StatefulDataLoader(recipe(folder, lanes=2), 2, collate_fn=collate))[1]

    assert on_ranks(2, run) == ["waiting for other ranks", "collating"]


def test_explain_of_many_sources_fits_a_screen(tmp_path):
    kinds = [recipe(write(tmp_path / "a", [700, 3, 270], group=500)), recipe(write(tmp_path / "b", [300], "jsonl.gz"))]
    sources = {f"source {number}": kinds[number % 9 == 0].shuffle(number) for number in range(71)}
    lines = (
        StatefulDataLoader(mix(sources, {name: 1 + (name == "source 9") for name in sources}), 4).explain().splitlines()
    )
    assert len(lines) <= 30 and max(map(len, lines)) <= 120
    assert any("189 parquet files" in line for line in lines)
    assert lines[lines.index("mixture in 100,000 steps:") + 1].startswith("  source 9: 2.8% of the draws")
