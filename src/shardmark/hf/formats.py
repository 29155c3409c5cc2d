"""Finds the readers for a leaf of datasets' tree."""

from shardmark.formats import arrow, csv, jsonl, parquet, tar, text, zip
from shardmark.formats.fallback import FallbackReader
from shardmark.formats.listed import ListReader
from shardmark.formats.reader import Reader, Readers, StreamFiles
from shardmark.hf import options, tree
from shardmark.hf.row_lists import row_list_of
from shardmark.hf.shards import LeafBuilder, StreamShards
from shardmark.hf.tree import Step
from shardmark.pipeline.lane import FaultPolicy
from shardmark.storage.cache import DiskCache

READERS: list[type[Reader]] = [
    parquet.ParquetReader,
    jsonl.JsonLinesReader,
    arrow.ArrowReader,
    csv.CsvReader,
    tar.TarReader,
    text.TextReader,
    zip.ZipReader,
]
"""The first that takes a stream's files reads them. If none does, datasets reads them."""

_NAMED_IN_FINGERPRINTS = (parquet.ParquetReader, jsonl.JsonLinesReader)
"""Fingerprints name the fallback reader for every other format. Adding one here would make its saved states misfit."""


def readers_for(leaf: Step, policy: FaultPolicy, cache: DiskCache | None) -> Readers:
    fallback = FallbackReader(StreamShards(leaf), policy, cache)
    fallback.row_list = row_list_of(leaf)
    list_reader = None if fallback.row_list is None else ListReader(fallback.row_list, fallback)
    builder = tree.builder_of(leaf)
    if builder is None or not fallback.listing.locations:
        return Readers(fallback, list_reader)
    fallback.listing.declared_rows = tree.declared_rows(leaf)
    kind, features = tree.format_of(builder), builder.info.features
    lent = LeafBuilder(leaf)
    if not options.are_known(kind, builder.config) or not lent.is_complete:
        return Readers(fallback, list_reader)
    stream = StreamFiles(kind, fallback.listing, features, builder.config, leaf.kwargs, policy, fallback, lent)
    reader = next(filter(None, (each.create(stream) for each in READERS)), list_reader)
    return Readers(reader) if isinstance(reader, _NAMED_IN_FINGERPRINTS) else Readers(fallback, reader)
