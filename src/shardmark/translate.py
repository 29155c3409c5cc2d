"""Turns a ``datasets`` stream into our sources and stages. No other module touches datasets' private names.

A stream is a tree of nodes. Each one that we know becomes a stage; any other makes the tree from there down opaque.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from datasets import DownloadConfig, IterableDataset
from datasets.utils.file_utils import _prepare_path_and_storage_options
from datasets.utils.sharding import _merge_gen_kwargs

from shardmark.node import Node, Policy, Shuffling
from shardmark.randomness import derive, digest
from shardmark.sources.files import Location
from shardmark.sources.jsonl import JsonLines
from shardmark.sources.lines import CODECS
from shardmark.sources.opaque import Opaque
from shardmark.sources.parquet import Parquet
from shardmark.sources.source import Source
from shardmark.stages import columns
from shardmark.stages.format import Format, Formatting
from shardmark.stages.mix import Mix
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.transform import Call, Transform

_LEAVES = ("", "Arrow", "ShuffledDataSources", "ShuffledDataSourcesArrow")
_INVISIBLE = ("RebatchedArrow", "InterleavedShards")  # they change how rows travel, not which there are
_ROW_BY_ROW = (*_INVISIBLE, "Formatted", "SelectColumns", "Mapped", "Filtered")
_FILE_LISTS = ("files_iterables", "files", "tar_paths")
_RELAYED = ("Arrow", "Csv", "Json", "Parquet", "Text", "Xml")  # builders whose rows do not hold their file's URL
_SETTINGS = ("n", "num_times", "buffer_size", "step", "offset", "probabilities", "stopping_strategy", "column_names")


def translate(stream: IterableDataset, policy: Policy) -> Node:
    plain = copy.copy(stream)  # as one process would iterate it in its first epoch
    plain._distributed, plain._epoch, plain._starting_state_dict = None, 0, None
    top = plain._prepare_ex_iterable_for_iteration()
    if _kind(top) == "Formatted" and top.formatting and top.ex_iterable.iter_arrow:
        formatting = Formatting(top.features, top.formatting.format_type, True, top.token_per_repo_id, last=True)
        return Format(_translate(top.ex_iterable, policy), formatting)
    return _translate(top, policy)


def split_of(stream: IterableDataset) -> tuple[int, int] | None:
    """The rank and world size given to ``split_dataset_by_node``. We do that split, and datasets does not."""
    return stream._distributed and (stream._distributed.rank, stream._distributed.world_size)


def _kind(node: Any) -> str:
    if not type(node).__module__.startswith("datasets."):
        return "unknown"
    return type(node).__name__.removesuffix("Iterable").removesuffix("Examples").removesuffix("MultiSources")


def _children(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", ()))


def _tree(node: Any) -> Iterator[Any]:
    yield node
    for child in _children(node):
        yield from _tree(child)


def _translate(node: Any, policy: Policy, shuffled: bool = False) -> Node:
    """``shuffled`` says that datasets has permuted the files below, which we undo and do in our own way."""
    kind = _kind(node)

    def below() -> Node:
        return _translate(node.ex_iterable, policy, shuffled or kind == "BufferShuffled")

    if kind in _LEAVES:
        return _source(node, policy, shuffled)
    # Reading shards side by side restarts with_indices in each, so above such a function it stays datasets' job.
    if kind in _INVISIBLE and _is_local(node) and (kind == "RebatchedArrow" or all(map(_is_local, _tree(node)))):
        return below()
    if kind == "Formatted":
        stored = bool(node.ex_iterable.iter_arrow)
        features = node.features if stored or not node.ex_iterable.is_typed else None
        name = node.formatting.format_type if node.formatting and not node.formatting.is_table else None
        return Format(below(), Formatting(features, name, stored, node.token_per_repo_id))
    if kind == "SelectColumns":
        return columns.select(below(), node.column_names)
    if kind in ("Mapped", "Filtered") and _is_local(node):
        return _transform(node, below())
    if kind == "BufferShuffled":
        return Shuffle(below(), Shuffling(_seed(node), node.buffer_size, None))
    if kind == "Repeat":
        return Repeat(below(), node.num_times)
    if kind in ("Skip", "Take"):
        limits = (node.n, None) if kind == "Skip" else (0, node.n)
        if limited := _limit(_translate(node.ex_iterable, policy), *limits):
            return limited
    if kind == "VerticallyConcatenated" and node.ex_iterables:
        return _mix(_regroup(node.ex_iterables, shuffled), None, "concatenate", policy, shuffled)
    if kind in ("Cycling", "RandomlyCycling") and node.ex_iterables:
        return _mix(node.ex_iterables, getattr(node, "probabilities", None), node.stopping_strategy, policy, shuffled)
    opaque = Opaque(_Shards(node, whole=True), policy)
    if shuffle := next((other for other in _tree(node) if _kind(other) == "BufferShuffled"), None):
        return Shuffle(opaque, Shuffling(_seed(shuffle), shuffle.buffer_size, None))  # same rows, new order each epoch
    return opaque


def _seed(node: Any) -> int:
    return derive(sorted(map(str, node.generator.bit_generator.state["state"].values()))) % 2**32


def _is_local(node: Any) -> bool:
    """Whether a node that batches or calls a function gives the same rows whichever way the lanes cut its input."""
    if not hasattr(node, "function"):
        return not getattr(node, "drop_last_batch", False)
    return not (node.with_indices or (node.batched and (node.drop_last_batch or (node.batch_size or 0) <= 0)))


def _transform(node: Any, parent: Node) -> Node:
    function, filters = getattr(node, "mask_function", node.function), _kind(node) == "Filtered"
    inner = getattr(function, "func", function)
    theirs = inner.__name__ if getattr(inner, "__module__", "") == "datasets.iterable_dataset" else ""
    if theirs == "identity_func" and not filters and node.input_columns is None:
        return columns.remove(parent, node.remove_columns or [])
    if theirs == "_rename_columns_fn":
        return columns.rename(parent, function.keywords["column_mapping"])
    call = Call(
        function.args[1] if theirs == "_apply_async" else function,  # decode(): its threads do not survive a fork
        filters=filters,
        input_columns=node.input_columns,
        batched=node.batched,
        batch_size=node.batch_size,
        remove_columns=node.remove_columns or (),
        fn_kwargs=node.fn_kwargs,
        kind=node.formatting and node.formatting.format_type,
    )
    return Transform(parent, call)


def _limit(node: Node, skip: int, take: int | None) -> Node | None:
    """Move ``skip`` or ``take`` down to the files, past stages that give one row for each row."""
    if isinstance(node, Source):
        return node.limit(max(0, skip), take and max(0, take))
    if isinstance(node, Transform) and (node.call.filters or node.call.batched):
        return None
    if isinstance(node, Format | columns.Columns | Transform) and (parent := _limit(node.parent, skip, take)):
        node = copy.copy(node)
        node.parent = parent
        return node
    return None


def _mix(children: Sequence[Any], weights: Any, rule: str, policy: Policy, shuffled: bool) -> Node:
    nodes = [_translate(child, policy, shuffled) for child in children]
    if len(nodes) == 1:
        return nodes[0]
    schedule = None if weights is None else [(0, {str(i): float(weight) for i, weight in enumerate(weights)})]
    return Mix({str(i): node for i, node in enumerate(nodes)}, schedule, rule)


def _regroup(children: Sequence[Any], shuffled: bool) -> list[Any]:
    """A shuffled concatenation has a child for each file. Join those of one dataset again."""
    groups: dict[int, list[Any]] = {}
    for child in children:
        *stages, leaf = _tree(child)
        local = all(_kind(n) in _ROW_BY_ROW and _is_local(n) for n in stages)
        builder = shuffled and local and _kind(leaf) in _LEAVES and _builder(leaf)
        groups.setdefault(id(builder or child), []).append(child)

    def joined(group: list[Any]) -> Any:
        kwargs = [list(_tree(child))[-1].kwargs for child in group] if len(group) > 1 else []
        return _rebuilt(group[0], lambda _: _merge_gen_kwargs(kwargs)) if kwargs else group[0]

    return list(map(joined, groups.values()))


def _rebuilt(node: Any, change: Callable[[Any], dict[str, Any]]) -> Any:
    """A copy of a tree that shares no progress with it, and whose leaves get the arguments ``change(leaf)``."""
    node = copy.copy(node)
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = _rebuilt(node.ex_iterable, change)
    elif hasattr(node, "ex_iterables"):
        node.ex_iterables = [_rebuilt(child, change) for child in node.ex_iterables]
    elif _kind(node) in _LEAVES:
        node.kwargs = change(node)
    return node


def _builder(leaf: Any) -> Any:
    """The builder behind a leaf, if it is one that reads files."""
    generate = getattr(leaf, "generate_tables_fn", None) or getattr(leaf, "generate_examples_fn", None)
    builder: Any = getattr(generate, "__self__", None)
    return builder if _format(builder) and getattr(builder.config, "data_files", None) else None


def _format(builder: Any) -> str:
    """The name of datasets' own class. For a Hub repo it makes a subclass that is named after the repo."""
    theirs = (kind for kind in type(builder).__mro__ if kind.__module__.startswith("datasets.packaged_modules."))
    return next((kind.__name__ for kind in theirs if hasattr(sys.modules[kind.__module__], kind.__name__)), "")


