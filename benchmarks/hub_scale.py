"""Data of real shapes from the loopback Hub, with 50 ms of latency and a free account's quota, beside datasets.

python benchmarks/hub_scale.py [--only SHAPE ...] [--seconds 20]
python benchmarks/hub_scale.py --soak 60   # minutes, with addresses that expire
"""

import argparse
import time
import warnings
from collections import Counter

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import peers  # noqa: E402
import psutil  # noqa: E402
import shapes  # noqa: E402
from measuring import peak_memory  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402

BUFFERED_ROWS = 8000
FREE_QUOTA = {"api": 1000, "resolvers": 5000}


def ours(stream, workers=0):
    data = StatefulIterableDataset(stream).shuffle(0, BUFFERED_ROWS // 8).repeat(None)
    return StatefulDataLoader(data, peers.BATCH, collate_fn=len, num_workers=workers)


def theirs(stream):
    return TorchdataLoader(stream.shuffle(seed=0, buffer_size=BUFFERED_ROWS).repeat(None), peers.BATCH, collate_fn=len)


def load(name):
    """Undecoded. The listing is not measured, since both loaders get it from ``load_dataset``."""
    HUB.set(latency=0, quota={})
    stream = peers.stream(f"org/{name}").decode(False)
    HUB.set(latency=0.05, quota=FREE_QUOTA, _window=time.monotonic(), _used=Counter())
    return stream


def measure(make, name, seconds):
    """The steady rate counts from when four buffers of rows are out, over whole buffers."""
    stream, found = load(name), {}

    def timed_batches():
        began = time.perf_counter()
        batches = iter(make(stream))
        rows = next(batches)
        found["first"], found["at first"] = time.perf_counter() - began, HUB.set()
        while rows < 4 * BUFFERED_ROWS:
            rows += next(batches)
            yield rows
        began, steady = time.perf_counter(), 0
        while time.perf_counter() < began + seconds or steady % BUFFERED_ROWS:
            steady += next(batches)
            yield steady
        found["rate"], found["rows"] = steady / (time.perf_counter() - began), rows + steady

    found["memory"] = peak_memory(timed_batches)
    found["later"] = HUB.set()
    return found


def compare(name, seconds):
    for label, make in (("shardmark", ours), ("datasets", theirs)):
        found = in_child(measure, make, name, seconds)
        first, later = found["at first"], found["later"]
        resolves = first["rationed"]["resolvers"] + later["rationed"]["resolvers"]
        print(
            f"{name}, {label}: first batch after {found['first']:.1f} s, {first['rationed']['resolvers']} resolver "
            f"requests and {first['bytes']['file'] / 1e6:.0f} MB; then {found['rate']:,.0f} rows/s; "
            f"{resolves / found['rows'] * 1e6:,.0f} resolver requests a million rows; "
            f"{first['refused'] + later['refused']} over the quota; peak {found['memory']:.0f} MB above the start",
            flush=True,
        )


def soak(minutes):
    """Two loaders of two workers each, at a trainer's pace. Addresses last two minutes."""
    streams = [load(name) for name in ("large-parquet", "small-zstd")]
    HUB.set(lifetime=120)
    loaders = [ours(stream, workers=2) for stream in streams]
    began, rows, reports = time.monotonic(), 0, 0
    for batches in zip(*loaders):
        rows += sum(batches)
        time.sleep(0.05)
        if time.monotonic() - began >= 300 * (reports + 1):
            reports += 1
            processes = [psutil.Process(), *psutil.Process().children()]
            counts, memory = HUB.set(), sum(each.memory_full_info().pss for each in processes)
            print(
                f"{5 * reports} min: {rows:,} rows, {memory / 1e6:.0f} MB, "
                f"{sum(each.num_fds() for each in processes)} open files, "
                f"{sum(each.num_threads() for each in processes)} threads, {counts['rationed']['resolvers']} resolver "
                f"requests, {sum(loader.stats()['retries'] for loader in loaders)} retries",
                flush=True,
            )
            if 5 * reports >= minutes:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", default=shapes.SHAPES, choices=shapes.SHAPES)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--soak", type=int, metavar="MINUTES")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for shape in arguments.only:
        in_child(shapes.build, ROOT / "org", shape)
    if arguments.soak:
        in_child(soak, arguments.soak)
    else:
        for shape in arguments.only:
            compare(shape, arguments.seconds)
