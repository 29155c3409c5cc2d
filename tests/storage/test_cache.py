"""The disk cache saves fetches, and whatever happens to it never costs a row."""

import multiprocessing
import random
import resource
import shutil
import signal
import time

import pytest
from datasets import load_dataset
from support import ids, on_ranks, prose, resumed, saved, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset


def files(hub, repo, kind="parquet"):
    return write(hub.root / repo, [2500, 40, 900], kind, 100, lambda number: prose(number, 6000))


def loader(source, workers=0, **options):
    if isinstance(source, str):
        source = load_dataset(source, split="train", streaming=True)
    return StatefulDataLoader(StatefulIterableDataset(source, **options).shuffle(0, 50), 16, num_workers=workers)


def entries(folder):
    return sorted(folder.glob("*/*/*"))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.zst", "csv"])
def test_a_second_epoch_and_a_resume_fetch_nothing(hub, repo, tmp_path, kind):
    clean = loader(stream(files(hub, repo, kind)))
    first, later = loader(repo, 2, cache_dir=tmp_path), loader(repo, cache_dir=str(tmp_path))
    assert take(first) == take(clean)
    hub.forget()
    assert take(first, 70) + take(resumed(later, saved(first))) == take(clean)
    assert not hub.requests


def test_equal_files_share_entries_and_changed_ones_do_not(hub, repo, tmp_path):
    folder = files(hub, repo, "jsonl")
    take(loader(repo, cache_dir=tmp_path))
    path = shutil.copytree(folder, hub.root / f"{repo}-copy") / "part-001.jsonl"
    path.write_bytes(path.read_bytes().replace(b" the ", b" THE "))
    copy = loader(f"{repo}-copy", cache_dir=tmp_path)
    hub.forget()
    assert take(copy) == take(loader(stream(path.parent)))
    assert hub.bytes["file"] == path.stat().st_size


def test_ranks_share_a_cache_that_is_too_small(hub, repo, tmp_path):
    folder = files(hub, repo, "jsonl")
    clean = on_ranks(3, lambda rank: ids(loader(stream(folder))))
    assert on_ranks(3, lambda rank: ids(loader(repo, 1, cache_dir=tmp_path, cache_size="5MB"))) == clean
    assert 1e6 < sum(path.stat().st_size for path in entries(tmp_path)) <= 5e6


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "count"])
def test_damage_costs_a_fetch(hub, repo, tmp_path, damage):
    clean = take(loader(stream(files(hub, repo, "jsonl"))))
    take(loader(repo, cache_dir=tmp_path))
    data = [path.read_bytes() for path in entries(tmp_path)]
    for number, path in enumerate(entries(tmp_path)):
        own = data[number]
        damaged = {"flip": own.replace(b"e", b"E", 1), "cut": own[:-1], "empty": b"", "swap": data[number - 1]}
        path.write_bytes(damaged[damage]) if damage in damaged else path.unlink()
    (tmp_path / "shardmark-ranges" / "blocks").write_text("")
    assert take(loader(repo, cache_dir=tmp_path)) == clean
    mended = loader(repo, cache_dir=tmp_path)
    hub.forget()
    assert take(mended) == clean
    assert not hub.requests


def test_a_disk_that_takes_no_more_costs_fetches(hub, repo, tmp_path):
    clean = take(loader(stream(files(hub, repo))))

    def run(rank):
        reading = loader(repo, cache_dir=tmp_path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.warns(UserWarning, match="cache_dir cannot be written"):
            return take(reading)

    assert on_ranks(1, run) == [clean]
    assert all(path.name.count("-") == 2 for path in entries(tmp_path))


def test_kills_cost_no_row(hub, repo, tmp_path):
    clean = take(loader(stream(files(hub, repo, "jsonl"))))
    reading = loader(repo, cache_dir=tmp_path, cache_size="6MB")
    reading.state_dict()
    for seconds in random.Random(0).sample(range(20, 200), 8):
        process = multiprocessing.get_context("fork").Process(target=lambda: [take(reading) for _ in range(99)])
        before = entries(tmp_path)
        process.start()
        while entries(tmp_path) == before and process.is_alive():  # a busy machine is slow to start it
            time.sleep(0.005)
        time.sleep(seconds / 1000)
        process.kill()
        process.join()
    assert entries(tmp_path)
    assert take(reading) == clean


@pytest.mark.parametrize("size", ["lots", 0, -1, None])
def test_a_bad_size_is_refused(tmp_path, size):
    with pytest.raises(ValueError, match="cache_size"):
        StatefulIterableDataset(stream(write(tmp_path, [3])), cache_dir=tmp_path, cache_size=size)
