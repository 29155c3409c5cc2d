"""Turns a stream of datasets into our sources and stages.

Each step that we know becomes a stage. Any other is left to datasets, with the whole tree below it.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from datasets import Dataset, IterableDataset
from datasets.utils.sharding import _merge_gen_kwargs

from shardmark.formats.fallback import FallbackReader
from shardmark.formats.reader import Readers
from shardmark.hf import tree
from shardmark.hf.decoding import DecodeInThreads
from shardmark.hf.first_rows import FirstRows, can_number
from shardmark.hf.formats import readers_for
from shardmark.hf.shards import StreamShards
from shardmark.hf.stand_in import StandIn
from shardmark.hf.tree import Step, kind_of
from shardmark.order.layout import Shuffling
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.node import AnyNode
from shardmark.sources.holdout import CountedRows, Holdout
from shardmark.sources.patterns import exclude_files, note_added_files
from shardmark.sources.source import Source
from shardmark.stages import columns
from shardmark.stages.concatenate import Concatenate
from shardmark.stages.file_order import FileOrder, WholeChain
from shardmark.stages.format import Format, Formatting
from shardmark.stages.interleave import Interleave
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.slice import Slice
from shardmark.stages.transform import Transform
from shardmark.stages.transform_call import Call
from shardmark.storage.cache import DiskCache

_ROW_BY_ROW = (*tree.INVISIBLE, "Formatted", "SelectColumns", "Mapped", "Filtered")
_RANDOM = ("BufferShuffled", "RandomlyCycling", "InterleavedShards")  # we give their rows in another order


@tree.relying_on_private_names()
def translate(
    stream: IterableDataset,
    policy: FaultPolicy,
    cache: DiskCache | None,
    exclude: Sequence[str] = (),
    added: Sequence[str] = (),
) -> AnyNode:
    root = _translate(tree.top_step(stream), _Translator(policy, cache))
    root = root if isinstance(root, Source) else copy.copy(root)  # which may be the top of another recipe
    root.declared_features = stream.features
    if exclude:
        exclude_files(_sources(root), exclude)
    if added:
        note_added_files(_sources(root), added)
    return root


def stream_of(dataset: Dataset) -> IterableDataset:
    """With the dataset's format, of which ``to_iterable_dataset`` takes only the type."""
    kind, options, columns = (dataset.format[key] for key in ("type", "format_kwargs", "columns"))
    stream = dataset.with_format(None).to_iterable_dataset()
    if set(columns) != set(dataset.column_names) and not dataset.format["output_all_columns"]:
        stream = stream.select_columns(columns)
    if kind == "custom":
        return stream.map(options["transform"], batched=True, batch_size=1, remove_columns=stream.column_names)
    if options:
        raise ValueError(f"A stream cannot have the format options {sorted(options)}. Convert the values in a map.")
    return stream.with_format(kind) if kind else stream


def _sources(node: AnyNode) -> list[Source]:
    """Those that run, and those that describe them."""
    if isinstance(node, WholeChain):
        return _sources(node.in_stages) + node.as_source.find(Source)
    return (
        [node] if isinstance(node, Source) else [each for child in node.inputs().values() for each in _sources(child)]
    )


def _translate(top: Step, translator: "_Translator") -> AnyNode:
    if kind_of(top) == "Formatted" and top.formatting and top.ex_iterable.iter_arrow:
        formatting = Formatting(top.features, top.formatting.format_type, True, top.token_per_repo_id, last=True)
        return Format(translator.node(top.ex_iterable), formatting)
    return translator.node(top)


