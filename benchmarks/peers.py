"""Each loader's pipeline. ``workers`` is 0, or 2 for its own way of using both cores."""

import json

import corpus
import pyarrow.parquet as pq
import torch
from datasets import load_dataset
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from shardmark import StatefulDataLoader, StatefulIterableDataset

BUFFER, BATCH, LENGTH = 10_000, 32, 2048


def files(folder):
    return sorted(str(path) for path in folder.glob("*part-*"))


def stream(where):
    if isinstance(where, str):
        return load_dataset(where, split="train", streaming=True)
    kind = "parquet" if files(where)[0].endswith("parquet") else "json"
    return load_dataset(kind, data_files=files(where), split="train", streaming=True)


def shardmark(where, workers, buffer=BUFFER, **options):
    return StatefulDataLoader(stream(where).shuffle(seed=0, buffer_size=buffer), BATCH, num_workers=workers, **options)


def torchdata(where, workers, buffer=BUFFER):
    return TorchdataLoader(stream(where).shuffle(seed=0, buffer_size=buffer), BATCH, num_workers=workers)


def arrow(folder, workers):
    """No shuffle and no state: decoding to Python objects, and nothing else."""
    for path in files(folder):
        yield from (batch.to_pydict() for batch in pq.ParquetFile(path).iter_batches(1000))


def own_copy(folder, peer):
    """For the peers that write beside the files: LitData an index, and Zephon their decompressed form."""
    return corpus.repeated(folder.with_name(f"{folder.name}-{peer}"), folder, 1)


def litdata(folder, workers):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    links = own_copy(folder, "litdata")
    if not (links / "index.json").exists():
        litdata.index_parquet_dataset(str(links))
    data = litdata.StreamingDataset(str(links), item_loader=ParquetLoader(low_memory=False), shuffle=True)
    if not workers:
        return litdata.StreamingDataLoader(data, batch_size=BATCH)
    options = {"num_workers": workers, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = litdata.StreamingDataLoader(data, batch_size=BATCH, **options)
    sum(1 for _ in loader)  # it cannot fork, so its workers get an epoch in which to start
    return loader


def grain(folder, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    parts = grain.MapDataset.source(files(folder)).shuffle(0).map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(parts, cycle_length=4 // max(1, workers))
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0)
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


def shardmark_packed(where, tokenizer, fast=True):
    data = StatefulIterableDataset(stream(where)).shuffle(0, BUFFER).tokenize(tokenizer, fast=fast).pack(LENGTH)
    return StatefulDataLoader(data, 8, num_workers=2)


def torchdata_packed(where, tokenizer):
    def pack(batch):
        documents = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
        flat = torch.tensor([token for ids in documents for token in (*ids, tokenizer.eos_token_id)])
        return {"input_ids": list(flat[: len(flat) // LENGTH * LENGTH].view(-1, LENGTH))}

    packed = stream(where).shuffle(seed=0, buffer_size=BUFFER).map(pack, batched=True, remove_columns=["id", "text"])
    return TorchdataLoader(packed, 8, num_workers=2)


def bare_tokenizer(folder, tokenizer):
    """On text that is already in memory, with the tokenizer's own threads on both cores."""
    texts = pq.read_table(files(folder)[0])["text"].to_pylist()
    encoded = (
        tokenizer(texts[at : at + 1000], return_attention_mask=False, verbose=False)
        for at in range(0, len(texts), 1000)
    )
    return (sum(map(len, each["input_ids"])) for each in encoded)


def describe(row):
    words = row["text"].split(maxsplit=8)[:8]
    return {"title": json.dumps(words), "length": len(row["text"])}


def collate(rows):
    return {"id": [row["id"] for row in rows], "length": torch.tensor([row["length"] for row in rows])}


def mapped(loader, where, workers):
    """The user's own stream, row-wise function and collator, in either loader."""
    source = stream(where).shuffle(seed=0, buffer_size=BUFFER).map(describe)
    return {"shardmark": StatefulDataLoader, "torchdata": TorchdataLoader}[loader](
        source, BATCH, num_workers=workers, collate_fn=collate
    )
