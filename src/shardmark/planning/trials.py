"""Runs a part of a recipe before the run starts. Users' functions then run in a copy of the process."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.forking import on_a_copy
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream

A = TypeVar("A")
T = TypeVar("T")


def unnoticed(node: AnyNode, function: Callable[[A], T], argument: A) -> T:
    """Call a function that opens a node, which it must get at through its argument."""
    return on_a_copy(function, argument) if node.runs_user_code() else function(argument)


def read_on_trial(node: AnyNode, lane: Lane, read: Callable[[RowStream], T]) -> T:
    """What ``read`` makes of the rows of a node that has been built for one lane."""

    def run(node: AnyNode) -> T:
        with closing(ProcessContext([0], lane.context.origins)) as context:
            return read(node.stream(replace(lane, context=context)))

    return unnoticed(node, run, node)
