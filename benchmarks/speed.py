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
from contextlib import suppress
from functools import partial
from itertools import islice

from loopback import ROOT, Loopback, in_child

HUB = Loopback() if __name__ == "__main__" else None  # Grain's workers import this file again

import corpus  # noqa: E402
import peers  # noqa: E402
import psutil  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

DATA = ROOT / "org"
SECONDS = 6  # after which a slow pipeline is stopped
FORMATS = {
    "parquet": "parquet",
    "zstd": "zstd JSON Lines",
    "gzip": "gzip JSON Lines",
    "short": "parquet, 200-byte rows",
}
OTHERS = {"litdata": "LitData", "grain": "Grain", "zephon": "Zephon"}


def rate(make, *args):
    """Rows or tokens a second, from ``iter()`` on. A pipeline that is stopped early gets its second half's rate."""
    batches = make(*args)
    total, half, began = 0, None, time.perf_counter()
    for batch in batches:
        total += batch if isinstance(batch, int) else len(batch["id"]) if "id" in batch else batch["input_ids"].numel()
        now = time.perf_counter()
        if half and now - half[0] > SECONDS / 2:
            return (total - half[1]) / (now - half[0])
        if not half and now - began > SECONDS / 2:
            half = now, total
    return total / (time.perf_counter() - began)


def first_batch(folder, steps):
    """Milliseconds, from a state after so many steps."""
    state = in_child(state_at, folder, steps) if steps else None
    loader = peers.shardmark(folder, 0)
    began = time.perf_counter()
    loader.load_state_dict(state) if state else None
    next(batches := iter(loader))
    seconds = time.perf_counter() - began
    batches.close()
    return 1000 * seconds


def state_at(folder, steps):
    loader = peers.shardmark(folder, 0)
    sum(1 for _ in islice(loader, steps))
    return loader.state_dict()


def share_of_time(method):
    """The part of a run that goes to one call after every step. Two whole runs differ by more than that."""
    loader, spent = peers.shardmark(DATA / "parquet", 0), 0
    began = time.perf_counter()
    for _ in loader:
        spent -= time.perf_counter()
        getattr(loader, method)()
        spent += time.perf_counter()
    return 100 * spent / (time.perf_counter() - began)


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


def classes(name):
    batches = getattr(peers, name)(DATA / "classes", 0, 1000)
    return statistics.mean(len(set(batch["id"].tolist())) for batch in batches)


def tokens(name, make, *args):
    wanted = ["tokenizer*", "config.json", "vocab.*", "merges.txt"]
    tokenizer = AutoTokenizer.from_pretrained(snapshot_download(name, endpoint=HUB.real_hub, allow_patterns=wanted))
    return rate(make, DATA / "parquet", tokenizer, *args)


def without_fastokens(*args):
    sys.modules["fastokens"] = None
    return tokens(*args)


def cases():
    found = {}
    for kind in [*FORMATS, "hub"]:
        where = "org/parquet" if kind == "hub" else DATA / kind
        others = [] if kind == "hub" else list(OTHERS) if kind in ("parquet", "short") else ["zephon"]
        for name in ("shardmark", "torchdata", *others):
            # A peer's second setting is tried on the main corpus; where it is far slower there, only there.
            settings = (0, 2) if kind == "parquet" or name in ("shardmark", "torchdata", "grain") else (0,)
            found |= {f"{kind} {name} {w}": partial(rate, getattr(peers, name), where, w) for w in settings}
    found["parquet arrow"] = partial(rate, peers.arrow, DATA / "parquet", 0)
    for label, name in (("gpt2", "openai-community/gpt2"), ("smol", "HuggingFaceTB/SmolLM2-135M-Instruct")):
        found |= {
            f"{label} {who}": partial(tokens, name, getattr(peers, f"{who}_packed"))
            for who in ("shardmark", "torchdata")
        }
    found["slow shardmark"] = partial(without_fastokens, "openai-community/gpt2", peers.shardmark_packed)
    found["slow bare"] = partial(tokens, "openai-community/gpt2", peers.bare_tokenizer)
    for name in ("shardmark", "torchdata"):
        found |= {f"map {name} {w}": partial(rate, peers.mapped, name, DATA / "parquet", w) for w in (0, 2)}
        found[f"classes {name}"] = partial(classes, name)
    found["memory shardmark"] = partial(peak_memory, peers.shardmark, DATA / "parquet", 0)
    found["memory torchdata"] = partial(peak_memory, peers.torchdata, DATA / "parquet", 0, 8 * peers.BUFFER)
    for name, steps in (("parquet", 2812), ("tenfold", 28_125)):
        found[f"fresh {name}"] = partial(first_batch, DATA / name, 0)
        found[f"late {name}"] = partial(first_batch, DATA / name, steps)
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
        if not any(peer in name for peer in ("torchdata", "arrow", "bare", *OTHERS)):
            samples = {folder: [] for folder in folders}
            for number in range(repeats):
                for folder in folders[:: (-1) ** number]:  # each goes first in turn, since that pays for fresh memory
                    samples[folder].append(in_child(with_source, folder, case))
            ours, theirs = map(statistics.median, samples.values())
            print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f}x |", flush=True)


