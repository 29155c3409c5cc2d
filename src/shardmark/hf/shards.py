"""A part of datasets' tree that datasets itself must run, in the form that the fallback reader takes."""

import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import fsspec
import pyarrow as pa

from shardmark.checkpoint.fingerprint import DIGEST_OF
from shardmark.formats.parquet_filters import as_condition, options_of
from shardmark.hf import tree
from shardmark.hf.in_turns import avoid_threads
from shardmark.hf.tree import Step
from shardmark.order.seeds import digest
from shardmark.storage.archives import read_members
from shardmark.storage.relay import Redirect

_RELAYED = ("Arrow", "Csv", "Json", "Parquet", "Text", "Xml")  # builders whose rows do not hold their file's URL
_SETTINGS = ("n", "num_times", "buffer_size", "step", "offset", "probabilities", "stopping_strategy", "column_names")
_NO_BEARING_ON_ROWS = {
    *("name", "version", "description", "data_dir", "data_files", "features", "columns", "usecols"),
    *("batch_size", "block_size", "chunksize", "use_threads", "memory_map", "verbose", "fragment_scan_options"),
}


class StreamShards:
    """A leaf is read shard by shard. Any larger tree is read as one shard."""

    def __init__(self, step: Step) -> None:
        steps = list(tree.all_steps(step))
        leaves = [each for each in steps if tree.kind_of(each) in tree.LEAVES]
        is_leaf = tree.kind_of(step) in tree.LEAVES
        self._step = step
        self.count: int = step.num_shards if is_leaf else 1
        self.format = tree.format_of(tree.builder_of(leaves[0])) if leaves else ""
        self.label = _label(steps, [self.format.lower() or "generator"] if leaves else [])
        self.options = _options(leaves)
        self.pure = is_leaf and bool(tree.builder_of(step))
        self.locations = [location for leaf in leaves for location in tree.locations_of(leaf)]

    @tree.relying_on_private_names()
    def open(self, shard: int, redirect: Redirect, by_location: bool) -> Iterator[Any]:
        step = tree.unshuffled(self._step) if by_location else self._step
        step = step.shard_data_sources(self.count, shard) if self.count > 1 else step
        step = tree.with_arguments(step, partial(_redirected, redirect))
        avoid_threads(step)
        step._init_state_dict()
        return (item for _, item in (step.iter_arrow() if step.iter_arrow else step))


def _redirected(redirect: Redirect, leaf: Step) -> dict[str, Any]:
    """A leaf's arguments, with its files read through our retries."""
    key, entries = tree.file_entries(leaf)
    format, locations = tree.format_of(tree.builder_of(leaf)), tree.locations_of(leaf)
    if format == "WebDataset" and key and not any(location.chain for location in locations):
        return {**leaf.kwargs, "tar_iterators": [_members_at(redirect(each, None)) for each in locations]}
    if not key or format not in _RELAYED:
        return dict(leaf.kwargs)
    relayed = []
    for entry, location in zip(entries, locations):
        if not location.protocol and not location.chain:  # datasets opens a local file best itself
            relayed.append(entry)
            continue
        if isinstance(entry, str):
            relayed.append(redirect(location, format))
        elif location.codec in ("zip", "part"):  # it may be a folder, which datasets walks
            members = type(entry).from_urlpaths(redirect(location, None))
            chains = [f"{member.rpartition('::')[0]}::" for member in members]
            relayed.append([redirect(replace(location, chain=chain), format) for chain in chains])
        else:
            relayed.append([redirect(location, format)])
    return {**leaf.kwargs, key: relayed}


def _members_at(url: str) -> Iterator[tuple[str, io.BytesIO]]:
    """datasets' own reader takes a cut or damaged archive for a shorter one."""
    with fsspec.open(url, "rb") as raw:
        for member in read_members(raw):
            yield member.name, io.BytesIO(member.data)


def _label(steps: list[Step], formats: list[str]) -> str:
    """For the fingerprint: the format, the last few steps, and a digest of all their settings."""
    seeds = [tree.seed_of(step) for step in steps if tree.kind_of(step) in ("BufferShuffled", "RandomlyCycling")]
    shaping = [
        step for step in steps if tree.children(step) and tree.kind_of(step) not in (*tree.INVISIBLE, "Formatted")
    ]
    settings = [(tree.kind_of(step), *(str(getattr(step, name, "")) for name in _SETTINGS)) for step in shaping]
    kinds = [tree.kind_of(step).lower() for step in shaping[:4]]
    return " ".join([*formats, *kinds, digest(settings, seeds)])


def _options(leaves: list[Step]) -> dict[str, str]:
    """The options of ``load_dataset`` that are not at their defaults, so that a new option in datasets is no change."""
    options = {}
    if members := [each.chain for leaf in leaves for each in tree.locations_of(leaf) if each.codec == "part"]:
        options[f"{DIGEST_OF}members"] = digest(members)
    builders = dict.fromkeys(filter(None, map(tree.builder_of, leaves)))
    for number, builder in enumerate(builders):
        for name, value in options_of(as_condition(getattr(builder.config, "filters", None))).items():
            options[f"{name} of part {number}"] = value
        for field in dataclasses.fields(builder.config):
            value = _describe(getattr(builder.config, field.name))
            if field.name not in _NO_BEARING_ON_ROWS and value != _describe(field.default):
                name = f"{field.name} of part {number}" if number else field.name
                options[name] = value if len(value) <= 60 else digest(value)
    return options


def _describe(value: Any) -> str:
    """Text that is the same in every process: it holds no object's address, and no set in its chance order."""
    if value is None or isinstance(value, str | bytes | int | float):
        return ascii(value)
    if isinstance(value, Mapping):
        return _describe({(_describe(key), _describe(item)) for key, item in value.items()})
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_describe, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return type(value).__name__


class LeafBuilder:
    """Lends a reader the parts of datasets' builder that decide values."""

    def __init__(self, leaf: Step) -> None:
        self._leaf = leaf
        self._builder = tree.builder_of(leaf)

    @property
    def is_complete(self) -> bool:
        """Whether this release of datasets still has those parts."""
        reads_tables = hasattr(self._leaf, "generate_tables_fn")
        names = ("_cast_table", "_generate_tables") if reads_tables else ("_generate_examples",)
        return all(hasattr(self._builder, name) for name in names)

    def cast(self, table: pa.Table) -> pa.Table:
        return self._builder._cast_table(table)

    def samples_of(self, file: int, members: list[tuple[str, bytes]]) -> list[dict[str, Any]]:
        contents = [(name, io.BytesIO(data)) for name, data in members]
        return [row for _, row in self._builder._generate_examples([self._leaf.kwargs["tar_paths"][file]], [contents])]

    def decoder_of(self, ending: str) -> Callable[[bytes], Any] | None:
        decoders: dict[str, Callable[[bytes], Any]] = getattr(self._builder, "DECODERS", {})
        return decoders.get(ending.rpartition(".")[2])

    def read_url(self, file: int, url: str) -> Iterator[pa.Table]:
        key, _ = tree.file_entries(self._leaf)
        arguments = {name: each[file : file + 1] for name, each in self._leaf.kwargs.items()} | {key: [[url]]}
        return (table for _, table in self._builder._generate_tables(**arguments))
