"""Finds out which rows of which files come first in a stream, by letting datasets run it on the rows' numbers alone.

None of the user's functions runs, so every step must give one row for each row, or only choose and reorder rows.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmark.hf import tree
from shardmark.hf.tree import Step, kind_of

_REORDERING = (*tree.INVISIBLE, "BufferShuffled", "VerticallyConcatenated", "Skip", "Take")
_ONE_FOR_ONE = ("Formatted", "SelectColumns", "Mapped")


def can_number(step: Step) -> bool:
    steps = list(tree.all_steps(step))
    leaves = [each for each in steps if kind_of(each) in tree.LEAVES]
    others = [each for each in steps if kind_of(each) not in tree.LEAVES]
    urls = [location.url for leaf in leaves for location in tree.locations_of(leaf)]
    reads_tables = all(hasattr(leaf, "generate_tables_fn") and tree.file_entries(leaf)[1] for leaf in leaves)
    keeps_rows = all(kind_of(each) in _REORDERING + _ONE_FOR_ONE and not _is_batched(each) for each in others)
    return reads_tables and keeps_rows and len(set(urls)) == len(urls)


class FirstRows:
    """Call it for the first ``count`` rows, by their file's URL. It reads them, and a shuffle's buffer, once."""

    def __init__(self, step: Step, count: int) -> None:
        self._step = step
        self._count = count
        self._found: dict[str, list[int]] | None = None

    def __call__(self) -> dict[str, list[int]]:
        if self._found is None:
            found: dict[str, list[int]] = {}
            for _, row in zip(range(self._count), self._numbered_rows()):
                found.setdefault(row["url"], []).append(int(row["row"]))
            self._found = found
        return self._found

    def _numbered_rows(self) -> Iterator[dict[str, Any]]:
        step = _numbering(self._step)
        step._init_state_dict()
        if not step.iter_arrow:
            return (row for _, row in step)
        return (row for _, table in step.iter_arrow() for row in table.to_pylist())


def _is_batched(step: Step) -> bool:
    return kind_of(step) == "Mapped" and (step.batched or step.with_indices)


def _numbering(step: Step) -> Step:
    """A copy of a tree whose rows hold only their file and their number. They still travel by table, or by row."""
    kind = kind_of(step)
    if kind == "SelectColumns":
        return _numbering(step.ex_iterable)
    step = copy.copy(step)
    if kind in tree.LEAVES:
        step.generate_tables_fn = partial(_numbered_tables, copy.copy(step), step.generate_tables_fn)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_numbering, step.ex_iterables))
    else:
        step.ex_iterable = _numbering(step.ex_iterable)
    if kind in _ONE_FOR_ONE:
        step._features = None
    if kind == "Mapped":
        step.function, step.fn_kwargs = _unchanged, {}
        step.input_columns = step.remove_columns = None
    return step


def _unchanged(rows: Any) -> Any:
    return rows


def _numbered_tables(leaf: Step, generate: Callable[..., Any], **arguments: Any) -> Iterator[tuple[Any, pa.Table]]:
    leaf.kwargs = arguments
    for index, location in enumerate(tree.locations_of(leaf)):
        one_file = {key: each[index : index + 1] if isinstance(each, list) else each for key, each in arguments.items()}
        rows = 0
        for key, table in generate(**one_file):
            yield key, pa.table({"url": pa.repeat(location.url, len(table)), "row": np.arange(rows, rows + len(table))})
            rows += len(table)
