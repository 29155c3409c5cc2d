"""Rates, resumes and memory on many shapes of data, beside the peers. Prints the tables of the performance page.

python benchmarks/speed.py [--repeats 3] [--only TEXT] [--chart FILE] [--against COMMIT]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from collections import defaultdict
from functools import partial
from itertools import islice, product
from unittest.mock import Mock, patch

from loopback import ROOT, Loopback, in_child

HUB = Loopback() if __name__ == "__main__" else None  # Grain's workers import this file again

import corpus  # noqa: E402
import peers  # noqa: E402
import shapes  # noqa: E402
import speed_report  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402
from measuring import peak_memory, rate, unpack, with_source  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

from shardmark import timing  # noqa: E402

DATA = ROOT / "org"
PARQUET = DATA / "parquet-100MB"
TOKENIZERS = {"GPT-2": "openai-community/gpt2", "Llama 3": "HuggingFaceTB/SmolLM3-3B"}  # which has Llama 3's
SLOWER_PEERS = {"parquet-100MB": ["litdata", "grain", "zephon"]}
"""These prepare each corpus first, so they run on one shape. Zephon would decompress all of a compressed one."""
STEPS_BEFORE_A_RESUME = 3000


def rate_on(where, loader, workers):
    """``where`` is a folder, or the name of a repo on the loopback Hub."""
    is_tar = "tar" in str(where).rpartition("/")[2]
    HUB.set(latency=0)
    batches = peers.images(loader, where, workers) if is_tar else getattr(peers, loader)(where, workers)
    HUB.set(latency=0.05)
    return rate(lambda: batches, buffer=peers.IMAGE_BUFFER if is_tar else peers.BUFFER)


def packed_rate(name, loader, fast):
    """Within one pass over text in which no line repeats. A buffer here is what two batched maps make at a time."""
    wanted = ["tokenizer*", "config.json", "vocab.*", "merges.txt"]
    tokenizer = AutoTokenizer.from_pretrained(snapshot_download(name, endpoint=HUB.real_hub, allow_patterns=wanted))
    return rate(getattr(peers, f"{loader}_packed"), DATA / "distinct", tokenizer, fast, buffer=1_600_000)


def resume(loader, ranks):
    """What the first rank fetches and waits for up to its first batch."""

    def state_after_some_steps():
        batches = make()
        sum(1 for _ in islice(batches, STEPS_BEFORE_A_RESUME))
        return batches.state_dict()

    with tempfile.TemporaryDirectory() as cache:
        make = partial(peers.first_rank, loader, "org/hub-many-gzip", ranks, cache)
        HUB.set(latency=0)
        state, batches = in_child(state_after_some_steps), make()
        HUB.set(latency=0.05)
        began = time.perf_counter()
        batches.load_state_dict(state)
        next(iter(batches))
        return {"seconds": time.perf_counter() - began, "MB": HUB.set()["bytes"].total() / 1e6}


def memory(loader):
    return {"MB": peak_memory(lambda: islice(getattr(peers, loader)(PARQUET, 0), 2000))}


def share_of_time(method):
    """The part of a loop that goes to one call after every step. Two whole loops differ by more than that."""
    loader, spent = peers.shardmark(PARQUET, 0), 0
    began = time.perf_counter()
    for _ in islice(loader, 4000):
        spent -= time.perf_counter()
        getattr(loader, method)()
        spent += time.perf_counter()
    return {"%": 100 * spent / (time.perf_counter() - began)}


def cost_of_profile():
    """On the cheapest rows: how often a loop switches its clock, times what a switch costs in a loop of its own."""
    batches = iter(peers.shardmark(DATA / "parquet-short-rows", 0))

    def take_some():
        sum(1 for _ in islice(batches, 10_000))

    def switch_twice():
        with timing.step(timing.DECODING):
            pass

    take_some()
    seconds = timeit.timeit(take_some, number=1)
    with timing.Clock().running(timing.OTHER):
        seconds_a_switch = timeit.timeit(switch_twice, number=100_000) / 200_000
    with patch.object(timing, "perf_counter", Mock(side_effect=time.perf_counter)) as clock:
        take_some()
    return {"%": 100 * clock.call_count * seconds_a_switch / seconds}


def cases(commit):
    """By subject, loader and setting, a function that gives some figures."""
    found, earlier = {}, unpack(commit)
    for shape in shapes.SPEED_SHAPES:
        is_tar = shape.startswith("tar")
        for loader, workers in product(["shardmark", "webdataset" if is_tar else "torchdata"], (0, 2)):
            found[shape, loader, workers] = partial(rate_on, DATA / shape, loader, workers)
        for loader in SLOWER_PEERS.get(shape, []):
            found[shape, loader, 2] = partial(rate_on, DATA / shape, loader, 2)
        if not is_tar:
            found[shape, "bare", 0] = partial(rate_on, DATA / shape, "bare", 0)
            found[shape, "earlier", 0] = partial(with_source, earlier, found[shape, "shardmark", 0])
    for shape, loader in product(shapes.HUB_SHAPES, ("shardmark", "torchdata")):
        found[shape, loader, 0] = partial(rate_on, f"org/{shape}", loader, 0)
    for (label, name), loader, fast in product(TOKENIZERS.items(), ("shardmark", "torchdata"), (True, False)):
        found[label, loader, "fastokens" if fast else "its own"] = partial(packed_rate, name, loader, fast)
    for ranks, loader in product((1, 64), ("shardmark", "cached", "torchdata")):
        found["resume", loader, ranks] = partial(resume, loader, ranks)
    for loader in "shardmark", "torchdata":
        found["memory", loader, 0] = partial(memory, loader)
    for method in "state_dict", "provenance":
        found[method, "shardmark", 0] = partial(share_of_time, method)
    found["profile", "shardmark", 0] = cost_of_profile
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="only the subjects whose names hold one of these")
    parser.add_argument("--chart", help="where to draw the chart")
    parser.add_argument("--against", metavar="COMMIT", default="17068e9", help="the earlier commit to compare with")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for shape in *shapes.SPEED_SHAPES, *shapes.HUB_SHAPES, *shapes.RESUME_SHAPES:
        in_child(shapes.build, DATA, shape)
    in_child(corpus.build_distinct, DATA / "distinct")
    chosen = {key: case for key, case in cases(args.against).items() if any(text in key[0] for text in args.only)}
    samples = defaultdict(list)
    for _ in range(args.repeats):  # in rounds, so that a slow minute of the machine hits every case alike
        for key, case in chosen.items():
            try:
                figures = in_child(case)
            except EOFError:  # the child has printed why
                print(*key, "FAILED", flush=True)
                continue
            samples[key].append(figures)
            print(*key, {name: round(value, 1) for name, value in figures.items()}, file=sys.stderr, flush=True)
    (ROOT / "speed.json").write_text(json.dumps(list(samples.items())))
    medians = {
        key: {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
        for key, rounds in samples.items()
    }
    print(f"{os.cpu_count()} cores; the median of {args.repeats} rounds.")
    speed_report.print_tables(medians, args.against)
    if args.chart:
        speed_report.draw(medians, args.chart)


if __name__ == "__main__":
    main()
