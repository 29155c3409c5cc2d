"""Reads the shards below a shuffle in datasets' order, but without its threads.

A function that ran in those would draw its random numbers outside our seeds, and in an order that timing decides.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from shardmark.hf import tree
from shardmark.hf.tree import Step


def avoid_threads(top: Step) -> None:
    """Change a copy of a tree."""
    for step in tree.all_steps(top):
        if tree.kind_of(step) == "InterleavedShards" and step.ex_iterable.num_shards:
            step._interleave_shards = _InTurns(step._interleave_shards().ex_iterables).itself


class _InTurns:
    """It has as much of an iterable of datasets as the step above it uses."""

    def __init__(self, parts: list[Step]) -> None:
        self._parts = parts

    def itself(self) -> "_InTurns":
        return self

    def _init_state_dict(self) -> dict[str, Any]:
        return {"parts": [part._init_state_dict() for part in self._parts]}

    def __iter__(self) -> Iterator[Any]:
        return _in_turns([iter(part) for part in self._parts])

    def iter_arrow(self) -> Iterator[Any]:
        return _in_turns([part.iter_arrow() for part in self._parts])


def _in_turns(iterators: list[Iterator[Any]]) -> Iterator[Any]:
    waiting = deque(iterators)
    while waiting:
        iterator = waiting.popleft()
        if (item := next(iterator, None)) is not None:
            yield item
            waiting.append(iterator)
