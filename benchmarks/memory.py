"""Peak memory on inputs that strain it, beside what explain() expects.

python benchmarks/memory.py [--only NAME ...]
"""

import argparse
import json
import os
import re
import resource
import time
import warnings
from itertools import islice

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import corpus  # noqa: E402
import numpy as np  # noqa: E402
import peers  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
import shapes  # noqa: E402
import zstandard  # noqa: E402
from datasets import Features, Value, load_dataset  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402
from measuring import peak_memory  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix  # noqa: E402

DATA = ROOT / "org"


def build():
    corpus.build_all(DATA)
    corpus.build(DATA / "short", count=1_000_000, size=200)
    corpus.build(DATA / "little", count=400, files=2)
    corpus.repeated(DATA / "zstd-x40", DATA / "zstd", 40)
    corpus.repeated(DATA / "wide-x8", corpus.build(DATA / "wide", count=1200, size=200_000, files=1, group=600), 8)
    corpus.build(DATA / "books", "jsonl", count=640, size=400_000)
    corpus.repeated(DATA / "books-x16", DATA / "books", 16)
    (DATA / "one-book").mkdir(exist_ok=True)
    text = next(corpus.rows(1, 16_000_000))["text"][:8_000_000]
    (DATA / "one-book" / "part-000.jsonl").write_text(json.dumps({"text": text}) + "\n")
    shapes.build(DATA, "image-shards")
    for name in ("dictionary", "blank", "numbers"):
        (DATA / name).mkdir(exist_ok=True)
    texts = pa.array([row["text"] for row in corpus.rows(100, 3000)])
    picks = np.random.default_rng(0).integers(0, 100, 1_000_000)
    table = pa.table({"text": pa.DictionaryArray.from_arrays(picks, texts)})
    pq.write_table(table, DATA / "dictionary" / "part-000.parquet", store_schema=False)
    pq.write_table(pa.table({"id": np.arange(30_000_000)}), DATA / "numbers" / "part-000.parquet")
    (DATA / "blank" / "part-000.jsonl.zst").write_bytes(zstandard.compress(b"\n" * (16 << 20)))


def shuffled(name, buffer_size=1000):
    return StatefulIterableDataset(peers.stream(DATA / name)).shuffle(0, buffer_size)


def mixture(name, count, buffer_size=1000, then=lambda source: source):
    stream = peers.stream(DATA / name)
    sources = {str(n): then(StatefulIterableDataset(stream).shuffle(n, buffer_size)) for n in range(count)}
    return mix(sources, dict.fromkeys(sources, 1))


def gpt2():
    files = ["tokenizer*.json", "config.json", "vocab.*", "merges.txt"]
    folder = snapshot_download("openai-community/gpt2", endpoint=HUB.real_hub, allow_patterns=files)
    return AutoTokenizer.from_pretrained(folder)


def tokenized():
    tokenizer = gpt2()
    return mixture("little", 100, then=lambda source: source.tokenize(tokenizer))


def unshuffled(name):
    return StatefulIterableDataset(peers.stream(DATA / name), lanes=8)


def as_bytes(row):
    return {"input_ids": list(row["text"].encode())}


def long_sequences(name):
    return shuffled(name).tokenize(gpt2()).pack(131072, "whole", labels=True, position_ids=True)


def images():
    files = sorted(map(str, (DATA / "image-shards").rglob("*.tar")))
    stream = load_dataset("webdataset", data_files=files, split="train", streaming=True)
    return StatefulIterableDataset(stream.decode(False)).shuffle(0, 100)


def blank():
    options = {"split": "train", "streaming": True, "features": Features({"text": Value("string")})}
    return StatefulIterableDataset(load_dataset("json", data_files=peers.files(DATA / "blank"), **options)).shuffle()


CASES = {  # the recipe, the steps to take, and the MB of rows that its buffers ask for
    "parquet": (lambda: shuffled("parquet", 10_000), None, 270),
    "parquet-3GB": (lambda: shuffled("tenfold"), 10_000, 27),
    "zstd-160-files": (lambda: shuffled("zstd-x40"), 5000, 27),
    "short-rows": (lambda: shuffled("short"), None, 2),
    "numbers": (lambda: shuffled("numbers"), 50_000, 0),
    "200KB-rows": (lambda: shuffled("wide-x8", 20), None, 32),
    "images": (images, 500, 80),
    "100-tokenized": (tokenized, 300, 136),
    "15-parquet": (lambda: mixture("parquet", 15, 100), 3000, 41),
    "100-parquet": (lambda: mixture("parquet", 100, 100), 3000, 272),
    "128k-sequences": (lambda: long_sequences("tenfold"), 20, 295),
    "128k-of-short-rows": (lambda: long_sequences("short").repeat(None), 20, 270),
    "books": (lambda: unshuffled("books").tokenize(gpt2()).pack(2048), 500, 0),
    "books-mapped": (lambda: unshuffled("books").map(as_bytes).pack(2048, eos_token_id=0), 500, 0),
    "books-shuffled": (lambda: shuffled("books").tokenize(gpt2()).pack(2048), 500, 256),
    "4GB-of-books-shuffled": (lambda: shuffled("books-x16").tokenize(gpt2()).pack(2048), 500, 400),
    "one-8MB-book": (lambda: unshuffled("one-book").repeat(None).tokenize(gpt2()).pack(2048), 500, 0),
    "remote-parquet": (lambda: StatefulIterableDataset(peers.stream("org/tenfold")).shuffle(0), 5000, 27),
    "remote-zstd": (lambda: StatefulIterableDataset(peers.stream("org/zstd-x40")).shuffle(0), 5000, 27),
    "dictionary": (lambda: shuffled("dictionary"), 10_000, 24),
    "blank-lines": (blank, None, 0),
}


def measure(name):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    make, steps, _ = CASES[name]
    found = {}

    def batches():
        began = time.perf_counter()
        found["loader"] = StatefulDataLoader(make(), peers.BATCH, collate_fn=len)
        for batch in islice(found["loader"], steps):
            found.setdefault("first", time.perf_counter() - began)
            found["files"] = max(found.get("files", 0), len(os.listdir("/proc/self/fd")))
            yield batch

    peak = peak_memory(batches)
    expected = re.search(r"memory per rank \(MB\): (.*)", found["loader"].explain())[1]
    return peak, float(expected), found.get("first", 0), found.get("files", 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", default=CASES, choices=CASES)
    warnings.simplefilter("ignore")
    in_child(build)
    print("| Input | Buffers ask for | Peak above the start | explain() | First batch | Open files |")
    print("|---|---|---|---|---|---|")
    for case in parser.parse_args().only:
        peak, expected, first, files = in_child(measure, case)
        print(
            f"| {case} | {CASES[case][2]} MB | {peak:,.0f} MB | {expected:,.0f} MB | {first:.1f} s | {files} |",
            flush=True,
        )
