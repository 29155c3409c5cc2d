"""Turns a stream of datasets into our sources and stages.

Each step that we know becomes a stage. Any other is left to datasets, with the whole tree below it.
"""

from collections.abc import Sequence
from typing import Any

from datasets import IterableDataset
from datasets.utils.sharding import _merge_gen_kwargs

from shardmark.hf import tree
from shardmark.hf.formats import reader_for
from shardmark.hf.shards import StreamShards
from shardmark.hf.tree import Step, kind_of
from shardmark.pipeline.lane import FaultPolicy, Shuffling
from shardmark.pipeline.node import AnyNode
from shardmark.readers.fallback import FallbackReader
from shardmark.readers.source import Source
from shardmark.stages import columns
from shardmark.stages.concatenate import Concatenate
from shardmark.stages.format import Format, Formatting
from shardmark.stages.interleave import Interleave
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.transform import Transform
from shardmark.stages.transform_call import Call

_ROW_BY_ROW = (*tree.INVISIBLE, "Formatted", "SelectColumns", "Mapped", "Filtered")


def translate(stream: IterableDataset, policy: FaultPolicy) -> AnyNode:
    top = tree.top_step(stream)
    translator = _Translator(policy)
    if kind_of(top) == "Formatted" and top.formatting and top.ex_iterable.iter_arrow:
        formatting = Formatting(top.features, top.formatting.format_type, True, top.token_per_repo_id, last=True)
        return Format(translator.node(top.ex_iterable), formatting)
    return translator.node(top)


class _Translator:
    """``shuffled`` says that datasets has permuted the files below, which we undo and then do in our own way."""

    def __init__(self, policy: FaultPolicy, shuffled: bool = False) -> None:
        self._policy = policy
        self._shuffled = shuffled

    def node(self, step: Step) -> AnyNode:
        return self._known(step) or self._left_to_datasets(step)

    def _known(self, step: Step) -> AnyNode | None:
        match kind_of(step):
            case kind if kind in tree.LEAVES:
                return Source(reader_for(_with_sorted_files(step) if self._shuffled else step, self._policy))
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
                return Shuffle(_Translator(self._policy, shuffled=True).node(step.ex_iterable), _shuffling(step))
            case "Repeat":
                return Repeat(self.node(step.ex_iterable), step.num_times)
            case "Skip":
                return _limited(_Translator(self._policy).node(step.ex_iterable), max(0, step.n), None)
            case "Take":
                return _limited(_Translator(self._policy).node(step.ex_iterable), 0, max(0, step.n))
            case "VerticallyConcatenated" if step.ex_iterables:
                parts = self._parts(_regrouped(step.ex_iterables) if self._shuffled else step.ex_iterables)
                return Concatenate(parts) if len(parts) > 1 else parts["0"]
            case "Cycling" | "RandomlyCycling" if step.ex_iterables:
                parts = self._parts(step.ex_iterables)
                return Interleave(parts, _weights(step), step.stopping_strategy) if len(parts) > 1 else parts["0"]
        return None

    def _parts(self, steps: Sequence[Step]) -> dict[str, AnyNode]:
        return {str(number): self.node(step) for number, step in enumerate(steps)}

    def _left_to_datasets(self, step: Step) -> AnyNode:
        source = Source(FallbackReader(StreamShards(step), self._policy))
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
    if own_name == "_apply_async":  # decode(), whose threads do not survive a fork
        function = function.args[1]
    call = Call(
        function,
        filters=filters,
        input_columns=step.input_columns,
        batched=step.batched,
        batch_size=step.batch_size,
        remove_columns=step.remove_columns or (),
        fn_kwargs=step.fn_kwargs,
        kind=step.formatting and step.formatting.format_type,
    )
    return Transform(parent, call)


def _limited(node: AnyNode, skip: int, take: int | None) -> AnyNode | None:
    """Move ``skip`` or ``take`` down to the files, past stages that give one row for each row."""
    if isinstance(node, Source):
        return node.limited(skip, take)
    if isinstance(node, Transform) and (node.call.filters or node.call.batched):
        return None
    if isinstance(node, Format | columns.Columns | Transform) and (parent := _limited(node.parent, skip, take)):
        return node.with_parent(parent)
    return None


def _with_sorted_files(leaf: Step) -> Step:
    _, entries = tree.file_entries(leaf)
    if not entries:
        return leaf
    order = sorted(range(len(entries)), key=lambda index: tree.split_entry(entries[index])[1])
    arguments = {key: [each[i] for i in order] if isinstance(each, list) else each for key, each in leaf.kwargs.items()}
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
