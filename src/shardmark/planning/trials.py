"""Runs a part of a recipe before the run starts. Users' functions then run in a copy of the process."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.forking import copy_with_same_models, in_a_fork, needs_this_process
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream

A = TypeVar("A")
T = TypeVar("T")


def unnoticed(node: AnyNode, function: Callable[[A], T], argument: A) -> T:
    """Call a function that opens a node, in such a way that no code of the user's can remember it.

    The function must get at the node through its argument.
    """
    if not node.runs_user_code():
        return function(argument)
    try:
        return in_a_fork(partial(function, argument))
    except Exception as error:
        if not needs_this_process(error):
            raise
    return function(copy_with_same_models(argument))


def read_on_trial(node: AnyNode, lane: Lane, read: Callable[[RowStream], T]) -> T:
    """What ``read`` makes of the rows of a node that has been built for one lane."""

    def run(node: AnyNode) -> T:
        with closing(ProcessContext([0], lane.context.origins)) as context:
            return read(node.stream(replace(lane, context=context)))

    return unnoticed(node, run, node)
