"""The Hub rations its resolver and its API. Addresses expire and tokens rotate, and a run goes on."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import load_dataset
from huggingface_hub import constants
from support import Tally, ids, on_ranks, prose, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, load_once, mix
from shardmark.storage.addresses import AddressBook
from shardmark.storage.retry import Retrier


def remote(repo, **options):
    return load_dataset(repo, split="train", streaming=True, **options)


def loader(source, workers=0, **options):
    return StatefulDataLoader(StatefulIterableDataset(source, **options).shuffle(0, 50), 16, num_workers=workers)


def long_row(number):
    return prose(number, 6000)


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_file_is_resolved_once_for_all_workers(hub, repo, kind, workers):
    write(hub.root / repo, [3000, 500, 1800], kind, 200, long_row)
    source = remote(repo)
    hub.forget()
    assert sum(1 for _ in source) == 5300
    theirs, hub.latency = hub.rationed["resolvers"], 0.02
    hub.forget()
    assert sorted(ids(loader(source, workers))) == list(range(5300))
    assert hub.requests["file"] > 9
    assert hub.rationed["resolvers"] == 3 <= theirs


def test_threads_and_forks_that_meet_at_an_empty_slot_ask_once(monkeypatch):
    book, asked, read = AddressBook(), Tally(), AddressBook._read
    monkeypatch.setattr(AddressBook, "_read", lambda self, url: (read(self, url), time.sleep(0.02))[0])

    def ask_in_threads():
        with ThreadPoolExecutor(3) as threads:
            assert set(threads.map(lambda _: book.get("url", lambda: asked("address")), range(3))) == {"address"}

    processes = [multiprocessing.get_context("fork").Process(target=ask_in_threads) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ([process.exitcode for process in processes], asked.read()) == ([0, 0, 0], 1)


@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst", "csv"])
def test_expired_addresses_are_resolved_again(hub, repo, kind):
    clean = take(loader(stream(write(hub.root / repo, [2500, 100] * 2, kind, 200, long_row)), lanes=1))
    reading, got = loader(remote(repo), 1, lanes=1, retry_seconds=0), []
    for _ in range(2):
        for step, batch in enumerate(reading):
            got += take([batch])
            hub.signature += step % 40 == 0
    assert got[: len(clean)] == clean
    assert hub.requests["head"] > 8


def test_a_cdn_that_always_refuses_is_not_asked_for_ever(hub, repo):
    source = remote(write(hub.root / repo, [50]) and repo)
    hub.forget()
    hub.lifetime = -1
    with pytest.raises(DataError, match="403"):
        take(loader(source))
    assert hub.rationed["resolvers"] <= 3


def test_files_that_the_resolver_serves_itself(hub, repo):
    clean = take(loader(stream(write(hub.root / repo, [200, 30]))))
    hub.signs, hub.token = False, "hf_private"
    assert take(loader(remote(repo, token="hf_private"), 2)) == clean


def test_a_spent_quota_is_waited_out(hub, repo):
    source = remote(write(hub.root / repo, [20, 3] * 12) and repo)
    hub.quota, hub.quota_seconds = {"resolvers": 10}, 1
    assert sorted(ids(loader(source))) == list(range(276))
    assert hub.refused


def test_a_rotated_token_is_read_afresh(hub, repo, tmp_path, monkeypatch):
    write(hub.root / repo, [200, 30])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    hub.token = "hf_first"
    (tmp_path / "token").write_text(hub.token)
    reading = loader(remote(repo), 1)
    assert len(ids(reading)) == 230
    hub.token, hub.signature = "hf_second", 1
    (tmp_path / "token").write_text(hub.token)
    assert len(ids(reading)) == 230
    assert not any(token for _, path, _, token in hub.log if path.startswith("/files/"))
    assert b"Signature" not in pickle.dumps(reading.dataset._node)


def test_offline_mode_does_not_block_a_web_server(web, repo):
    write(web.root / repo, [200], "jsonl")
    script = (
        "import datasets, shardmark;"
        f"s = datasets.load_dataset('json', data_files='{web.url}/files/{repo}/part-000.jsonl', streaming=True);"
        "print(len(list(shardmark.StatefulDataLoader(s['train']))))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True
    )
    assert result.stdout.split() == [b"200"], result.stderr


@pytest.mark.parametrize(
    "error", [KeyError("a.csv"), ValueError("bad"), OSError("Forbidden: b/key"), IndexError(), PermissionError()]
)
def test_only_what_can_pass_is_retried(error):
    calls = []

    def fail():
        calls.append(1)
        raise error

    with pytest.raises(DataError):
        Retrier(2).call("file", fail)
    assert len(calls) == 1


def test_one_rank_lists_the_files_for_all(hub, repo):
    write(hub.root / repo / "a", [40, 5] * 10)
    write(hub.root / repo / "b", [30, 70], "jsonl.gz", first=1000)

    def load():
        sources = {name: remote(repo, data_dir=name).map(lambda row: {"id": -row["id"]}) for name in "ab"}
        return mix(sources, {"a": 1, "b": 1})

    def run(rank, load_with):
        return ids(StatefulDataLoader(load_with(load), 4, num_workers=1), 30)

    on_ranks(1, lambda rank: run(rank, load_once))
    alone = hub.rationed["api"]
    each_for_itself = on_ranks(3, lambda rank: run(rank, lambda load: load()))
    hub.forget()
    assert on_ranks(3, lambda rank: run(rank, load_once)) == each_for_itself
    assert hub.rationed["api"] == alone > 0


def test_a_failure_to_list_reaches_every_rank(hub):
    def run(rank):
        with pytest.raises(Exception, match="org/missing"):
            load_once(lambda: remote("org/missing"))

    on_ranks(2, run, seconds=30)


@pytest.mark.newest
def test_only_empty_files_are_named_as_the_cause(tmp_path):
    with pytest.raises(DataError, match="all the files are empty"):
        load_once(lambda: stream(write(tmp_path, [0, 0], "jsonl")))
