"""Tells whether two map-style datasets have the same items in the same order, at a fixed cost."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd
import torch

from shardmark.checkpoint.fingerprint import DIGEST_OF
from shardmark.loader import own_state
from shardmark.order.seeds import digest
from shardmark.pipeline.forking import on_a_copy
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.signature import sign

_SAMPLED_ENTRIES = 32
_SAMPLED_ITEMS = 4
_SAMPLED_NUMBERS = 64  # of an entry that is an array
_DEEPEST = 4  # datasets within datasets
_MOST_TABLES = 6
_ARRAYS = (np.ndarray, torch.Tensor)
_TABLES = (list, tuple, range, pd.DataFrame, datasets.Dataset, *_ARRAYS)


def describe_tables(dataset: Any) -> dict[str, str]:
    """For a state: a digest of each table in a dataset that has an entry for each item. No code of the user's runs.

    Such a table is the dataset itself, the indices of a ``Subset``, or a list of files. A dataset that can reorder
    itself when it gets an epoch or a state is left alone.
    """
    tables = list(_find_tables(dataset, "the items", _DEEPEST))[:_MOST_TABLES]
    return {DIGEST_OF + name[:80]: digest(list(map(_describe, _some_entries(table)))) for name, table in tables}


def _find_tables(dataset: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if type(dataset) in _TABLES or isinstance(dataset, _ARRAYS):  # and no subclass that loads items in its own way
        yield name, dataset
        return
    if not depth or own_state.has_state(dataset) or hasattr(dataset, "set_epoch") or (size := count(dataset)) is None:
        return
    for attribute, value in sorted(getattr(dataset, "__dict__", {}).items()):
        holds_parts = isinstance(value, list | tuple) and attribute in ("datasets", "tensors")  # as in torch's classes
        parts = (
            {f"{attribute}[{at}]": each for at, each in enumerate(value[:_MOST_TABLES])}
            if holds_parts
            else {attribute: value}
        )
        for part_name, part in parts.items():
            is_dataset = isinstance(part, torch.utils.data.Dataset | datasets.Dataset)
            if is_dataset or (isinstance(part, _TABLES) and count(part) == size):
                yield from _find_tables(part, f"{name}.{part_name}", depth - 1)


def _some_entries(table: Any) -> list[Any]:
    indices = _spread(table, _SAMPLED_ENTRIES)
    if isinstance(table, datasets.Dataset):
        return list(table.with_format("arrow")[indices].to_pylist())  # without decoding or transforms
    if isinstance(table, pd.DataFrame):
        return [table.iloc[index].tolist() for index in indices]
    return [table[index] for index in indices]


def _describe(value: Any, depth: int = _DEEPEST) -> object:
    """Plain values that are the same in another process, in another release of a library, and after a move."""
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return os.path.basename(text) if os.path.isabs(text) else text
    if value is None or isinstance(value, bytes | int | float):
        return value
    if isinstance(value, torch.Tensor) and (value.layout is not torch.strided or value.is_meta):
        return None
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        numbers = value.reshape(-1)
        return _describe(numbers[:: 1 + len(numbers) // _SAMPLED_NUMBERS].tolist(), depth and 1)
    if depth and isinstance(value, dict | list | tuple):
        entries = list(value.values()) if isinstance(value, dict) else value
        return [_describe(entries[at], depth - 1) for at in _spread(entries, _SAMPLED_NUMBERS)]
    return type(value).__name__


def _spread(table: Any, most: int) -> list[int]:
    """So many indices, from the first to the last."""
    size = len(table)
    return sorted({(size - 1) * number // (most - 1) for number in range(most)}) if size else []


def count(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


class Sampled(NamedTuple):
    """What one rank tells the others of its dataset."""

    size: int | None
    tables: str  # empty if it has none
    items: str | None  # None if they cannot be loaded here
    are_items_steady: bool  # whether loading them again gives the same


def sample(dataset: Any) -> Sampled:
    """Items are loaded from a copy, since a dataset may count its calls, or open files that no worker may inherit."""
    tables = describe_tables(dataset)

    def sign_items(dataset: Any) -> str | None:
        with seeded(0):
            return sign([dataset[index] for index in _spread(dataset, _SAMPLED_ITEMS)])

    first = again = None
    if type(dataset) not in _TABLES:
        with suppress(Exception):  # as when it needs a worker, or has keys that are no numbers
            first, again = on_a_copy(lambda each: (sign_items(each), sign_items(each)), dataset)
    return Sampled(count(dataset), digest(tables) if tables else "", first, first is not None and first == again)


def are_copies(ranks: list[Sampled]) -> bool | None:
    """None if the samples do not tell."""
    sizes, tables, items, _ = map(set, zip(*ranks))
    if len(sizes) > 1:
        return False
    if len(items) == 1 and None not in items:
        return True
    are_items_other = all(each.are_items_steady for each in ranks)
    if tables == {""}:
        return False if are_items_other else None
    if len(tables) > 1:
        return False
    return None if are_items_other else True  # the same tables, from which each rank may make its own items