def _entries(leaf: Any) -> tuple[str, list[Any]]:
    """A leaf's list of files and its key. An entry is a URL, or a lazy iterable that was made from one."""
    for key in _FILE_LISTS if _builder(leaf) else ():
        entries = leaf.kwargs.get(key)
        if isinstance(entries, list) and all(isinstance(_url(entry), str) for entry in entries):
            return key, entries
    return "", []


def _url(entry: Any) -> Any:
    return getattr(entry, "args", [entry])[0]


def _locations(leaf: Any) -> list[Location]:
    builder, found = _builder(leaf), []
    config = builder and DownloadConfig(token=builder.token, storage_options=builder.storage_options)
    for entry in _entries(leaf)[1]:
        hops, _, url = str(_url(entry)).rpartition("::")
        url, options = _prepare_path_and_storage_options(url, config) if "://" in url else (url, {})
        found.append(Location(url, options, hops.partition("://")[0]))
    return found


def _source(leaf: Any, policy: Policy, shuffled: bool) -> Source:
    builder, (_, entries) = _builder(leaf), _entries(leaf)
    if shuffled and entries:
        order = sorted(range(len(entries)), key=lambda i: str(_url(entries[i])).rpartition("::")[2])
        kwargs = {k: [v[i] for i in order] if isinstance(v, list) else v for k, v in leaf.kwargs.items()}
        leaf = _rebuilt(leaf, lambda _: kwargs)
    shards = _Shards(leaf, whole=False)
    opaque, locations, name = Opaque(shards, policy), shards.locations, _format(builder)
    codecs = {location.codec for location in locations}
    if name == "Parquet" and codecs == {""}:
        if getattr(builder.config, "on_bad_files", "error") != "error":
            policy = Policy(True, policy.max_skipped, policy.retry_seconds)
        features, groups = builder.info.features, leaf.kwargs.get("row_groups_list") or [None]
        options = features, builder.config.filters, builder.config.columns is None
        if groups[0] is None:
            return Parquet(locations, policy, *options)
        by_file: dict[Location, list[int]] = {}  # after reshard(), an entry is one row group
        for location, numbers in zip(locations, groups):
            by_file.setdefault(location, []).extend(numbers)
        return Parquet(list(by_file), policy, *options, list(map(sorted, by_file.values())))
    if name == "Json" and locations and codecs <= {"", *CODECS}:
        config, features = builder.config, builder.info.features
        rewrites = features is not None and {"harness", "trace"} <= set(features)  # agent traces
        if config.field is None and config.encoding == "utf-8" and config.encoding_errors is None and not rewrites:
            return JsonLines(locations, policy, features, opaque)
    return opaque


