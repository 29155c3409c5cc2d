"""Memory against the size of the data, the cost of latency, and what a late resume costs.

python benchmarks/limits.py [--only memory group latency fetched compressed]
"""

import argparse
import statistics
import time
import warnings
from itertools import islice

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import corpus  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
import zstandard  # noqa: E402
from isal import igzip  # noqa: E402
from measuring import peak_memory, rate  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402
from shardmark.storage.compression import CODECS  # noqa: E402

DATA = ROOT / "org"


def loader(where, lanes=None, buffer=1000, batch_size=32):
    return StatefulDataLoader(StatefulIterableDataset(peers.stream(where), lanes=lanes).shuffle(0, buffer), batch_size)


def memory():
    """Whole epochs. Parquet fills every lane's places at both sizes, and zstd only at the larger."""
    baseline = psutil.Process().memory_info().rss / 1e6
    for kind, files in (("parquet", DATA / "parquet"), ("zstd", DATA / "zstd")):
        small, large = (corpus.repeated(DATA / f"{kind}-x{n}", files, n) for n in (4, 40))
        first, second = (baseline + in_child(peak_memory, loader, folder) for folder in (small, large))
        print(f"Peak RSS, {kind}: {first:.0f} MB on 400k rows, {second:.0f} MB on 4M ({second / first:.2f}x)")


def one_group():
    path = DATA / "one-group" / "part-000.parquet"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        table = pa.Table.from_pylist(list(corpus.rows(300_000, 3400)))
        pq.write_table(table, path, row_group_size=len(table))
    return pq.read_metadata(path).row_group(0).total_byte_size


def group():
    size = in_child(one_group)
    for label, where in (("local", DATA / "one-group"), ("loopback Hub", "org/one-group")):
        peak = in_child(peak_memory, loader, where)
        print(f"A row group of {size / 1e6:.0f} MB, {label}: {peak:.0f} MB above the start")


def latency():
    for name in ("parquet", "zstd"):
        rates = {0: [], 0.05: []}
        for seconds in [*rates] * 5:
            HUB.set(latency=seconds)
            rates[seconds].append(in_child(rate, peers.shardmark, f"org/{name}", 2)["rate"])
        HUB.set(latency=0)
        quick, slow = map(statistics.median, rates.values())
        print(f"Two workers, {name}: {quick:,.0f} rows/s, and {slow:,.0f} with 50 ms a request ({slow / quick:.0%})")


def state_after(make, steps):
    first = make()
    sum(1 for _ in islice(first, steps))
    return first.state_dict()


def fetched():
    def megabytes(make, state):
        resumed = make()
        resumed.load_state_dict(state) if state else None
        HUB.set()
        sum(1 for _ in islice(resumed, 16))
        return HUB.set()["bytes"]["file"] / 1e6

    ours, theirs = lambda: loader("org/parquet", 1), lambda: peers.torchdata("org/parquet", 0, 1000)
    fresh, late = (in_child(megabytes, ours, state) for state in (None, in_child(state_after, ours, 2500)))
    peer = in_child(megabytes, theirs, in_child(state_after, theirs, 2500))
    print(f"16 batches fetch {fresh:.1f} MB fresh, {late:.1f} MB at 80%, and {peer:.1f} MB with datasets and torchdata")


def compressed():
    """One file of 300 MB or more: the members of the corpus, several times over."""

    def resume(make, state):
        resumed = make()
        began = time.perf_counter()
        resumed.load_state_dict(state)
        assert sum(1 for _ in islice(resumed, peers.LANES)) == peers.LANES  # a batch of each
        return time.perf_counter() - began

    def decompress(opener, path):
        began = time.perf_counter()
        with opener(path) as stream:
            while stream.read(1 << 17):
                pass
        return time.perf_counter() - began

    def open_zstd(path):
        return zstandard.ZstdDecompressor().stream_reader(path.open("rb"), read_across_frames=True)

    for name, suffix, copies, opener in (("zstd", "zst", 4, open_zstd), ("gzip", "gz", 3, igzip.open)):
        path = DATA / f"long-{name}" / f"part-000.jsonl.{suffix}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"".join(file.read_bytes() for file in sorted((DATA / name).iterdir())) * copies)

        def make(folder=path.parent):
            return loader(folder)

        state = in_child(state_after, make, copies * 3125 - 20)
        runs = (resume, make, state), (decompress, opener, path), (decompress, CODECS[name], path)
        rounds = [[in_child(*run) for run in runs] for _ in range(5)]
        ours, fastest, own = map(statistics.median, zip(*rounds))
        print(
            f"End of {path.stat().st_size / 1e6:.0f} MB of {name}: resume {ours:.2f} s, "
            f"the fastest decompressor alone {fastest:.2f} s, the one that we use {own:.2f} s"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, group, latency, fetched, compressed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", default=parts, choices=parts)
    chosen = parser.parse_args().only
    warnings.simplefilter("ignore")
    in_child(corpus.build_all, DATA)
    for part in chosen:
        parts[part]()
