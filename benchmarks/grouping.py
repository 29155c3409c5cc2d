"""transformers' usual ``group_texts``, a batched map that changes the number of rows, beside plain datasets.

python benchmarks/grouping.py
"""

import time
import warnings
from itertools import chain

from loopback import ROOT, Loopback, in_child

HUB = Loopback()

import corpus  # noqa: E402
import peers  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from shardmark import StatefulDataLoader  # noqa: E402

ROWS = 120_000
KINDS = StatefulDataLoader, DataLoader


def tokenize(batch):
    return {"input_ids": [list(text.encode()[::4]) for text in batch["text"]]}


def group_texts(batch, size):
    tokens = list(chain.from_iterable(batch["input_ids"]))
    return {"input_ids": [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]}


def rate(kind, folder, size, workers, maps_rows):
    """Samples a second, over a whole epoch."""
    stream = peers.stream(folder)
    stream = stream.map(tokenize, batched=True, remove_columns=stream.column_names)
    stream = stream.map(group_texts, batched=True, fn_kwargs={"size": size})
    stream = stream.map(lambda row: {"labels": row["input_ids"]}) if maps_rows else stream
    began = time.perf_counter()
    samples = sum(kind(stream, 32, num_workers=workers, collate_fn=len))
    return samples / (time.perf_counter() - began)


def main():
    warnings.simplefilter("ignore")
    folder = corpus.build(ROOT / "org" / "grouping", count=ROWS, size=1000, files=8)
    print("| Tokens a sample | Workers | A map after it | shardmark | datasets | Ratio |\n|---|---|---|---|---|---|")
    for case in [(128, 0, False), (1024, 0, False), (128, 2, False), (128, 0, True)]:
        ours, theirs = (max(in_child(rate, kind, folder, *case) for _ in range(2)) for kind in KINDS)
        print(f"| {' | '.join(map(str, case))} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
