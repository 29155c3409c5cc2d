"""Drift and batch diversity beside datasets, and the Hub requests of an epoch. For docs/internals/order.md.

python benchmarks/fairness.py [--chart docs/internals/fairness.png]
"""

import argparse
import gzip
import json
import random
import warnings

from loopback import ROOT, Loopback

HUB = Loopback()

import corpus  # noqa: E402
import numpy as np  # noqa: E402
import peers  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402

DATA = ROOT / "org"
LOADERS = ["shardmark", "datasets"]
COLOURS = {"shardmark": "#1f6feb", "datasets": "#7d8590"}


def long_and_short(name, files):
    """Half of the files have rows of about 2,000 characters, and half of 100. All have about 1 MB of text."""
    folder = DATA / name
    for number in range(0 if folder.exists() else files):
        count, size = (500, 2000) if number < files // 2 else (10_000, 100)
        texts = [row["text"] for row in corpus.rows(count, size, number * 10_000)]
        folder.mkdir(parents=True, exist_ok=True)
        table = pa.table({"is_long": [size > 100] * count, "text": texts})
        pq.write_table(table, folder / f"part-{number:03d}.parquet", row_group_size=count // 4)
    return folder


def class_files(name, kind):
    folder = DATA / name
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(16):
        if kind == "parquet":
            pq.write_table(pa.table({"id": [number] * 3000}), folder / f"part-{number:02d}.parquet")
        else:
            with pa.CompressedOutputStream(folder / f"part-{number:02d}.jsonl.gz", "gzip") as file:
                file.write(b'{"id": %d}\n' % number * 3000)
    return folder


def large_streams(name, shapes):
    """A gzip file for each pair of a number of rows and their random bytes. Together they have over 64 MB."""
    folder = DATA / name
    folder.mkdir(parents=True, exist_ok=True)
    for number, (count, size) in enumerate(shapes):
        texts = (random.Random(f"{number} {row}").randbytes(size).hex() for row in range(count))
        lines = (json.dumps({"id": number, "is_long": count < 1000, "text": text}) + "\n" for text in texts)
        if not (path := folder / f"part-{number:02d}.jsonl.gz").exists():
            path.write_bytes(gzip.compress("".join(lines).encode(), 1))
    return folder


def batches(where, loader, buffer_size=1000, is_mapped=False):
    stream = peers.stream(where).map(dict, batched=True) if is_mapped else peers.stream(where)
    shuffled = stream.shuffle(seed=0, buffer_size=buffer_size)
    return StatefulDataLoader(shuffled, 32) if loader == "shardmark" else shuffled.iter(32)


def drift(folder, loader, is_mapped=False):
    """The long rows' share of the text in each tenth of the epoch, less their share of the whole."""
    shuffled = batches(folder, loader, is_mapped=is_mapped)
    rows = [(bool(long), len(text)) for each in shuffled for long, text in zip(each["is_long"], each["text"])]
    is_long, lengths = np.array(rows).T
    tenths = ((np.cumsum(lengths) - lengths / 2) * 10 / lengths.sum()).astype(int)
    return np.bincount(tenths, is_long * lengths) / np.bincount(tenths, lengths) - np.average(is_long, weights=lengths)


def diversity(folder, loader, buffer_size, is_mapped=False):
    return np.mean([len(np.unique(batch["id"])) for batch in batches(folder, loader, buffer_size, is_mapped)])


def requests(repo, workers):
    stream = StatefulIterableDataset(peers.stream(repo).shuffle(seed=0))
    HUB.set()
    sum(1 for _ in StatefulDataLoader(stream, 32, num_workers=workers))
    return HUB.set()["requests"]["file"]


def chart(drifts, classes, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(drifts) + 1, figsize=(12, 3.6), layout="constrained")
    for axis, (title, lines) in zip(axes, drifts.items()):
        for name, shares in lines.items():
            axis.plot(range(1, 11), shares, "o-", color=COLOURS[name], label=name)
        axis.set(
            title=title, xlabel="Tenth of the epoch", ylabel="Long rows' share, less the whole's", ylim=(-0.6, 0.6)
        )
    for number, name in enumerate(LOADERS):
        places = np.arange(len(classes)) + 0.27 * (number - 0.5)
        drawn = axes[-1].bar(places, [each[name] for each in classes.values()], 0.25, color=COLOURS[name])
        axes[-1].bar_label(drawn, fmt="%.1f", fontsize=8)
    axes[-1].set_xticks(range(len(classes)), [title.replace(", ", "\n") for title in classes])
    axes[-1].set_title("Classes in a batch of 32, of 16")
    axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chart", help="where to draw the chart")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    corpus.build_all(DATA)

    uneven = {f"{files} files": long_and_short(f"uneven-{files}", files) for files in (16, 160)}
    drifts = {title: {name: drift(each, name) for name in LOADERS} for title, each in uneven.items()}
    small_gzip, parquet = class_files("classes-gzip", "jsonl.gz"), class_files("classes-groups", "parquet")
    sorted_data = {"gzip, buffer 1,000": (small_gzip, 1000), "parquet, buffer 100,000": (parquet, 100_000)}
    classes = {
        title: {name: diversity(folder, name, size) for name in LOADERS}
        for title, (folder, size) in sorted_data.items()
    }
    print(f"| Measure | {' | '.join(LOADERS)} |\n|---|---|---|")
    for title, lines in drifts.items():
        print(f"| Worst tenth, {title} | {' | '.join(f'{np.abs(each).max():.3f}' for each in lines.values())} |")
    for title, counts in classes.items():
        print(f"| Classes in a batch, {title} | {' | '.join(f'{each:.1f}' for each in counts.values())} |")
    tenfold = large_streams("large-tenfold", [(500, 20_000), (5000, 2000)] * 4)
    one_class_each = large_streams("large-classes", [(2000, 2500)] * 16)
    for title, is_mapped in {"large gzip files": False, "the same after a batched map": True}.items():
        worst = (np.abs(drift(tenfold, name, is_mapped)).max() for name in LOADERS)
        print(f"| Worst tenth, {title} | {' | '.join(f'{each:.3f}' for each in worst)} |")
        counts = (diversity(one_class_each, name, 1000, is_mapped) for name in LOADERS)
        print(f"| Classes in a batch, {title} | {' | '.join(f'{each:.1f}' for each in counts)} |")
    for name in ("parquet", "zstd", "uneven-16", "uneven-160"):
        for workers in (0, 2):
            counts = requests(f"org/{name}", workers)
            print(f"| File requests in an epoch, {name}, {workers} workers | {counts} | |")
    if args.chart:
        chart(drifts, classes, args.chart)


if __name__ == "__main__":
    main()