class _Shards:
    """A tree for ``Opaque``: a leaf is read shard by shard, anything else as one ``whole``."""

    def __init__(self, node: Any, whole: bool) -> None:
        nodes = list(_tree(node))
        leaves = [other for other in nodes if _kind(other) in _LEAVES]
        self.node, self.count = node, 1 if whole else node.num_shards
        self.locations = [location for leaf in leaves for location in _locations(leaf)]
        self.pure = not whole and bool(_builder(node))
        seeds = [_seed(other) for other in nodes if _kind(other) in ("BufferShuffled", "RandomlyCycling")]
        settings = [(_kind(n), *(str(getattr(n, name, "")) for name in _SETTINGS)) for n in nodes if _children(n)]
        settings = [setting for setting in settings if setting[0] not in (*_INVISIBLE, "Formatted")]
        names = [_format(_builder(leaf)).lower() or "generator" for leaf in leaves[:1]]
        self.label = " ".join(names + [setting[0].lower() for setting in settings[:4]] + [digest(settings, seeds)])

    def open(self, shard: int, redirect: Callable[[str], str]) -> Iterator[Any]:
        def relay(leaf: Any) -> dict[str, Any]:
            key, entries = _entries(leaf)
            if not key or _format(_builder(leaf)) not in _RELAYED:
                return dict(leaf.kwargs)
            relayed = []
            for entry, location in zip(entries, _locations(leaf)):
                hops, separator, _ = str(_url(entry)).rpartition("::")
                url = hops + separator + redirect(location.url)
                relayed.append(url if isinstance(entry, str) else [url])
            return {**leaf.kwargs, key: relayed}

        node = self.node.shard_data_sources(self.count, shard) if self.count > 1 else self.node
        node = _rebuilt(node, relay)
        node._init_state_dict()
        return (item for _, item in (node.iter_arrow() if node.iter_arrow else node))
