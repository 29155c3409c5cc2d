"""Files, streams and real ranks for the tests."""

import bz2
import csv
import fcntl
import gc
import gzip
import io
import json
import lzma
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
import traceback
import weakref
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import zstandard
from datasets import load_dataset

from shardmark import StatefulIterableDataset

PROSE = " ".join(" ".join(topics.values()).split())
COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
FORMATS = ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "csv"]
SCHEMA = pa.schema({"id": pa.int64(), "text": pa.string()})


def row(number):
    return {"id": number, "text": f"row {number} " + "word " * (number * 7 % 11) + "end"}


def prose(number, size=400):
    start = number * 7919 % (len(PROSE) - 4 * size)
    return {"id": number, "text": PROSE[start : start + size // 4 + number * 31 % size]}


def save(path, rows, group=10):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows, None if rows else SCHEMA), path, row_group_size=group)
        return path
    text = "".join(json.dumps(each) + "\n" for each in rows)
    if ".csv" in path.name:
        writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]) if rows else SCHEMA.names)
        writer.writeheader()
        writer.writerows(rows)
        text = buffer.getvalue()
    elif ".txt" in path.name:
        text = "".join(each["text"] + "\n" for each in rows)
    path.write_bytes(COMPRESS.get(path.suffix[1:], bytes)(text.encode()))
    return path


def write(folder, sizes, kind="parquet", group=10, make=row, first=0):
    """One file for each size, with ids that count on from ``first``."""
    for number, size in enumerate(sizes):
        save(Path(folder) / f"part-{number:03d}.{kind}", [make(i) for i in range(first, first + size)], group)
        first += size
    return folder


def stream(folder, **options):
    files = sorted(str(path) for path in Path(folder).iterdir() if path.is_file())
    kind = Path(files[0]).name.split(".")[1]
    builder = {"jsonl": "json", "txt": "text"}.get(kind, kind)
    return load_dataset(builder, data_files=files, split="train", streaming=True, **options)


def recipe(folder, **options):
    return StatefulIterableDataset(stream(folder), **options)


def plain(value):
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def take(loader, steps=None):
    return [plain(batch) for batch in islice(loader, steps)]


def ids(loader, steps=None):
    return [number for batch in take(loader, steps) for number in batch["id"]]


def joined(lists):
    return [each for part in lists for each in part]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def noise(_):
    return {"noise": random.random() + np.random.rand() + torch.rand(()).item()}


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()]).tolist()


@contextmanager
def megabyte_of(nbytes, reads_ahead=False):
    """Scale every size at which reading changes its behaviour. With 1024, a source of over 64 KB is a large one.

    Pieces then have a few rows, and threads that read them ahead would take most of a test's time.
    """
    from shardmark.order.sizes import SIZES  # the releases that record fixtures import this file too, and lack it

    threads = nullcontext() if reads_ahead or nbytes == 1 << 20 else without_local_threads()
    with patch.object(SIZES, "megabyte", nbytes), threads:
        yield


def without_local_threads():
    from shardmark.sources.source import Source

    count = Source._count_threads
    return patch.object(Source, "_count_threads", lambda source: count(source) * source.reader.listing.is_remote)


def free_port():
    """Below those that the system hands out, any of which another test's connection may take a moment later."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 30_000)))
            return probe.getsockname()[1]


def on_ranks(world_size, function, seconds=120):
    """Run ``function(rank)`` in so many processes that form a gloo group, and return their results."""
    port, context = free_port(), multiprocessing.get_context("fork")

    def main(rank, pipe):
        gc.freeze()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), ACCELERATE_USE_CPU="true")
        if state := sys.modules.get("accelerate.state"):  # an earlier test may have left this process as rank 0 of 1
            state.AcceleratorState._reset_state(reset_partial_state=True)
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
            random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
            pipe.send_bytes(pickle.dumps((True, function(rank))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
        pipe.poll(seconds)  # rank 0 holds the store

    pipes = [context.Pipe() for _ in range(world_size)]
    processes = [context.Process(target=main, args=(rank, pipe[1])) for rank, pipe in enumerate(pipes)]
    waiting, results = {pipe[0]: rank for rank, pipe in enumerate(pipes)}, {}
    try:
        for process in processes:
            process.start()
        while waiting:
            ready = wait(list(waiting), seconds)
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            sound, results[rank] = pickle.loads(ready[0].recv_bytes())
            assert sound, f"rank {rank} failed:\n{results[rank]}"
    finally:
        for process in reversed(processes):
            process.kill()
            process.join()
    return [results[rank] for rank in range(world_size)]


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


class Tally:
    """Counts calls across forked processes, as bytes appended to a file: a killed worker would keep a lock."""

    def __init__(self):
        self._file = tempfile.TemporaryFile("ab", buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        weakref.finalize(self, self._file.close)

    def __call__(self, row):
        self._file.write(b".")
        return row

    def read(self):
        count = os.fstat(self._file.fileno()).st_size
        self._file.truncate(0)
        return count
