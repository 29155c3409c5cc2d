"""Ways to measure a loader. Call each in a child process, so that none inherits another's caches or memory."""

import importlib
import io
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress

import peers
import psutil
from loopback import ROOT

SECONDS = 6  # of the steady rate, at least. datasets reads in bursts, and a shorter time may catch one or none.


def size_of(batch):
    return batch if isinstance(batch, int) else len(batch["id"]) if "id" in batch else batch["input_ids"].numel()


def processor_seconds():
    """Of this process and its workers, also those that have ended."""
    total, process = 0, psutil.Process()
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def rate(make, *args, buffer=peers.BUFFER):
    """The steady rate and its cost in processor time, over whole buffers, from when three are out."""
    loader = make(*args)
    began = time.perf_counter()
    sizes = map(size_of, loader)
    total = next(sizes)
    first = time.perf_counter() - began
    while total < 3 * buffer:
        total += next(sizes)
    total, goal, spent, began = 0, buffer, processor_seconds(), time.perf_counter()
    for size in sizes:
        total += size
        if total >= goal:
            if time.perf_counter() - began > SECONDS:
                break
            goal += buffer
    seconds = time.perf_counter() - began
    return {"rate": total / seconds, "µs": 1e6 * (processor_seconds() - spent) / total, "first ms": 1000 * first}


def peak_memory(make, *args):
    """The MB above the start, while all batches are taken."""
    process, peak, done = psutil.Process(), 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    batches, before = make(*args), process.memory_info().rss
    threading.Thread(target=watch).start()
    sum(1 for _ in batches)
    done.set()
    return (peak - before) / 1e6


def unpack(commit):
    """The source of another commit."""
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT.parent.parent, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(ROOT / "commits" / commit, filter="data")
    return ROOT / "commits" / commit / "src"


def with_source(folder, case):
    """Run a case with the shardmark in this folder."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "shardmark"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    importlib.reload(peers)
    assert sys.modules["shardmark"].__file__.startswith(str(folder))
    return case()