def report(samples):
    def best(*prefixes):
        return max(
            (key for key in samples if key.startswith(prefixes)), key=lambda key: statistics.median(samples[key])
        )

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
    compare("Shuffled rows/s, no workers", "parquet shardmark 0", "parquet torchdata 0")
    compare("Shuffled rows/s, 2 workers", "parquet shardmark 2", "parquet torchdata 2")
    compare("Our best rows/s, against pyarrow alone", "parquet shardmark", "parquet arrow")
    compare("Packed GPT-2 tokens/s", "gpt2 shardmark", "gpt2 torchdata")
    compare("Packed SmolLM2 tokens/s", "smol shardmark", "smol torchdata")
    compare("Packed GPT-2 tokens/s without fastokens, against the bare tokenizer", "slow shardmark", "slow bare")
    compare("Rows/s with the user's `map` and collator, no workers", "map shardmark 0", "map torchdata 0")
    compare("Rows/s with the user's `map` and collator, 2 workers", "map shardmark 2", "map torchdata 2")
    compare("First batch after a resume at 90% (ms), against a fresh start", "late parquet", "fresh parquet")
    compare("The same at ten times the data", "late tenfold", "fresh tenfold")
    compare("Peak memory above the start (MB), 80,000 rows buffered", "memory shardmark", "memory torchdata")
    compare("Classes in a batch of 32, of 16 sorted ones", "classes shardmark", "classes torchdata")
    for method in filter(samples.get, ("state_dict", "provenance")):
        print(f"| `{method}()` after every step (% of the time) | {shown(method)} | | |")

    names = {"shardmark": "shardmark", "torchdata": "datasets + torchdata"} | OTHERS
    print(f"\n| Best rows/s | {' | '.join(names.values())} | Ratio to the fastest peer |")
    print("|---" * (len(names) + 2) + "|")
    bars = {}
    for kind, title in (FORMATS | {"hub": "parquet, loopback Hub"}).items():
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
        axis.bar_label(drawn, fmt="%.0fk", padding=3)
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
    in_child(corpus.build_all, DATA)
    chosen = {name: case for name, case in cases().items() if any(text in name for text in args.only)}
    if args.against:
        compare_commits(chosen, args.against, args.repeats)
        return
    samples = {name: [] for name in chosen}
    for _ in range(args.repeats):  # in rounds, so that a slow minute of the machine hits every case alike
        for name, case in chosen.items():
            samples[name].append(in_child(case))
            print(f"{name}: {samples[name][-1]:,.1f}", file=sys.stderr, flush=True)
    (ROOT / "speed.json").write_text(json.dumps(samples))
    print(f"{os.cpu_count()} cores; the median of {args.repeats} runs, with the lowest and highest.\n")
    bars = report(samples)
    if args.chart:
        chart(bars, args.chart)


if __name__ == "__main__":
    main()
