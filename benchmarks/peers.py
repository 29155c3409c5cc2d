"""Each loader's pipeline. ``workers`` is 0, or 2 for its own way of using both cores.

All hold ``BUFFER`` rows in their shuffles together, however many lanes or workers they have.
"""

import io

import corpus
import msgspec
import numpy as np
import pyarrow.parquet as pq
import torch
import zstandard
from datasets import load_dataset
from datasets.distributed import split_dataset_by_node
from isal import igzip
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.stages import encoder as encoders

BUFFER, BATCH, LENGTH, LANES = 8000, 32, 2048, 8
IMAGE_BUFFER = 1600
BUILDERS = {"parquet": "parquet", "tar": "webdataset"}


def files(folder):
    return sorted(str(path) for path in folder.rglob("*part-*") if path.is_file())


def stream(where):
    if isinstance(where, str):
        return load_dataset(where, split="train", streaming=True)
    kind = BUILDERS.get(files(where)[0].rpartition(".")[2], "json")
    return load_dataset(kind, data_files=files(where), split="train", streaming=True)


def shardmark(where, workers, buffer=BUFFER, change=lambda rows: rows, **options):
    shuffled = stream(where).shuffle(seed=0, buffer_size=buffer // LANES)
    return StatefulDataLoader(change(shuffled), BATCH, num_workers=workers, **options)


def torchdata(where, workers, buffer=BUFFER, change=lambda rows: rows, **options):
    shuffled = stream(where).shuffle(seed=0, buffer_size=buffer // max(1, workers))
    return TorchdataLoader(change(shuffled), BATCH, num_workers=workers, **options)


def first_rank(loader, where, ranks, cache):
    """Of an endless stream, without workers. The loader "cached" is ours with a disk cache."""
    if loader == "torchdata":
        return TorchdataLoader(split_dataset_by_node(stream(where), 0, ranks).shuffle(0, buffer_size=BUFFER), BATCH)
    data = StatefulIterableDataset(stream(where), cache_dir=cache if loader == "cached" else None)
    return StatefulDataLoader(data.shuffle(0, BUFFER // LANES).repeat(None), BATCH, rank=0, world_size=ranks)


def bare(folder, workers):
    """One thread that decodes to Python objects, with the fastest libraries. It has no shuffle, batches or state."""
    decode = msgspec.json.Decoder().decode
    for path in files(folder):
        if path.endswith("parquet"):
            yield from (batch.to_pydict() for batch in pq.ParquetFile(path).iter_batches(1000, use_threads=False))
            continue
        with igzip.open(path) if path.endswith("gz") else io.BufferedReader(zstandard.open(path), 1 << 20) as file:
            while lines := file.readlines(1 << 20):
                yield len(list(map(decode, lines)))


def own_copy(folder, peer):
    """For the peers that write beside the files: LitData an index, and Zephon their decompressed form."""
    return corpus.repeated(folder.with_name(f"{folder.name}-{peer}"), folder / "chunk0", 1)


def litdata(folder, workers):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    links = own_copy(folder, "litdata")
    if not (links / "index.json").exists():
        litdata.index_parquet_dataset(str(links))
    data = litdata.StreamingDataset(str(links), item_loader=ParquetLoader(), shuffle=True)  # within row groups
    options = {"num_workers": workers, "multiprocessing_context": "spawn"} if workers else {}  # it cannot fork
    return litdata.StreamingDataLoader(data, batch_size=BATCH, **options)


def grain(folder, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    parts = grain.MapDataset.source(files(folder)).shuffle(0).map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(parts, cycle_length=4 // max(1, workers))
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER // max(1, workers), seed=0)
    batches = rows.batch(BATCH, batch_fn=torch.utils.data.default_collate)
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches


def zephon(folder, workers):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    data = Dataset.from_path("data", str(own_copy(folder, "zephon")))
    work = StaticMixtureWorkSource([data], {"data": 1.0}, shuffle_block_size=BUFFER)
    pipeline = Pipeline(work).fetch(max_batch=BUFFER).batch(BATCH).options(runner="threads" if workers else "inline")
    return ({"id": [record.payload["id"] for record in batch.records]} for batch in pipeline)


def count_images(rows):
    return len([row["jpg"] for row in rows])


def images(loader, folder, workers):
    if loader != "webdataset":
        make = {"shardmark": shardmark, "torchdata": torchdata}[loader]
        return make(folder, workers, IMAGE_BUFFER, lambda rows: rows.decode(False), collate_fn=count_images)
    import webdataset

    rows = webdataset.WebDataset(files(folder), shardshuffle=100, seed=0)
    rows = rows.shuffle(IMAGE_BUFFER // max(1, workers), initial=IMAGE_BUFFER // max(1, workers))
    return torch.utils.data.DataLoader(rows, BATCH, num_workers=workers, collate_fn=count_images)


def shardmark_packed(where, tokenizer, fast=True):
    data = StatefulIterableDataset(stream(where)).shuffle(0, BUFFER // LANES).tokenize(tokenizer, fast=fast)
    return StatefulDataLoader(data.pack(LENGTH), 8, num_workers=2)


def torchdata_packed(where, tokenizer, fast=False):
    """``fast`` gives it the encoder that shardmark uses."""

    def with_tokenizer(texts):
        documents = tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return torch.tensor([token for ids in documents for token in (*ids, tokenizer.eos_token_id)])

    def with_fastokens(texts):
        ids, offsets = encoder.encode(texts)
        return torch.from_numpy(np.insert(ids, offsets[1:], tokenizer.eos_token_id).astype(np.int64))

    def pack(batch):
        flat = (with_fastokens if fast else with_tokenizer)(batch["text"])
        return {"input_ids": list(flat[: len(flat) // LENGTH * LENGTH].view(-1, LENGTH))}

    encoder = encoders.encoder_for(tokenizer, fast=True) if fast else None
    shuffled = stream(where).shuffle(seed=0, buffer_size=BUFFER // 2)
    return TorchdataLoader(shuffled.map(pack, batched=True, remove_columns=["id", "text"]), 8, num_workers=2)
