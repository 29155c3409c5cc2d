"""Throughput, resume time and memory, beside the peers, in one run. Prints the tables of docs/performance.md.

python benchmarks/speed.py [--repeats 3] [--only TEXT] [--chart docs/performance.png] [--against COMMIT]
"""

import argparse
import importlib
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import threading
import time
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import islice, product

from loopback import ROOT, Loopback, in_child

HUB = Loopback() if __name__ == "__main__" else None  # Grain's workers import this file again

import corpus  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402
import shapes  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

DATA = ROOT / "org"
PARQUET = DATA / "speed-parquet"
SECONDS = 3  # of the steady rate, at least
FORMATS = {"parquet": "parquet", "zstd": "zstd JSON Lines", "gzip": "gzip JSON Lines"}
MORE_ROWS = {"hub": "parquet, loopback Hub with 50 ms", "images": "image shards", "decoded": "image shards, decoded"}
OTHERS = {"litdata": "LitData", "grain": "Grain", "zephon": "Zephon", "webdataset": "webdataset"}
TOKENIZERS = {"GPT-2": "openai-community/gpt2", "Llama 3": "HuggingFaceTB/SmolLM3-3B"}  # which has Llama 3's


def size_of(batch):
    return batch if isinstance(batch, int) else len(batch["id"]) if "id" in batch else batch["input_ids"].numel()


def rate(make, *args, buffer=peers.BUFFER):
    """The seconds to the first batch, and the steady rate: over whole buffers, from when three are out."""
    loader = make(*args)
    began = time.perf_counter()
    sizes = map(size_of, loader)
    total = next(sizes)
    first = time.perf_counter() - began
    while total < 3 * buffer:
        total += next(sizes)
    total, goal, began = 0, buffer, time.perf_counter()
    for size in sizes:
        total += size
        if total >= goal:
            if time.perf_counter() - began > SECONDS:
                break
            goal += buffer
    return {"": total / (time.perf_counter() - began), " first": 1000 * first}


def from_hub(name, workers):
    HUB.set(latency=0)
    loader = getattr(peers, name)("org/speed-parquet", workers)
    HUB.set(latency=0.05)
    return rate(lambda: loader)


def first_batch(steps):
    """Milliseconds, from a state after so many steps."""
    state = in_child(state_at, steps)
    loader = peers.shardmark(PARQUET, 0)
    began = time.perf_counter()
    loader.load_state_dict(state)
    next(iter(loader))
    return {"": 1000 * (time.perf_counter() - began)}


def state_at(steps):
    loader = peers.shardmark(PARQUET, 0)
    sum(1 for _ in islice(loader, steps))
    return loader.state_dict()


def share_of_time(method):
    """The part of a run that goes to one call after every step. Two whole runs differ by more than that."""
    loader, spent = peers.shardmark(PARQUET, 0), 0
    began = time.perf_counter()
    for _ in islice(loader, 4000):
        spent -= time.perf_counter()
        getattr(loader, method)()
        spent += time.perf_counter()
    return {"": 100 * spent / (time.perf_counter() - began)}


def peak_memory(make, *args):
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


def memory(name):
    return {"": peak_memory(lambda: islice(getattr(peers, name)(PARQUET, 0), 2000))}


def tokens(name, make, *args):
    """Within one pass over text in which no line repeats. A buffer here is what two batched maps make at a time."""
    wanted = ["tokenizer*", "config.json", "vocab.*", "merges.txt"]
    tokenizer = AutoTokenizer.from_pretrained(snapshot_download(name, endpoint=HUB.real_hub, allow_patterns=wanted))
    return rate(make, DATA / "distinct", tokenizer, *args, buffer=1_600_000)


