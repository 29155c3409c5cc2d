"""Damages the input of the parsers that we wrote ourselves. Each may give a result or its one error, and nothing else.

The tests run each briefly. ``python benchmarks/fuzz.py`` runs them for as long as one likes.
"""

import datetime
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import torch
from datasets import Features, Value, load_dataset
from PIL import Image

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset
from shardmark.checkpoint.state import State
from shardmark.distributed import messages
from shardmark.runtime.handover import Receiver
from shardmark.runtime.notices import Reports
from shardmark.storage.cache import DiskCache
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_NUMBERS = [b"\0", b"\x7f", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(7) + b"\x40", b"\x91" * 300]


def damaged(data, rng, keeps_size=False):
    data = bytearray(data)
    size = len(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        kind = rng.randrange(4)
        other = rng.randrange(len(data) + 1)
        patch = [rng.randbytes(1), rng.choice(_NUMBERS), data[other : other + rng.randrange(24)], b""][kind]
        data[at : at + (rng.randrange(9) if kind == 3 else len(patch))] = patch
    return bytes(data[:size].ljust(size, b"\0") if keeps_size else data)


def fuzz_messages(rng, rounds):
    """Returns how many were refused."""
    samples = [
        {"id": 2**70, "text": "some", "when": datetime.date(2020, 1, 2), "ids": [1, 2, 3], "pair": (1.5, None)},
        {"tensor": torch.arange(6).reshape(2, 3), "array": np.eye(2), "image": Image.new("P", (3, 2))},
    ]
    message = msgspec.msgpack.encode([[[0, 0, 2], messages.encode([samples, [5, [[1, 2], [(1, 1, 4)]]]])]])
    receiver, refused = Receiver(State(), None, {}, Reports()), 0
    receiver._read = lambda piece, cursor: None
    assert len(receiver.unpack(message)) == 1
    for _ in range(rounds):
        try:
            receiver.unpack(damaged(message, rng))
        except RuntimeError as error:
            assert "could not unpack" in str(error)
            refused += 1
    return refused


def fuzz_arrow(rng, rounds):
    table, refused = pa.table({"id": range(9), "text": [f"row {number}" for number in range(9)]}), 0
    with tempfile.TemporaryDirectory() as folder:
        for make in (pa.ipc.new_stream, pa.ipc.new_file):
            with make(path := str(Path(folder) / f"{make.__name__}.arrow"), table.schema) as writer:
                writer.write_table(table, max_chunksize=4)
            features, sound = Features(id=Value("int64"), text=Value("string")), Path(path).read_bytes()
            source = load_dataset("arrow", data_files=path, split="train", streaming=True, features=features)
            for _ in range(rounds // 2):
                Path(path).write_bytes(damaged(sound, rng, keeps_size=rng.random() < 0.8))
                try:
                    list(StatefulDataLoader(StatefulIterableDataset(source, lanes=2), 4, collate_fn=len))
                except DataError as error:
                    assert error.file == path
                    refused += 1
    return refused


def fuzz_cache(rng, rounds):
    """A read gives the file's own bytes, or none. Returns how many gave none."""
    data, missed = rng.randbytes(3000), 0
    file = File("https://localhost/a", {}, store=None, size=len(data), version="1")
    with tempfile.TemporaryDirectory() as folder:
        cache = DiskCache(folder, 60_000)
        for _ in range(rounds):
            start = rng.randrange(len(data))
            cache.write(file, start, data[start : start + rng.randrange(1, 900)], Retrier(0))
            if paths := sorted(path for path in Path(folder).rglob("*") if path.is_file()):
                path = rng.choice([rng.choice(paths), max(paths, key=lambda path: path.stat().st_mtime_ns)])
                if rng.random() < 0.5:
                    path.write_bytes(damaged(path.read_bytes(), rng))
                elif (
                    name := damaged(path.name.encode(), rng)
                    .decode("ascii", "ignore")
                    .replace("/", "")
                    .replace("\0", "")
                    .strip(".")[:99]
                ):
                    path.rename(path.with_name(name))
            held = cache.read(file, start, len(data))
            assert held.data == data[start : start + len(held.data)] and (held.data or held.gap_stop > start)
            missed += not held.data
            for path in paths[40:]:
                path.unlink(missing_ok=True)
    return missed
