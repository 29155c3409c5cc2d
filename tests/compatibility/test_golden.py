"""State format 1: saved states go on with their saved orders."""

import json
from pathlib import Path

import pytest
from datasets import IterableDataset, concatenate_datasets, interleave_datasets
from support import FORMATS, resumed, row, saved, stream, take
from torch.utils.data import WeightedRandomSampler
from torch_datasets import Stateful

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix

GOLDEN = Path(__file__).parent.parent / "golden"
CUT, STEPS = 7, 20


def files(kind="parquet"):
    """The files are fixtures too: their sizes decide the deal, and another writer would give others."""
    return stream(GOLDEN / "data" / kind)


def data(kind="parquet", lanes=3):
    return StatefulIterableDataset(files(kind), lanes=lanes, order=1)


def generate(starts):
    return (row(start + i) for start in starts for i in range(25))


def letters(text):
    return {"input_ids": list(text.encode()[:12])}


def noisy(row):
    import random

    return {"noise": random.random()}


def mixed(**weights):
    return mix({"a": data().shuffle(1, 6), "b": data("jsonl.gz")}, weights).shuffle(2, 5)


def reweighted():
    first = StatefulDataLoader(mixed(a=9, b=1), 4, collate_fn=list)
    take(first, 3)
    return resumed(StatefulDataLoader(mixed(a=1, b=9), 4, collate_fn=list), saved(first))


CASES = {kind: lambda kind=kind: data(kind).shuffle(1, 8) for kind in FORMATS} | {
    "unshuffled": data,
    "few row groups": lambda: data(lanes=16).shuffle(),
    "strided": lambda: data("jsonl.zst", 8).shuffle(),
    "generator": lambda: IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 25, 50, 75]}),
    "bare stream": lambda: files().shuffle(seed=5, buffer_size=9).rename_column("text", "body"),
    "bounds": lambda: files("jsonl").skip(11).take(85),
    "concatenate": lambda: concatenate_datasets([files(), files("jsonl")]),
    "interleave": lambda: interleave_datasets(
        [files(), files("jsonl")], [0.7, 0.3], 0, stopping_strategy="all_exhausted"
    ),
    "map and filter": lambda: data().map(noisy).filter(lambda row: row["noise"] < 0.8),
    "columns": lambda: data().remove_columns("text").select_columns("id"),
    "repeat": lambda: data().filter(lambda row: row["id"] % 4 == 0).shuffle(0, 4).repeat(None),
    "tokenize": lambda: data().tokenize(letters),
    "pack": lambda: data().tokenize(letters).pack(7, eos_token_id=0, labels=True, position_ids=True),
    "pack whole": lambda: data().tokenize(letters).pack(30, "whole", eos_token_id=0, window=4).repeat(2),
    "mix": lambda: mixed(a=1, b=2),
    "reweighted": reweighted,
    "map-style": lambda: StatefulDataLoader(range(99), 4, shuffle=True),
    "sampler": lambda: StatefulDataLoader(range(99), 4, sampler=WeightedRandomSampler(range(99), 99)),
    "foreign": lambda: StatefulDataLoader(Stateful(99, dict), 4),
}


def make(name, order=None):
    built = CASES[name]()
    if order and isinstance(built, IterableDataset):
        built = StatefulIterableDataset(built, order=order)
    return built if isinstance(built, StatefulDataLoader) else StatefulDataLoader(built, 4, collate_fn=list)


def short(batches):
    """The batches without their text, which their ids imply."""
    return json.loads(json.dumps(batches), object_hook=lambda d: {k: d[k] for k in d if k not in ("text", "body")})


def path(name):
    return GOLDEN / f"{name.replace(' ', '-')}.json"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:shardmark")
def test_the_order_is_as_it_was_and_the_state_goes_on_with_it(name):
    golden = json.loads(path(name).read_text())
    assert short(take(make(name, order=1), STEPS)) == golden["order"]
    assert short(take(resumed(make(name), golden["state"]), STEPS - CUT)) == golden["order"][CUT:] != []


@pytest.mark.newest
def test_a_real_tokenizers_fingerprint_is_as_it_was(gpt2):
    assert "tokenizer 432be6b0f46f4482" in saved(StatefulDataLoader(data().tokenize(gpt2)))["detail"]