def cases():
    """Each gives some figures, by the ending of their names."""
    found = {}
    for kind in FORMATS:
        names = ["shardmark", "torchdata", *(["litdata", "grain"] if kind == "parquet" else []), "zephon"]
        for name, workers in [*product(names, (0, 2)), ("bare", 0)]:
            found[f"{kind} {name} {workers}"] = partial(rate, getattr(peers, name), DATA / f"speed-{kind}", workers)
    for name, workers in product(("shardmark", "torchdata"), (0, 2)):
        found[f"hub {name} {workers}"] = partial(from_hub, name, workers)
        found[f"map {name} {workers}"] = partial(rate, peers.mapped, name, PARQUET, workers)
    for name, workers, decodes in product(("shardmark", "torchdata", "webdataset"), (0, 2), (False, True)):
        arguments = peers.images, name, DATA / "speed-images", workers, decodes
        found[f"{'decoded' if decodes else 'images'} {name} {workers}"] = partial(
            rate, *arguments, buffer=peers.IMAGE_BUFFER
        )
    for (label, tokenizer), name in product(TOKENIZERS.items(), ("shardmark", "torchdata")):
        for encoder, fast in (("fastokens", True), ("own", False)):
            found[f"{label} {name} {encoder}"] = partial(tokens, tokenizer, getattr(peers, f"{name}_packed"), fast)
    found |= {f"memory {name}": partial(memory, name) for name in ("shardmark", "torchdata")}
    for workers in 0, 2:  # the corpora above have few files
        found[f"168 zstd files shardmark {workers}"] = partial(rate, peers.shardmark, DATA / "speed-many", workers)
        found[f"batched map shardmark {workers}"] = partial(rate, peers.mapped_in_batches, PARQUET, workers)
    found["memory after a batched map"] = partial(memory, "mapped_in_batches")
    found["resume shardmark"] = partial(first_batch, 20_000)
    return found | {method: partial(share_of_time, method) for method in ("state_dict", "provenance")}


def unpack(commit):
    """The source of another commit."""
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT.parent.parent, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(ROOT / "commits" / commit, filter="data")
    return ROOT / "commits" / commit / "src"


