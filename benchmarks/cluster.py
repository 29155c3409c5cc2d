"""A job's speed and memory after it loses a rank, and the load of 1,024 ranks on a real store.

Its figures are in docs/internals/costs.md.

python benchmarks/cluster.py [resize] [store]
"""

import statistics
import sys
import time
import warnings
from collections import Counter
from itertools import islice

from loopback import ROOT, Loopback

HUB = Loopback()

import corpus  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from support import on_ranks  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402
from shardmark.checkpoint.encoding import dump_state, parse_state  # noqa: E402
from shardmark.distributed.coordinator import Coordinator  # noqa: E402
from shardmark.distributed.exchange import CursorExchange  # noqa: E402
from shardmark.distributed.ranks import DataRank  # noqa: E402

BATCH, ROUNDS, STEPS = 8, 5, 600
RANKS, STEPS_A_TURN = 1024, 8


def make_data():
    def words(row):
        return {"words": len(sorted(row["text"].split()))}

    return StatefulIterableDataset(peers.stream(ROOT / "org" / "tenfold")).shuffle().map(words).repeat(None)


def train(data, world_size, batch_size, state=None):
    """Steps a second, the memory that the ranks have taken, and the last state."""

    def run(rank):
        loader, before = StatefulDataLoader(data, batch_size), psutil.Process().memory_info().rss
        if state:
            loader.load_state_dict(state)
        for step, _ in enumerate(islice(loader, 50 + STEPS)):
            dist.all_reduce(torch.ones(1))
            if step == 49:
                began = time.perf_counter()
            memory = psutil.Process().memory_info().rss - before if step % 50 == 49 else 0
        return STEPS / (time.perf_counter() - began), memory, loader.state_dict()

    results = on_ranks(world_size, run)
    return results[0][0], sum(memory for _, memory, _ in results) / 1e6, results[0][2]


def resize():
    data = make_data()
    *_, state = train(data, 4, BATCH)
    print("| After 4 ranks with batches of 8 | Steps a second | Of a fresh run's | Memory of all ranks (MB) | Fresh |")
    print("|---|---|---|---|---|")
    for world_size, batch_size in ((3, 8), (4, 4)):
        samples = {"resumed": [], "fresh": []}
        for number in range(ROUNDS):
            for name in list(samples)[:: (-1) ** number]:
                samples[name].append(train(data, world_size, batch_size, state if name == "resumed" else None)[:2])
        (rate, memory), (fresh_rate, fresh_memory) = (map(statistics.median, zip(*each)) for each in samples.values())
        cells = f"{rate:.0f} | {rate / fresh_rate:.0%} | {memory:,.0f} | {fresh_memory:,.0f}"
        print(f"| {world_size} ranks with batches of {batch_size} | {cells} |")


class CountingStore:
    def __init__(self, store):
        self._store, self.counts = store, Counter()

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self._store, name)(*args)
            self.counts.update(requests=1, bytes=size(args) + size(result))
            return result

        return call

    def take(self):
        counts, self.counts = self.counts, Counter()
        return counts


def size(value):
    if isinstance(value, list | tuple):
        return sum(map(size, value))
    return len(value) if isinstance(value, str | bytes) else 8


def store():
    """One real rank's cursors stand in for all. The ranks take turns in this process, so none polls twice."""
    loader = StatefulDataLoader(make_data(), BATCH, rank=0, world_size=RANKS)
    sum(1 for _ in islice(loader, 200))
    state = parse_state(loader.state_dict())
    own = list(state.cursors.values())
    state.cursors = {lane: own[lane // RANKS] for lane in range(state.lanes)}
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = CountingStore(dist.TCPStore("127.0.0.1", server.port))
    ranks = [DataRank(rank, RANKS) for rank in range(RANKS)]
    exchanges = [CursorExchange(client, rank) for rank in ranks]
    coordinators = [Coordinator(client, rank, 60, hosts_store=False) for rank in ranks]

    def stored_bytes():
        return sum(len(server.get(key)) for key in server.list_keys())

    sizes = {}
    for turn in range(1, 257):
        client.take()
        for rank, exchange in enumerate(exchanges):
            exchange.publish(state, list(range(rank, state.lanes, RANKS)))
        endless = client.take()
        for coordinator in coordinators:
            coordinator.tell({})
        for coordinator in coordinators:
            coordinator.hear("to vote")
        finite = endless + client.take()
        if turn in (64, 128, 256):
            sizes[turn * STEPS_A_TURN] = stored_bytes()

    seconds = []
    for _ in range(21):
        saved = state.copy()
        saved.cursors = {lane: state.cursors[lane] for lane in range(0, state.lanes, RANKS)}
        client.take()
        began = time.perf_counter()
        exchanges[0].collect(saved)
        dump_state(saved)
        seconds.append(time.perf_counter() - began)
        assert len(saved.cursors) == state.lanes
    print("| All 1,024 ranks | Requests | KB |\n|---|---|---|")
    for title, counts, steps in (
        ("A step of an endless stream", endless, STEPS_A_TURN),
        ("A step of a finite one", finite, STEPS_A_TURN),
        (f"One rank's `state_dict()`, in {1000 * statistics.median(seconds):.0f} ms", client.take(), 1),
    ):
        print(f"| {title} | {counts['requests'] / steps:,.0f} | {counts['bytes'] / steps / 1e3:,.0f} |")
    print("KB in the store, by step:", {step: round(nbytes / 1e3) for step, nbytes in sizes.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    corpus.build_all(ROOT / "org")
    for part in sys.argv[1:] or ("resize", "store"):
        {"resize": resize, "store": store}[part]()
