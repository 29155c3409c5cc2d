"""Shuffled and packed tokens a second, beside LitData's TokensLoader and Megatron's GPTDataset.

python benchmarks/token_speed.py [--repeats 3] [--tokens 400_000_000]

All read the same documents as uint16, and give batches of 32 sequences of 2,048 tokens. The peers' preparation
(LitData's conversion, and Megatron's index of samples) is left out of their rates.
"""

import argparse
import logging
import statistics
import time
import warnings
from itertools import islice, product

import numpy as np
import torch
from loopback import ROOT, in_child

from shardmark import StatefulDataLoader, load_tokens

EOS, LENGTH, BATCH, FILES = 50256, 2048, 32, 4
MEAN_LENGTHS = (200, 1000)  # of documents: FineWeb's have about 700 tokens
WARM_UP_STEPS = 100


def documents(number, mean_length, tokens):
    generator = np.random.default_rng(number)
    lengths = 2 + generator.lognormal(np.log(mean_length) - 0.5, 1, tokens // FILES // mean_length).astype(int)
    ids = generator.integers(0, EOS, lengths.sum(), np.uint16)
    ids[np.cumsum(lengths) - 1] = EOS
    return np.split(ids, np.cumsum(lengths)[:-1])


def as_tensors(arguments):
    yield from documents(*arguments)


def build(folder, mean_length, tokens):
    from litdata import TokensLoader, optimize
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    if (folder / "litdata" / "index.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(str(folder / "corpus.bin"), np.uint16)
    for number in range(FILES):
        for ids in documents(number, mean_length, tokens):
            builder.add_document(ids, [len(ids)])
    builder.finalize(str(folder / "corpus.idx"))
    inputs = [(number, mean_length, tokens) for number in range(FILES)]
    options = {"chunk_size": LENGTH * 16384, "num_workers": 1, "start_method": "fork", "verbose": False}
    optimize(as_tensors, inputs, str(folder / "litdata"), item_loader=TokensLoader(), **options)


def shardmark(folder, workers, **options):
    data = load_tokens(folder / "corpus.bin", eos_token_id=EOS, **options).shuffle().pack(LENGTH)
    return StatefulDataLoader(data, BATCH, num_workers=workers)


def shardmark_without_index(folder, workers):
    return shardmark(folder, workers, format="bare", dtype="uint16")


def litdata(folder, workers):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    data = StreamingDataset(str(folder / "litdata"), item_loader=TokensLoader(LENGTH), shuffle=True)
    return (batch.long() for batch in StreamingDataLoader(data, batch_size=BATCH, num_workers=workers))


def megatron(folder, workers):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    class Tokenizer:
        eod, vocab_size = EOS, EOS + 1
        unique_identifiers = "benchmark"

    masks = dict.fromkeys(
        ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"], False
    )
    prefix = str(folder / "corpus")
    config = GPTDatasetConfig(0, LENGTH, ([prefix], None), split="1,0,0", tokenizer=Tokenizer(), **masks)
    indexed = IndexedDataset(prefix)
    data = GPTDataset(indexed, prefix, np.arange(len(indexed), dtype=np.int32), None, Split.train, config)
    return torch.utils.data.DataLoader(data, BATCH, num_workers=workers)


def measure(make, folder, workers, steps):
    batches = iter(make(folder, workers))
    for _ in islice(batches, WARM_UP_STEPS):
        pass
    began = time.perf_counter()
    taken = sum(1 for _ in islice(batches, steps))
    return taken * BATCH * LENGTH / (time.perf_counter() - began) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=400_000_000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    __import__("litdata"), __import__("megatron.core.datasets.gpt_dataset")  # once, and not in each child
    loaders, steps = (shardmark, shardmark_without_index, litdata, megatron), args.tokens // 2 // BATCH // LENGTH
    print("| Tokens a document | Workers |", " | ".join(make.__name__ for make in loaders), "|")
    for mean_length, workers in product(MEAN_LENGTHS, (0, 2)):
        in_child(build, folder := ROOT / f"tokens-{mean_length}-{args.tokens}", mean_length, args.tokens)
        rounds = [[in_child(measure, make, folder, workers, steps) for make in loaders] for _ in range(args.repeats)]
        rates = [f"{statistics.median(each):.0f}M ({min(each):.0f} to {max(each):.0f})" for each in zip(*rounds)]
        print(f"| {mean_length:,} | {workers} |", " | ".join(rates), "|", flush=True)


if __name__ == "__main__":
    main()