def with_source(folder, case):
    """Run a case with the shardmark in this folder. Call it in a child."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "shardmark"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    importlib.reload(peers)
    assert sys.modules["shardmark"].__file__.startswith(str(folder))
    return case()


def compare_commits(cases, commit, repeats):
    """Our own cases alone, on this tree and on another commit in turn."""
    folders = ROOT.parent.parent / "src", unpack(commit)
    print(f"| Case | This tree | {commit} | Ratio |\n|---|---|---|---|")
    for name, case in cases.items():
        if not any(peer in name for peer in ("torchdata", "bare", *OTHERS)):
            samples = {folder: [] for folder in folders}
            for number in range(repeats):
                for folder in folders[:: (-1) ** number]:  # each goes first in turn, since that pays for fresh memory
                    samples[folder].append(in_child(with_source, folder, case)[""])
            ours, theirs = map(statistics.median, samples.values())
            print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f}x |", flush=True)


def report(samples):
    def best(*prefixes):
        keys = (
            key
            for key in samples
            if key.startswith(prefixes) and key.endswith("first") == prefixes[0].endswith("first")
        )
        return max(keys, key=lambda key: statistics.median(samples[key]))

    def shown(key):
        values = samples[key]
        unit, scale = next(
            (u, s) for u, s in (("M", 1e6), ("k", 1e3), ("", 1)) if statistics.median(values) >= s or s == 1
        )
        return "{:.3g}{u} ({:.3g}-{:.3g})".format(*(f(values) / scale for f in (statistics.median, min, max)), u=unit)

    def compare(title, ours, theirs):
        with suppress(ValueError):  # left out by --only
            ours, theirs = best(ours), best(theirs)
            ratio = statistics.median(samples[ours]) / statistics.median(samples[theirs])
            print(f"| {title} | {shown(ours)} | {shown(theirs)} | {ratio:.2f}x |")

    print("| Measure | shardmark | Against | Ratio |\n|---|---|---|---|")
    compare("Shuffled parquet rows/s, no workers", "parquet shardmark 0", "parquet torchdata 0")
    compare("The same with 2 workers", "parquet shardmark 2", "parquet torchdata 2")
    for kind, title in FORMATS.items():
        compare(f"Our best on {title}, against one thread that only decodes", f"{kind} shardmark", f"{kind} bare")
    compare("Rows/s with the user's `map` and collator, no workers", "map shardmark 0", "map torchdata 0")
    compare("The same with 2 workers", "map shardmark 2", "map torchdata 2")
    for label in TOKENIZERS:
        compare(f"Packed {label} tokens/s", f"{label} shardmark fastokens", f"{label} torchdata own")
        compare("The same, both with fastokens", f"{label} shardmark fastokens", f"{label} torchdata fastokens")
        compare("The same, both with the tokenizer itself", f"{label} shardmark own", f"{label} torchdata own")
    for kind, title in (FORMATS | {"hub": "the loopback Hub"}).items():
        compare(f"First batch (ms), {title}", f"{kind} shardmark 0 first", f"{kind} torchdata 0 first")
    compare(
        "First batch after 20,000 steps and a resume (ms), against a fresh start", "resume", "parquet shardmark 0 first"
    )
    compare("Peak memory above the start (MB)", "memory shardmark", "memory torchdata")
    for method in filter(samples.get, ("state_dict", "provenance")):
        print(f"| `{method}()` after every step (% of the time) | {shown(method)} | | |")

    names = {"shardmark": "shardmark", "torchdata": "datasets + torchdata"} | OTHERS
    print(f"\n| Best rows/s | {' | '.join(names.values())} | Ratio to the fastest peer |")
    print("|---" * (len(names) + 2) + "|")
    bars = {}
    for kind, title in (FORMATS | MORE_ROWS).items():
        keys = {name: best(f"{kind} {name}") for name in names if any(k.startswith(f"{kind} {name}") for k in samples)}
        if len(keys) > 1 and "shardmark" in keys:
            bars[title] = {names[name]: statistics.median(samples[key]) for name, key in keys.items()}
            ours, *others = bars[title].values()
            cells = (shown(keys[name]) if name in keys else "" for name in names)
            print(f"| {title} | {' | '.join(cells)} | {ours / max(others):.2f}x |")
    return bars


def chart(bars, path):
    import matplotlib.pyplot as plt

    heights = [len(rates) + 1 for rates in bars.values()]
    figure, axes = plt.subplots(len(bars), figsize=(7, 7), height_ratios=heights, layout="constrained")
    for axis, (title, rates) in zip(axes, bars.items()):
        drawn = axis.barh(list(rates), [each / 1000 for each in rates.values()], color=["#1f6feb", *["#9aa4b0"] * 4])
        axis.bar_label(drawn, fmt="%.1fk", padding=3)
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.set(xticks=[], xlim=(0, max(rates.values()) / 900))
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Shuffled rows a second on two cores, each at its best setting")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="only the cases whose names hold one of these")
    parser.add_argument("--chart", help="where to draw the chart")
    parser.add_argument("--against", metavar="COMMIT", help="compare with that commit, and not with the peers")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for shape in shapes.SPEED_SHAPES:
        in_child(shapes.build, DATA, shape)
    in_child(corpus.build_distinct, DATA / "distinct")
    corpus.repeated(DATA / "speed-many", DATA / "speed-zstd" / "chunk0", 8)
    chosen = {name: case for name, case in cases().items() if any(text in name for text in args.only)}
    if args.against:
        compare_commits(chosen, args.against, args.repeats)
        return
    samples = defaultdict(list)
    for _ in range(args.repeats):  # in rounds, so that a slow minute of the machine hits every case alike
        for name, case in chosen.items():
            figures = in_child(case)
            for ending, figure in figures.items():
                samples[name + ending].append(figure)
            print(f"{name}: {', '.join(f'{each:,.1f}' for each in figures.values())}", file=sys.stderr, flush=True)
    (ROOT / "speed.json").write_text(json.dumps(samples))
    print(f"{os.cpu_count()} cores; the median of {args.repeats} runs, with the lowest and highest.\n")
    bars = report(dict(samples))
    if args.chart:
        chart(bars, args.chart)


if __name__ == "__main__":
    main()
