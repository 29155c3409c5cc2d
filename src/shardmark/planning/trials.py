"""Runs a part of a recipe before the run starts. Users' functions then run in a copy of the process."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.forking import in_a_fork
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream

T = TypeVar("T")


def unnoticed(node: AnyNode, function: Callable[[], T]) -> T:
    """Call a function that opens a node, in such a way that no code of the user's can remember it."""
    return in_a_fork(function) if node.runs_user_code() else function()


def read_on_trial(node: AnyNode, lane: Lane, read: Callable[[RowStream], T]) -> T:
    """What ``read`` makes of the rows of a node that has been built for one lane."""

    def run() -> T:
        with closing(ProcessContext([0], lane.context.origins)) as context:
            return read(node.stream(replace(lane, context=context)))

    return unnoticed(node, run)
