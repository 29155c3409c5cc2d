"""The one protocol of sources and stages. A recipe is a tree of such nodes, and each lane opens that tree anew.

``node.open(lane, cursor)`` yields blocks, each with the cursor after it. Opened at that cursor, the node yields the
rows that follow. None is the start. Nodes do not change while they run, so all lanes can share them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import msgspec
from typing_extensions import Self

from shardmark.checkpoint.cursor import START, Bookmark, Count, Cursor, parse_cursor
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.state import Fingerprint
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import FaultPolicy, Gauge, Lane
from shardmark.pipeline.stream import RowStream

C = TypeVar("C")
Blocks = Iterator[tuple[Block, C]]


class Node(ABC, Generic[C]):
    """A source or a stage, whose cursors are of type ``C``."""

    cursor_type: Any  # ``C`` again, for validation
    policy: FaultPolicy
    endless = False
    keeps_count = False  # it gives one row for each of its input's

    @abstractmethod
    def open(self, lane: Lane, cursor: C | None) -> Blocks[C]:
        """Open the inputs at once, so that they start to read ahead, and return the lazy blocks."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """Everything about this node and those below it that decides the order."""

    def inputs(self) -> dict[str, "AnyNode"]:
        """By the name of their branch; a stage's one input is named ""."""
        return {}

    def with_inputs(self, inputs: dict[str, "AnyNode"]) -> "AnyNode":
        """A copy that reads from other nodes."""
        return self

    def progress(self, saved: object) -> float:
        """About how far through its input a cursor is, from 0 to 1. It is of use only under a shuffle in order 2."""
        cursor: C | None = parse_cursor(self.cursor_type, saved)
        inner = [] if cursor is None else self.input_cursors(cursor)
        return max((node.progress(each) for node, each in inner), default=0.0)

    def input_cursors(self, cursor: C) -> list[tuple["AnyNode", object]]:
        """The inputs' cursors within this node's."""
        return []

    def resume(self, lane: Lane, saved: object) -> Blocks[object]:
        """As ``open``, for a cursor that may have come through JSON."""
        return self.open(lane, parse_cursor(self.cursor_type, saved))

    def stream(self, lane: Lane, bookmark: Bookmark = START) -> RowStream:
        lane = replace(lane, gauge=Gauge())
        checker = lane.checker if self.calls_functions() else None
        rows = RowStream(self.resume(lane, bookmark.cursor), self.policy, bookmark, checker, lane.gauge)
        rows.may_end_early = bool(lane.checker and lane.checker.changes)
        return rows

    def calls_functions(self) -> bool:
        """Whether its rows depend on a function of the user's, which may have been edited since a state was saved."""
        return any(node.calls_functions() for node in self.inputs().values())

    def cursors(self, saved: object) -> Iterator[tuple["AnyNode", Any]]:
        """Validate a saved cursor, and yield it and all those within it, each with its node."""
        cursor: C | None = parse_cursor(self.cursor_type, saved)
        if cursor is not None:
            yield self, cursor
            for node, inner in self.input_cursors(cursor):
                yield from node.cursors(inner)

    def nodes(self, name: str = "") -> Iterator[tuple[str, "AnyNode"]]:
        """This node and all below it, each with the name of its branch."""
        yield name, self
        for label, node in self.inputs().items():
            yield from node.nodes(branch_name(name, label))

    def main_line(self) -> Iterator["AnyNode"]:
        """This node and those below it, down to a source or to a node with several inputs."""
        yield self
        if parent := self.inputs().get(""):
            yield from parent.main_line()

    def find(self, kind: type["N"]) -> list["N"]:
        """The nodes of a class, from this one down."""
        return [node for _, node in self.nodes() if isinstance(node, kind)]


AnyNode = Node[Any]
N = TypeVar("N", bound=AnyNode)


class SingleInput(Node[C]):
    """A node with one input. ``label`` is its line in the fingerprint; one that cannot change the order has none."""

    def __init__(self, parent: AnyNode, label: str) -> None:
        self.parent = parent
        self.label = label
        self.policy = parent.policy
        self.endless = parent.endless

    def fingerprint(self) -> Fingerprint:
        lines = self.parent.fingerprint()
        if self.label:
            lines[""] = [*lines[""], self.label]
        return lines

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.parent}

    def with_parent(self, parent: AnyNode) -> Self:
        node = copy.copy(self)
        node.parent = parent
        node.endless = self.endless or parent.endless
        return node

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return self.with_parent(inputs[""])


class StageCursor(Cursor, frozen=True):
    """Where a stage takes up its input again. A stage that has more to remember adds fields."""

    input: Bookmark


class WindowCursor(StageCursor, frozen=True):
    """Of a stage that gives out a whole window at a time. ``input`` is where the next one begins."""

    window: Count  # its number


S = TypeVar("S", bound=StageCursor)


class Stage(SingleInput[S]):
    """A node that takes rows from its input and yields others. Most stages are of this kind.

    To resume exactly, it must take amounts that depend on nothing but its cursor and the rows, and pass each of the
    input's skips on once.
    """

    start: S  # the cursor in front of the first row
    sets_gauge = False

    @abstractmethod
    def blocks(self, rows: RowStream, lane: Lane, cursor: S) -> Blocks[S]:
        """The output from ``cursor`` on. ``rows`` stands at ``cursor.input``."""

    def input_lane(self, lane: Lane) -> Lane:
        """What the input is told. A stage that reads columns must ask for them here."""
        return lane

    def open(self, lane: Lane, cursor: S | None) -> Blocks[S]:
        cursor = cursor or self.start
        rows = self.parent.stream(self.input_lane(lane), cursor.input)
        return self._gauged(self.blocks(rows, lane, cursor), rows, lane.gauge)

    def starting_at(self, bookmark: Bookmark) -> S:
        """The cursor from which it begins afresh, on an input that is under way."""
        return msgspec.structs.replace(self.start, input=bookmark)

    def _gauged(self, blocks: Blocks[S], rows: RowStream, gauge: Gauge) -> Blocks[S]:
        """A block is as far as the input that was taken for it. A stage that holds much back sets the gauge itself."""
        rows.load()
        gauge.after = rows.done
        for item in blocks:
            if not self.sets_gauge:
                gauge.before, gauge.after = gauge.after, rows.done
            yield item

    @property
    def cursor_type(self) -> type[S]:
        return type(self.start)

    def input_cursors(self, cursor: S) -> list[tuple[AnyNode, object]]:
        return [(self.parent, cursor.input.cursor)]


class BlockStage(SingleInput[object]):
    """A node that changes each block by itself, and so needs no cursor but its input's."""

    cursor_type = object

    @property
    def keeps_count(self) -> bool:  # type: ignore[override]
        return not self.policy.skip

    @abstractmethod
    def converter(self, lane: Lane) -> Callable[[Block], Block]:
        """The function that changes this lane's blocks."""

    def input_lane(self, lane: Lane) -> Lane:
        return lane

    def open(self, lane: Lane, cursor: object) -> Blocks[object]:
        convert = self.converter(lane)
        blocks = self.parent.resume(self.input_lane(lane), cursor)
        return ((convert(block), after) for block, after in blocks)

    def input_cursors(self, cursor: object) -> list[tuple[AnyNode, object]]:
        return [(self.parent, cursor)]
