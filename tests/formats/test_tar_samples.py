"""Local WebDataset shards, whose members are read straight from the disk and made into rows without datasets."""

import errno
import gzip
import io
import json
import os
import tarfile

import numpy as np
import psutil
import pytest
from datasets import Image, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support import joined, resumed, saved

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.errors import DataError, FetchError
from shardmark.storage import local_reads

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def array_file(number):
    buffer = io.BytesIO()
    np.save(buffer, np.arange(number % 4 + 1))
    return buffer.getvalue()


CONTENTS = {
    "txt": lambda number: f"é {number}".encode() * (number % 5),
    "TEXT": lambda number: f"upper {number}".encode(),
    "cls": lambda number: b"%d" % number,
    "json": lambda number: json.dumps({"n": number} if number % 7 < 6 else None).encode(),
    "meta.json": lambda number: json.dumps([number]).encode(),
    "jpg": lambda number: b"\xff\xd8" + bytes([number]) * (number * 900),
    "bin": lambda number: bytes([number]) * (number % 3),
    "note.txt.gz": lambda number: gzip.compress(b"packed %d" % number),
    "npy": array_file,
}


def shard(path, samples):
    with tarfile.open(path, "w") as archive:
        for number, members in enumerate(samples):
            for ending, data in members.items():
                info = tarfile.TarInfo(f"folder/{number:04d}.{ending}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    source = load_dataset("webdataset", data_files=str(path), split="train", streaming=True)
    return source.cast_column("jpg", Image(decode=False)) if "jpg" in source.features else source


def loader_of(source):
    return StatefulDataLoader(StatefulIterableDataset(source), 3, collate_fn=list)


@settings(max_examples=20)
@given(st.data())
def test_drawn_members_give_the_rows_of_datasets(tmp_path_factory, data):
    """datasets takes the fields from the first five samples. Later ones may lack some, or have another order."""
    endings = data.draw(st.lists(st.sampled_from(list(CONTENTS)), min_size=1, max_size=5, unique=True))
    later = data.draw(st.lists(st.lists(st.sampled_from(endings), min_size=1, unique=True), max_size=4))
    samples = [{ending: CONTENTS[ending](n) for ending in each} for n, each in enumerate([endings] * 8 + later * 3)]
    source = shard(tmp_path_factory.mktemp("shard") / "a.tar", samples)
    ours, theirs = joined(loader_of(source)), list(source)
    np.testing.assert_equal(ours, theirs)
    assert list(map(list, ours)) == list(map(list, theirs))


@pytest.fixture
def large(tmp_path):
    """Several pieces, of members that are both smaller and larger than the buffer."""
    return shard(tmp_path / "a.tar", [{"bin": bytes([n]) * (n % 9 * 30_000 + 1), "cls": b"%d" % n} for n in range(120)])


def test_a_passing_fault_of_the_disk_changes_no_row(large, monkeypatch):
    reads = []

    class Failing(io.FileIO):
        def readinto(self, buffer):
            reads.append(len(buffer))
            half = buffer[: len(buffer) // 2]
            if len(reads) % 11 == 0:
                super().readinto(half)
                raise OSError(errno.EIO, "Input/output error")
            return 0 if len(reads) % 13 == 0 else super().readinto(half if len(reads) % 17 == 0 else buffer)

    monkeypatch.setattr(local_reads, "open", lambda path, *_, **__: Failing(path), False)
    assert joined(loader_of(large)) == list(large)
    assert len(reads) > 4 * 17


def test_no_shard_stays_open_and_one_that_changes_is_noticed(large, tmp_path):
    expected, path = list(large), tmp_path / "a.tar"
    loader, before = loader_of(large), path.stat()
    batches = iter(loader)
    got = next(batches)
    assert str(path) not in [each.path for each in psutil.Process().open_files()]
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))
    with pytest.raises(FetchError, match=r"a\.tar"):
        for batch in batches:
            got += batch
    assert got + joined(resumed(loader_of(large), saved(loader))) == expected


@pytest.mark.parametrize("size", [50_000, 2**28 + 1, 2**33 - 1, 2**60])
def test_a_header_that_claims_too_much_is_named_and_takes_no_memory(tmp_path, size):
    source = shard(path := tmp_path / "a.tar", [{"bin": bytes([n]) * (1 + n * 99)} for n in range(9)])
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    last.size = size
    with path.open("r+b") as file:
        file.seek(last.offset)
        file.write(last.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(DataError, match=r"a\.tar, row 7.*unexpected end of data"):
        joined(loader_of(source))