@dataclass(frozen=True)
class _Translator:
    """``shuffled`` says that datasets has permuted the files below, which we undo and then do in our own way."""

    policy: FaultPolicy
    cache: DiskCache | None
    shuffled: bool = False
    is_within_whole_chain: bool = False
    may_replace_seeds: bool = True  # not below take or skip, whose other part the program may read through datasets
    bare_shuffles: tuple[Step, ...] = ()  # those above that have no seed, from the nearest on

    def node(self, step: Step) -> AnyNode:
        if known := self._known(step):
            return known
        in_stages = replace(self, is_within_whole_chain=True, may_replace_seeds=False)._counting_step(step)
        return in_stages if self.is_within_whole_chain else WholeChain(self._left_to_datasets(step), in_stages)

    def _counting_step(self, step: Step) -> AnyNode:
        """A step that no lane can take by itself. Most such steps count rows through the whole stream."""
        kind = kind_of(step)
        if kind in ("Skip", "Take") and can_number(step.ex_iterable):
            holdout = CountedRows(FirstRows(step.ex_iterable, max(0, step.n)), keeps=kind == "Take")
            if held_out := _with_holdout(replace(self, shuffled=False).node(step.ex_iterable), holdout):
                return held_out
        is_random = any(kind_of(each) in _RANDOM for each in tree.all_steps(step))
        if kind in ("Skip", "Take") and not is_random:
            parent = replace(self, shuffled=False).node(step.ex_iterable)
            return Slice(parent, max(0, step.n), takes=kind == "Take", keeps_epoch=True)
        if kind in ("Mapped", "Filtered") and step.with_indices and not (is_random or self.shuffled or step.batched):
            return FileOrder(_function_stage(step, self.node(step.ex_iterable)), _cause(step))
        return self._left_to_datasets(step)

    def _known(self, step: Step) -> AnyNode | None:
        if isinstance(step, StandIn):
            return step.node
        match kind_of(step):
            case kind if kind in tree.LEAVES:
                leaf = _with_sorted_files(step) if self.shuffled else step
                if self.shuffled and not tree.file_entries(step)[1]:
                    leaf = reduce(tree.before_shuffle, reversed(self.bare_shuffles), leaf)
                return Source(readers_for(leaf, self.policy, self.cache), partial(self._readers_of_files, leaf))
            case "RebatchedArrow" if _is_local(step):
                return self.node(step.ex_iterable)
            # Reading shards side by side restarts with_indices in each, so above such a function it is datasets' job.
            case "InterleavedShards" if all(map(_is_local, tree.all_steps(step))):
                return self.node(step.ex_iterable)
            case "Formatted":
                return Format(self.node(step.ex_iterable), _formatting(step))
            case "SelectColumns":
                return columns.select(self.node(step.ex_iterable), step.column_names)
            case "Mapped" | "Filtered" if _is_local(step):
                return _function_stage(step, self.node(step.ex_iterable))
            case "BufferShuffled":
                is_bare = self.may_replace_seeds and tree.is_unseeded(step)
                below = replace(self, shuffled=True, bare_shuffles=(step,) * is_bare + self.bare_shuffles)
                return Shuffle(below.node(step.ex_iterable), _shuffling(step), is_bare=is_bare)
            case "Repeat":
                return Repeat(self.node(step.ex_iterable), step.num_times)
            case "Skip":
                return self._below_holdout().node(step.ex_iterable).limited(max(0, step.n), None)
            case "Take":
                return self._below_holdout().node(step.ex_iterable).limited(0, max(0, step.n))
            case "VerticallyConcatenated" if step.ex_iterables:
                steps = _regrouped(step.ex_iterables) if self.shuffled else step.ex_iterables
                parts = self._parts(sorted(steps, key=_first_url) if self.bare_shuffles else steps)
                return Concatenate(parts) if len(parts) > 1 else parts["0"]
            case "Cycling" | "RandomlyCycling" if step.ex_iterables:
                parts = self._parts(step.ex_iterables)
                seed = tree.seed_of_draws(step)
                return Interleave(parts, _weights(step), step.stopping_strategy, seed) if len(parts) > 1 else parts["0"]
        return None

    def _below_holdout(self) -> "_Translator":
        return replace(self, shuffled=False, may_replace_seeds=False)

    def _readers_of_files(self, leaf: Step, files: Sequence[int]) -> Readers:
        return readers_for(_with_files(leaf, files), self.policy, self.cache)

    def _parts(self, steps: Sequence[Step]) -> dict[str, AnyNode]:
        return {str(number): self.node(step) for number, step in enumerate(steps)}

    def _left_to_datasets(self, step: Step) -> AnyNode:
        source: AnyNode = Source(Readers(FallbackReader(StreamShards(step), self.policy, self.cache)))
        if self.is_within_whole_chain:
            source = FileOrder(source, _cause(step), stop=max(0, step.n) if kind_of(step) == "Take" else None)
        shuffle = next((each for each in tree.all_steps(step) if kind_of(each) == "BufferShuffled"), None)
        if shuffle is None:
            return source
        return Shuffle(source, _shuffling(shuffle))  # the same rows, in a new order each epoch


def _is_local(step: Step) -> bool:
    """Whether a step that batches or calls a function gives the same rows whichever way the lanes cut its input."""
    if not hasattr(step, "function"):
        return not getattr(step, "drop_last_batch", False)
    needs_exact_batches = step.batched and (step.drop_last_batch or (step.batch_size or 0) <= 0)
    return not step.with_indices and not needs_exact_batches


def _shuffling(step: Step) -> Shuffling:
    return Shuffling(tree.seed_of(step), step.buffer_size, None)


