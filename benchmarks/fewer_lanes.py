"""The memory and the time with which one rank of a job of 8,192 lanes goes on as one of 64, beside a fresh start.

python benchmarks/fewer_lanes.py
"""

import time
import warnings
from itertools import islice

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import corpus  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402

from shardmark import StatefulDataLoader  # noqa: E402

COPIES = 2500  # of four files, as links


def make(stream, lanes):
    data = stream.shuffle(seed=0).repeat(None)
    return StatefulDataLoader(data, 32, lanes=lanes, rank=0, world_size=lanes // 8, strict=False)


def state_of_many_lanes(stream):
    """It has the cursors of one rank. So all other lanes have all their places left, which is the most there can be."""
    loader = make(stream, 8192)
    list(islice(loader, 16))
    return loader.state_dict()


def cost(stream, state):
    process, began = psutil.Process(), time.perf_counter()
    before = peak = process.memory_info().rss
    loader = make(stream, 64)
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - began
    for _ in islice(batches, 500):
        peak = max(peak, process.memory_info().rss)
    return (peak - before) / 1e6, seconds


def main():
    warnings.simplefilter("ignore")
    files = corpus.build(ROOT / "org" / "fewer-lanes-files", count=80_000)
    folder = corpus.repeated(ROOT / "org" / "fewer-lanes", files, COPIES)
    stream = peers.stream(folder)
    print(
        f"{len(peers.files(folder)):,} files of {COPIES * sum(f.stat().st_size for f in files.iterdir()) / 1e9:.0f} GB"
    )
    state = in_child(state_of_many_lanes, stream)
    for name, start in {"A fresh start on 64 lanes": None, "From 8,192 lanes to 64": state}.items():
        megabytes, seconds = in_child(cost, stream, start)
        print(f"{name}: {megabytes:,.0f} MB, and {seconds:.1f} s to the first batch")


if __name__ == "__main__":
    main()
