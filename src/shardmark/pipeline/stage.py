"""The bases of nodes that have one input. A new stage subclasses ``Stage`` or ``BlockStage``."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from typing_extensions import Self

from shardmark.checkpoint.cursor import START, Bookmark, Count, Cursor, parse_cursor
from shardmark.checkpoint.plan import Kind, NodePlan, StagePlan
from shardmark.checkpoint.state import Fingerprint
from shardmark.order.draws import Schedule
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks, C, Node
from shardmark.pipeline.stream import RowStream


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

    def describe(self) -> list[str]:
        return [*self.parent.describe(), *filter(None, [self.label])]

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.parent}

    def with_parent(self, parent: AnyNode) -> Self:
        node = copy.copy(self)
        node.parent = parent
        node.endless = self.endless or parent.endless
        return node

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return self.with_parent(inputs[""])

    def mixture_weights(self) -> Schedule | None:
        return None if self.needs_file_order else self.parent.mixture_weights()

    @property
    def ignores_positions(self) -> bool:
        """Whether it treats a row alike wherever that stands, so that it does not matter where a pass ends."""
        return self.kind is Kind.ONE_FOR_ONE

    @property
    def passes_order_on(self) -> bool:
        return self.ignores_positions and not self.skips_rows

    @property
    def keeps_neighbours(self) -> bool:  # type: ignore[override]
        return self.kind in (Kind.ONE_FOR_ONE, Kind.FILTERS)

    @property
    def gives_rows_once(self) -> bool:  # type: ignore[override]
        return self.kind is not Kind.REGROUPS and not self.needs_file_order

    @property
    def comes_after_repeat(self) -> bool:
        """Whether a ``repeat`` that follows it in the recipe is to run before it."""
        return self.ignores_positions

    def input_needs(self, needs: Needs) -> Needs:
        if not self.keeps_neighbours:
            return needs.regrouped()
        return replace(
            needs,
            feeds_shuffle=False,
            feeds_samples=needs.feeds_samples and self.ignores_positions,
            needs_file_order=needs.needs_file_order and self.ignores_positions,
            filter=needs.filter or (self if needs.batch_rows and self.kind is Kind.FILTERS else None),
            is_filtered=needs.is_filtered or self.kind is Kind.FILTERS,
        )

    def derive_features(self) -> Mapping[str, Any] | None:
        return self.parent.features if self.kind in (Kind.FILTERS, Kind.REORDERS) else None


class StageCursor(Cursor, frozen=True):
    """Where a stage takes up its input again. A stage that has more to remember adds fields."""

    input: Bookmark

    def step_down(self) -> Bookmark:
        """A place in the input in front of which all rows have been given out whole. A changed recipe goes on there."""
        return self.input

    def count_rows_out(self) -> int | None:
        """How many input rows after that place have been given out, if the cursor tells."""
        return None


class WindowCursor(StageCursor, frozen=True):
    """Of a stage that gives out a whole window at a time. ``input`` is where the next one begins."""

    window: Count  # its number


def parse_stage_cursor(plan: StagePlan, saved: object) -> StageCursor:
    """The cursor of a stage that the recipe may no longer have. Of an unknown class, only the first field is read."""
    known = [StageCursor]
    for kind in known:
        if kind.__name__ == plan.cursor:
            return parse_cursor(kind, saved) or StageCursor(START)
        known += kind.__subclasses__()
    unknown: _AnyCursor | None = parse_cursor(_AnyCursor, msgspec.to_builtins(saved))
    return StageCursor(unknown.input if unknown else START)


class _AnyCursor(msgspec.Struct, array_like=True):
    input: Bookmark


def moved_on(bookmark: Bookmark, rows: int, check: int) -> Bookmark:
    """A bookmark after so many more rows, whose check is given."""
    return Bookmark(bookmark.cursor, bookmark.rows + rows, checks.add(bookmark.check, check))


S = TypeVar("S", bound=StageCursor)


class Stage(SingleInput[S]):
    """A node that takes rows from its input and yields others. Most stages are of this kind.

    To resume exactly, it must take amounts that depend on nothing but its cursor and the rows, and pass each of the
    input's skips on once. The defaults of its declarations are safe for any stage, and only cost time or precision.
    """

    start: S
    """The cursor in front of the first row."""
    kind = Kind.REGROUPS
    most_rows_held: int | None = None
    """How many input rows can lie between a cursor's bookmark and the end of the block that follows it."""
    most_rows_in_one: int | None = None
    """How many input rows can go into one of its rows, if it regroups them."""
    least_input: Size | None = None
    """How much input a lane needs for the stage to lose next to nothing at the lane's end."""
    tells_time = True
    sets_gauge = False
    """Whether it says itself how far each block is, as a stage that gives out a window in several blocks must."""

    @abstractmethod
    def blocks(self, rows: RowStream, lane: Lane, cursor: S) -> Blocks[S]:
        """The output from ``cursor`` on. ``rows`` stands at ``cursor.input``."""

    def input_lane(self, lane: Lane) -> Lane:
        """What the input is told. A stage that reads columns must ask for them here, through ``Lane.wants``."""
        return lane

    def open(self, lane: Lane, cursor: S | None) -> Blocks[S]:
        cursor = cursor or self.start
        rows = self.parent.stream(self.input_lane(lane), cursor.input)
        return self._gauged(self.blocks(rows, lane, cursor), rows, lane.gauge)

    def _gauged(self, blocks: Blocks[S], rows: RowStream, gauge: Gauge) -> Blocks[S]:
        """A block is as far as the input that was taken for it."""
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

    def time_of(self, saved: object) -> float:
        cursor = parse_cursor(self.cursor_type, saved)
        return self.parent.time_at(cursor.input) if cursor else 0.0

    @property
    def keeps_count(self) -> bool:
        return self.kind in (Kind.ONE_FOR_ONE, Kind.REORDERS) and not self.skips_rows

    def count_teams(self, look: Look, needs: Needs) -> int:
        if self.least_input is None or needs.lanes == 1 or self.endless:
            return needs.lanes
        return look.count_lanes_with(self.least_input, self.parent, needs.lanes)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return StagePlan(
            inputs[""],
            self.label,
            self.kind,
            self.cursor_type.__name__,
            self.most_rows_held,
            self.most_rows_in_one,
            needs_file_order=self.needs_file_order,
            is_left_out=self.is_needless(needs),
            skips_rows=self.skips_rows,
        )

    def fits(self, plan: NodePlan) -> bool:
        return isinstance(plan, StagePlan) and plan.cursor == self.cursor_type.__name__


class BlockStage(SingleInput[Any]):
    """A node that changes each block by itself, and so needs no cursor but its input's."""

    cursor_type = object
    kind = Kind.ONE_FOR_ONE
    has_cursor = False
    runs_as_team = True
    tells_time = True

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

    @property
    def keeps_count(self) -> bool:
        return not self.policy.skip

    def limited(self, skip: int, take: int | None) -> AnyNode | None:
        parent = self.parent.limited(skip, take)
        return parent and self.with_parent(parent)

    def input_needs(self, needs: Needs) -> Needs:
        return needs
