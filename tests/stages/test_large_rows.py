"""Buffers follow the size of the rows, and that changes no sample. benchmarks/memory.py measures the memory itself."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from datasets import IterableDataset, load_dataset
from support import Tally, ids, joined, megabyte_of, prose, recipe, resumed, saved, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.testing import assert_resumes

BOOKS = [23, 4, 50]


def book(number):
    """One in three is short, and the others have up to 240 KB."""
    return {"id": number, "text": prose(number)["text"] * (number % 3 and 200 + number * 37 % 300)}


def as_bytes(text):
    return list(text.encode())


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return write(tmp_path_factory.mktemp("books"), BOOKS, "jsonl", make=book)


@pytest.mark.parametrize("how", ["tokenize", "map"])
def test_long_documents_are_taken_a_few_at_a_time_and_resume(books, how):
    seen = []

    def encode(text):
        seen.append(len(text))
        return as_bytes(text)

    def make():
        data = recipe(books, lanes=1)
        data = data.tokenize(encode) if how == "tokenize" else data.map(lambda row: {"input_ids": encode(row["text"])})
        return StatefulDataLoader(data.pack(50_000, eos_token_id=300), 2)

    loader = make()
    first = take(loader, 1)
    assert sum(seen) < 1_500_000  # of the 4 MB that 64 of them have
    tokens = joined([*as_bytes(book(number)["text"]), 300] for number in range(sum(BOOKS)))
    batches = first + take(resumed(make(), saved(loader)), 14)
    assert joined(joined(batch["input_ids"] for batch in batches)) == tokens[:1_500_000]
    assert_resumes(make, steps=6)


@pytest.mark.parametrize("workers", [0, 1])
def test_random_numbers_do_not_depend_on_the_size_of_the_rows(books, tmp_path, workers):
    def draws(folder):
        data = recipe(folder, lanes=1).map(lambda row: {"a": random.random() if row["id"] % 13 == 9 else 0.0})
        data = data.map(lambda row: {"b": np.random.rand() if row["id"] % 7 == 5 else 0.0}).remove_columns("text")
        return take(StatefulDataLoader(data, 5, num_workers=workers))

    assert draws(books) == draws(write(tmp_path, BOOKS, "jsonl"))


@pytest.mark.parametrize(("window", "most_tokens"), [(256, 10_000_000), (4, 2_000_000)])
def test_a_window_of_long_sequences_is_sized_in_tokens(window, most_tokens):
    made = Tally()

    def documents():
        for number in range(10_000):
            yield made({"input_ids": np.full(20_000 + number * 7919 % 160_000, number, np.uint16)})

    data = StatefulIterableDataset(IterableDataset.from_generator(documents), lanes=1)
    loader = StatefulDataLoader(data.pack(131072, "whole", eos_token_id=70_000, window=window), 1)
    batches = take(loader, 4)
    assert most_tokens / 5 < 100_000 * made.read() < most_tokens + 100_000 * 32  # a generator is read in blocks
    assert max(max(batch["input_ids"][0]) for batch in batches) == 70_000  # which does not fit the documents' type


@pytest.mark.parametrize(
    ("size", "buffer_size", "window"), [(10, 1000, 1000), (1000, 1000, 125), (1000, 999, 999)], ids=str
)
def test_a_default_shuffle_window_is_shorter_for_large_rows(tmp_path, size, buffer_size, window):
    folder = write(tmp_path, [700, 1900] * 4, "jsonl", make=lambda number: prose(number, size))
    seen = Tally()
    with megabyte_of(1 << 11):

        def make():
            return StatefulDataLoader(recipe(folder, lanes=8).map(seen).shuffle(0, buffer_size), 4)

        take(loader := make(), 1)
        assert 0.9 * window <= seen.read() <= 1.1 * window + 32
        assert ids(resumed(make(), saved(loader)), 3) == ids(make(), 4)[4:]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "csv"])
def test_a_tiny_endless_source_is_fetched_a_few_times(hub, repo, kind):
    write(hub.root / repo, [100], kind)
    data = StatefulIterableDataset(load_dataset(repo, split="train", streaming=True)).shuffle(0).repeat(None)
    hub.forget()
    rows = ids(StatefulDataLoader(data, 32, rank=5, world_size=256), 2)
    assert sum(hub.requests.values()) < 60  # for over 160 passes
    assert len(rows) == 64 and len(set(rows)) > 35


@pytest.mark.parametrize(("count", "lanes"), [(10, 8), (100, 2)])
def test_the_lanes_of_a_rank_share_places_if_the_sources_are_very_many(tmp_path, count, lanes):
    folder = write(tmp_path, [300, 60, 140], "parquet", 8, prose)
    with megabyte_of(1 << 10):
        source = recipe(folder)
        sources = {str(number): source.shuffle(number, 10) for number in range(count)}
        weights = dict.fromkeys(sources, 0) | {"3": 1, "7": 2}

        def make():
            return StatefulDataLoader(mix(sources, weights, max_passes=dict.fromkeys(sources, 1)), 16)

        assert set(re.findall(r"lanes that read it: (\d+)", make().explain())) == {str(lanes)}
        first = ids(loader := make(), 20)
        assert Counter(first + ids(resumed(make(), saved(loader)))) == dict.fromkeys(range(500), 2)
