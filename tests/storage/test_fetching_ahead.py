"""A remote stream's next request is made while the last one is read, and a short look makes only one."""

import gzip
import json
import random
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from datasets import load_dataset

from shardmark import StatefulDataLoader
from shardmark.errors import FetchError
from shardmark.pipeline import context as contexts
from shardmark.pipeline.context import ProcessContext
from shardmark.storage.fetch import FIRST_REQUEST_BYTES
from shardmark.storage.files import Location
from shardmark.storage.listing import Listing

DATA = random.Random(0).randbytes(5 * FIRST_REQUEST_BYTES + 77)


@pytest.fixture
def opened(hub, repo):
    (hub.root / repo).mkdir(parents=True)
    (hub.root / repo / "data").write_bytes(DATA)
    [file] = Listing([Location(f"{hub.url}/files/{repo}/data", {})], 5, None).files
    hub.forget()
    with closing(ProcessContext([0], None)) as context:
        context.allow_fetching_ahead()
        yield context.streams.open(file, context.retrier(5))


def requests_within(seconds, hub, expected):
    deadline = time.monotonic() + seconds
    while hub.requests["file"] < expected and time.monotonic() < deadline:
        time.sleep(0.01)
    return hub.requests["file"]


def test_the_next_request_begins_past_the_middle_of_the_first(hub, opened):
    third = FIRST_REQUEST_BYTES // 3
    assert opened.read(10) + opened.read(third) == DATA[: third + 10]
    assert requests_within(0.3, hub, 2) == 1
    assert opened.read(third) == DATA[third + 10 : 2 * third + 10]
    assert requests_within(30, hub, 2) == 2
    assert opened.read() == DATA[2 * third + 10 :]
    assert hub.bytes["file"] == len(DATA)


def test_one_long_read_is_a_short_look(hub, opened):
    assert opened.read(FIRST_REQUEST_BYTES) == DATA[:FIRST_REQUEST_BYTES]
    assert requests_within(0.3, hub, 2) == 1


@pytest.mark.parametrize(("megabytes", "requests"), [(0.4, 1), (1.9, 1), (2.1, 2), (3.1, 3)])
def test_a_small_rest_comes_with_the_request_before_it(hub, repo, megabytes, requests):
    data = DATA[: int(megabytes * FIRST_REQUEST_BYTES)]
    (hub.root / repo).mkdir(parents=True)
    (hub.root / repo / "data").write_bytes(data)
    [file] = Listing([Location(f"{hub.url}/files/{repo}/data", {})], 5, None).files
    hub.forget()
    with closing(ProcessContext([0], None)) as context:
        assert context.streams.open(file, context.retrier(5)).read() == data
    assert (hub.requests["file"], hub.bytes["file"]) == (requests, len(data))


def test_a_seek_passes_over_the_request_that_is_under_way(hub, opened):
    hub.latency = 0.05
    for start in 0, 4_000_001, 1_100_000, 17:
        opened.seek(start)
        assert b"".join(opened.read(100_000) for _ in range(12)) == DATA[start : start + 1_200_000]


def test_a_failure_is_raised_only_where_its_bytes_are_needed(hub, opened):
    hub.script = [None, 404]
    parts = [opened.raw.read(FIRST_REQUEST_BYTES // 4) for _ in range(4)]
    assert b"".join(parts) == DATA[:FIRST_REQUEST_BYTES]
    with pytest.raises(FetchError, match="404"):
        opened.read(1)


def test_a_loader_fetches_ahead_only_after_its_first_batch(hub, repo, monkeypatch):
    draws = random.Random(0)
    texts = [draws.randbytes(draws.randrange(100, 3000)).hex() for _ in range(5000)]
    (hub.root / repo).mkdir(parents=True)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    (hub.root / repo / "train.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    fetch_ahead = Mock(wraps=contexts._fetch_ahead)
    monkeypatch.setattr(contexts, "_fetch_ahead", fetch_ahead)
    batches = iter(StatefulDataLoader(load_dataset(repo, split="train", streaming=True), 1000, lanes=1))
    assert next(batches)["text"] == texts[:1000]
    assert not fetch_ahead.called
    assert [text for batch in batches for text in batch["text"]] == texts[1000:]
    assert fetch_ahead.called