def _weights(step: Step) -> dict[str, float] | None:
    probabilities = getattr(step, "probabilities", None)
    return None if probabilities is None else {str(number): float(each) for number, each in enumerate(probabilities)}


def _formatting(step: Step) -> Formatting:
    stored = bool(step.ex_iterable.iter_arrow)
    features = step.features if stored or not step.ex_iterable.is_typed else None
    kind = step.formatting.format_type if step.formatting and not step.formatting.is_table else None
    return Formatting(features, kind, stored, step.token_per_repo_id)


def _function_stage(step: Step, parent: AnyNode) -> AnyNode:
    """datasets removes, renames and decodes columns with functions of its own, which we know by name."""
    function = getattr(step, "mask_function", step.function)
    filters = kind_of(step) == "Filtered"
    inner = getattr(function, "func", function)
    own_name = inner.__name__ if getattr(inner, "__module__", "") == "datasets.iterable_dataset" else ""
    if own_name == "identity_func" and not filters and step.input_columns is None:
        return columns.remove(parent, step.remove_columns or [])
    if own_name == "_rename_columns_fn":
        return columns.rename(parent, function.keywords["column_mapping"])
    if own_name == "_apply_async":
        function = DecodeInThreads(step)
    call = Call(
        function,
        filters=filters,
        with_indices=step.with_indices,
        input_columns=step.input_columns,
        batched=step.batched,
        batch_size=step.batch_size,
        remove_columns=step.remove_columns or (),
        fn_kwargs=step.fn_kwargs,
        kind=step.formatting and step.formatting.format_type,
    )
    return Transform(parent, call, may_number_by_origin=False)


def _with_holdout(node: AnyNode, holdout: Holdout) -> AnyNode | None:
    """Move a holdout down to all sources. None unless each is read file by file."""
    if isinstance(node, Source):
        reads_files = len(node.described.listing.locations) > 0 and node.described.pure
        return node.with_holdout(holdout) if reads_files else None
    inputs = {name: found for name, each in node.inputs().items() if (found := _with_holdout(each, holdout))}
    return node.with_inputs(inputs) if len(inputs) == len(node.inputs()) else None


def _cause(step: Step) -> str:
    """The step that keeps a chain from running in lanes, as the user wrote it."""
    steps = list(tree.all_steps(step))
    step = next((each for each in steps if not _is_local(each)), step) if kind_of(step) in tree.INVISIBLE else step
    if kind_of(step) in ("Skip", "Take"):
        return f"{kind_of(step).lower()}({step.n})"
    if getattr(step, "with_indices", False):
        function = getattr(step.function, "func", step.function)
        return "add_column" if getattr(function, "__name__", "") == "add_column_fn" else "with_indices=True"
    if not _is_local(step):
        return "drop_last_batch or batch_size=None"
    return "concatenate_datasets(axis=1)" if kind_of(step) == "HorizontallyConcatenated" else type(step).__name__


def _with_sorted_files(leaf: Step) -> Step:
    _, entries = tree.file_entries(leaf)
    if not entries:
        return leaf
    return _with_files(leaf, sorted(range(len(entries)), key=lambda index: tree.split_entry(entries[index])[::-1]))


def _first_url(part: Step) -> str:
    entries = (entry for step in tree.all_steps(part) for entry in tree.file_entries(step)[1])
    return min((tree.split_entry(entry)[1] for entry in entries), default="")


def _with_files(leaf: Step, files: Sequence[int]) -> Step:
    """A leaf that reads those of its files which have these numbers, in this order."""
    arguments = {key: [each[i] for i in files] if isinstance(each, list) else each for key, each in leaf.kwargs.items()}
    return tree.with_arguments(leaf, lambda _: arguments)


def _regrouped(parts: Sequence[Step]) -> list[Step]:
    """A shuffled concatenation has a part for each file. Join those of one dataset again."""
    groups: dict[int, list[Step]] = {}
    for part in parts:
        *stages, leaf = tree.all_steps(part)
        is_row_by_row = all(kind_of(stage) in _ROW_BY_ROW and _is_local(stage) for stage in stages)
        builder = tree.builder_of(leaf) if is_row_by_row and kind_of(leaf) in tree.LEAVES else None
        groups.setdefault(id(builder or part), []).append(part)
    return [_joined(group) if len(group) > 1 else group[0] for group in groups.values()]


def _joined(parts: list[Step]) -> Step:
    leaves = [list(tree.all_steps(part))[-1] for part in parts]
    arguments: dict[str, Any] = _merge_gen_kwargs([leaf.kwargs for leaf in leaves])
    return tree.with_arguments(parts[0], lambda _: arguments)
