"""Picks the reader for a leaf of datasets' tree."""

from shardmark.formats import arrow, csv, jsonl, parquet, tar, text, zip
from shardmark.formats.fallback import FallbackReader
from shardmark.formats.listed import ListReader
from shardmark.formats.reader import AnyReader, StreamFiles
from shardmark.formats.successor import Successor
from shardmark.hf import tree
from shardmark.hf.row_lists import row_list_of
from shardmark.hf.shards import LeafBuilder, StreamShards
from shardmark.hf.tree import Step
from shardmark.pipeline.lane import FaultPolicy
from shardmark.storage.cache import DiskCache

READERS: list[type[AnyReader]] = [
    parquet.ParquetReader,
    jsonl.JsonLinesReader,
    arrow.ArrowReader,
    csv.CsvReader,
    tar.TarReader,
    text.TextReader,
    zip.ZipReader,
]
"""The first that takes a stream's files reads them. If none does, datasets reads them."""


def reader_for(leaf: Step, policy: FaultPolicy, cache: DiskCache | None) -> AnyReader:
    fallback = FallbackReader(StreamShards(leaf), policy, cache)
    if (rows := row_list_of(leaf)) is not None:
        fallback.row_list, fallback.successor = rows, ListReader(rows, fallback)
    builder = tree.builder_of(leaf)
    if builder is None or not fallback.listing.locations:
        return fallback
    fallback.listing.declared_rows = tree.declared_rows(leaf)
    kind, features = tree.format_of(builder), builder.info.features
    stream = StreamFiles(
        kind, fallback.listing, features, builder.config, leaf.kwargs, policy, fallback, LeafBuilder(leaf)
    )
    reader = next(filter(None, (each.create(stream) for each in READERS)), fallback)
    if isinstance(reader, Successor):
        fallback.successor = reader
        return fallback
    return reader
