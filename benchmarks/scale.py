"""Simulate 8, 64 and 1,024 ranks on a listing of 60,000 files. Prints the table of docs/internals/costs.md.

Planning and balance use the listing alone. The other figures come from one real rank of that world size, which reads
60,000 links to a parquet file through the loopback Hub; its cursors stand in for those of the other ranks.
"""

import json
import time
from contextlib import closing
from itertools import islice

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import corpus  # noqa: E402
import numpy as np  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402
import shapes  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402
from shardmark.checkpoint.encoding import dump_state, parse_state  # noqa: E402
from shardmark.order.layout import Layout, Spread  # noqa: E402
from shardmark.order.sequence import samples_before  # noqa: E402
from shardmark.order.topology import Topology  # noqa: E402
from shardmark.storage import files  # noqa: E402

FILES, GROUPS = 60_000, 10
SIZES = np.random.default_rng(0).lognormal(np.log(20e6), 0.3, FILES).astype(int).tolist()


def plan(world_size):
    """Seconds for one rank to fingerprint the listing and find its places; the extreme lanes over the mean."""
    listing = [files.File(f"data/part-{i:05d}.parquet", {}, store=None, size=size) for i, size in enumerate(SIZES)]
    lanes, began = 8 * world_size, time.process_time()
    files.describe_files(listing)
    spread = max(1, min(10, 640 // lanes))  # as the planner has it for parquet
    layout = Layout(SIZES, np.mean(SIZES) / GROUPS, lanes, Spread(spread, spread), seed=0, tolerance=0.03)
    samples_before(10**9, range(lanes), 8, {})
    own = [layout.places(lane) for lane in Topology(lanes, 8, world_size, 8).lanes_of(world_size - 1)]
    seconds = time.process_time() - began

    def load(place):
        return SIZES[place.span.file] * len(place.span.cut(GROUPS)) / GROUPS * (place.share[1] - place.share[0])

    loads = [sum(map(load, layout.places(lane))) for lane in range(lanes)]
    assert len(own) == 8
    return seconds, min(loads) / np.mean(loads), max(loads) / np.mean(loads)


def one_rank(data, world_size):
    loader, before = StatefulDataLoader(data, 8, rank=0, world_size=world_size), psutil.Process().memory_info().rss
    HUB.set()
    with closing(iter(loader)) as batches:
        sum(1 for _ in islice(batches, 8))
        requests = HUB.set()["rationed"]
        sum(1 for _ in islice(batches, 8 * 125))
        memory = psutil.Process().memory_info().rss - before
    state = parse_state(loader.state_dict())
    own = list(state.cursors.values())
    state.cursors = {lane: own[lane // world_size] for lane in range(state.lanes)}
    return requests, memory, len(json.dumps(dump_state(state)))


def main():
    folder = ROOT / "org" / "many"
    if not folder.exists():
        one = in_child(corpus.build, ROOT / "one", "parquet", GROUPS * 1000, 3400, 1) / "part-000.parquet"
        for number in range(FILES):
            (folder / "data" / f"{number // 1000:02d}").mkdir(parents=True, exist_ok=True)
            (folder / "data" / f"{number // 1000:02d}" / f"part-{number:05d}.parquet").symlink_to(one)
    print("60,000 parquet files:")
    measure("org/many")
    in_child(shapes.build, ROOT / "org", "small-zstd")
    print("60,000 zstd files, for which the rows on planning and lanes do not hold:")
    measure("org/small-zstd")


def measure(repo):
    began, stream = time.perf_counter(), peers.stream(repo)
    listed = HUB.set()["requests"]
    print(f"load_dataset took {time.perf_counter() - began:.0f} s and made these requests: {dict(listed)}")
    data, rows = StatefulIterableDataset(stream).shuffle().repeat(None), {}
    began = time.perf_counter()
    data.state_dict()  # looks the files up, here, since a fork would lose the listings that load_dataset left
    looked = HUB.set()["rationed"]
    print(f"Looking the files up took {time.perf_counter() - began:.1f} s and {looked.total()} requests.")
    for world_size in (8, 64, 1024):
        seconds, least, most = plan(world_size)
        requests, memory, size = in_child(one_rank, data, world_size)
        column = {
            "Planning, a rank, in processor time": f"{seconds:.2f} s",
            "Smallest and largest lane, over the mean": f"{least:.3f}, {most:.3f}",
            "State": f"{size / 1e3:,.0f} KB",
            "Memory above the start, a rank": f"{memory / 1e6:,.0f} MB",
            "Resolver requests up to the 8th batch, a rank": f"{requests['resolvers']}",
            "The same, the whole job": f"{requests['resolvers'] * world_size:,}",
            "API requests beyond `load_dataset`'s, a rank": f"{(looked + requests)['api']}",
        }
        for title, cell in column.items():
            rows.setdefault(title, []).append(cell)
    print("| Ranks | 8 | 64 | 1,024 |\n|---|---|---|---|")
    print("\n".join(f"| {title} | {' | '.join(cells)} |" for title, cells in rows.items()))


if __name__ == "__main__":
    main()
