"""What the nodes with several inputs share. Each makes *draws*, and a draw takes the next row of one input."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmark.checkpoint.cursor import START, Bookmark, Count, Cursor
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.plan import MixturePlan
from shardmark.checkpoint.state import Fingerprint
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Node
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source


class DrawCursor(Cursor, frozen=True):
    draws: Count
    bookmarks: dict[str, Bookmark]  # of the inputs that have been opened
    spent: tuple[str, ...]  # the inputs that have run out


FIRST_DRAW = DrawCursor(0, {}, ())


class Combination(Node[DrawCursor]):
    cursor_type: Any = DrawCursor
    _seed = 0  # of its draws
    _own_seed: int | None = None

    def __init__(self, sources: Mapping[str, AnyNode], label: str) -> None:
        self.sources = dict(sources)
        self.label = label
        self._bytes: list[int] | None = None
        policies = [node.policy for node in sources.values()]
        self.policy = max(policies, key=lambda policy: (policy.skip, policy.max_skipped))

    def inputs(self) -> dict[str, AnyNode]:
        return self.sources

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        node = copy.copy(self)
        node.sources = inputs
        node._bytes = None
        return node

    def with_seed(self, seed: int) -> AnyNode:
        node = super().with_seed(seed)
        assert isinstance(node, Combination)
        node._seed = seed if self._own_seed is None else self._own_seed
        return node

    def fingerprint(self) -> Fingerprint:
        lines = {"": [self.label]}
        for name, node in self.sources.items():
            lines |= {branch_name(name, inner): value for inner, value in node.fingerprint().items()}
            *_, bottom = node.main_line()
            if isinstance(bottom, Combination):
                lines[name] = lines[name] + bottom.lines_when_nested()
        return lines

    def derive_features(self) -> Mapping[str, Any] | None:
        first, *others = (node.features for node in self.sources.values())
        return first if all(each == first for each in others) else None

    def describe(self) -> list[str]:
        inputs = (f"{name!r}: {' > '.join(node.describe())}" for name, node in self.sources.items())
        return [f"{self.label} of {{{', '.join(inputs)}}}"]

    def overall(self, done: list[float]) -> float:
        """How far it is, given how far its inputs are."""
        if self._bytes is None:
            self._bytes = [sum(each.included_bytes for each in node.find(Source)) for node in self.sources.values()]
        return sum(map(operator.mul, done, self._bytes)) / sum(self._bytes)

    def lines_when_nested(self) -> list[str]:
        """What the fingerprint says of this node only when it is within another combination."""
        return []

    def input_lane(self, lane: Lane, name: str) -> Lane:
        return replace(lane, key=(*lane.key, name), branch=branch_name(lane.branch, name))


class Draws:
    """One lane's way through a combination's inputs. An input is opened when it is first needed."""

    def __init__(self, node: Combination, lane: Lane, cursor: DrawCursor) -> None:
        self.count = cursor.draws
        self.bookmarks = dict(cursor.bookmarks)
        self.spent = set(cursor.spent)
        self._node = node
        self._lane = lane
        self._streams: dict[str, RowStream] = {}
        self._gauged: set[str] = set()
        if lane.only_verifies:
            for name in sorted(node.sources.keys() & cursor.bookmarks.keys() - self.spent):
                self.stream(name).load()

    def note_count(self, plan: MixturePlan) -> None:
        """Tell the lane how far its main mixture has drawn, since new weights can begin no earlier."""
        if plan.is_main:
            self._lane.weights.draws = max(self._lane.weights.draws, self.count)

    def stream(self, name: str) -> RowStream:
        if name not in self._streams:
            self.open(name, self._node.sources[name], self.bookmarks.get(name, START))
        return self._streams[name]

    def open(self, name: str, node: AnyNode, bookmark: Bookmark) -> None:
        """From here on, take the rows of this name from a node."""
        self._streams[name] = node.stream(self._node.input_lane(self._lane, name), bookmark)

    def cursor(self) -> DrawCursor:
        """After a block. It also sets the lane's gauge."""
        lane = self._lane
        for name in self._streams.keys() - self._gauged:
            lane.done[branch_name(lane.branch, name)] = self._streams[name].done_at_first
        self._gauged = set(self._streams)
        lane.gauge.before = self._overall()
        for name, stream in self._streams.items():
            lane.done[branch_name(lane.branch, name)] = stream.done
        lane.gauge.after = lane.done[lane.branch] = self._overall()
        bookmarks = self.bookmarks | {name: stream.bookmark() for name, stream in self._streams.items()}
        return DrawCursor(self.count, bookmarks, tuple(sorted(self.spent)))

    def _overall(self) -> float:
        lane = self._lane
        return self._node.overall([lane.done.get(branch_name(lane.branch, name), 0) for name in self._node.sources])


def slots_by_input(picks: Sequence[str]) -> dict[str, list[int]]:
    """Which rows of a block each input is to fill."""
    slots: dict[str, list[int]] = {}
    for slot, name in enumerate(picks):
        slots.setdefault(name, []).append(slot)
    return slots
