"""Picks the reader for a leaf of datasets' tree."""

from shardmark.hf import tree
from shardmark.hf.shards import StreamShards
from shardmark.hf.tree import Step
from shardmark.pipeline.lane import FaultPolicy
from shardmark.readers import jsonl, parquet
from shardmark.readers.fallback import FallbackReader
from shardmark.readers.reader import AnyReader, StreamFiles
from shardmark.storage.cache import DiskCache

READERS: list[type[AnyReader]] = [
    parquet.ParquetReader,
    jsonl.JsonLinesReader,
]
"""The first that takes a stream's files reads them. If none does, datasets reads them."""


def reader_for(leaf: Step, policy: FaultPolicy, cache: DiskCache | None) -> AnyReader:
    fallback = FallbackReader(StreamShards(leaf), policy, cache)
    builder = tree.builder_of(leaf)
    if builder is None or not fallback.listing.locations:
        return fallback
    stream = StreamFiles(
        tree.format_of(builder), fallback.listing, builder.info.features, builder.config, leaf.kwargs, policy, fallback
    )
    return next(filter(None, (kind.create(stream) for kind in READERS)), fallback)
