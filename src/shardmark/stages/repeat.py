"""Passes over the input, one after another. Each lane counts its own."""

import itertools
import math
from dataclasses import replace
from typing import Annotated

import msgspec

from shardmark.checkpoint.cursor import Cursor, parse_cursor, require
from shardmark.checkpoint.plan import NodePlan, RepeatPlan
from shardmark.errors import DataError
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.needs import Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import SingleInput


class RepeatCursor(Cursor, frozen=True):
    passes: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]  # that are over
    input: object  # the input's cursor in the current pass


class Repeat(SingleInput[RepeatCursor]):
    """``times`` is None for passes without end. After a change, it goes on with its ``first_pass``."""

    cursor_type = RepeatCursor
    runs_as_team = True
    tells_time = True
    keeps_neighbours = True
    gives_rows_once = False
    touches_values = False

    def __init__(self, parent: AnyNode, times: int | None, first_pass: int = 0) -> None:
        super().__init__(parent, f"repeat({times})")
        self.times = self.passes = times
        self.first_pass = first_pass
        self.repeats_rows = times is None or times > 1
        self.endless = times is None or (parent.endless and times > 0)

    def simplified(self) -> AnyNode:
        parent = self.parent.simplified()
        return self.with_parent(parent) if self.times == 0 else _repeated_low_down(parent, self.times)

    def count_rows(self, input_rows: int) -> int:
        return input_rows * (self.times or 0)

    def estimate(self, inputs: Size) -> Size:
        return inputs.times(math.inf if self.times is None and any(inputs) else self.times or 0)

    def input_needs(self, needs: Needs) -> Needs:
        return replace(super().input_needs(needs), needs_equal_lanes=True, needs_file_order=needs.needs_file_order)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> RepeatPlan:
        return RepeatPlan(inputs[""], self.times)

    def fits(self, plan: NodePlan) -> bool:
        return isinstance(plan, RepeatPlan) and plan.times == self.times

    def following(self, plan: RepeatPlan, inputs: dict[str, AnyNode]) -> AnyNode:
        return Repeat(inputs[""], plan.times, plan.first_pass)

    def input_cursors(self, cursor: RepeatCursor) -> list[tuple[AnyNode, object]]:
        require(self.times is None or cursor.passes < self.times, "a cursor lies beyond the last pass")
        return [(self.parent, cursor.input)]

    def time_of(self, saved: object) -> float:
        cursor = parse_cursor(RepeatCursor, saved)
        return (cursor.passes + self.parent.time_of(cursor.input)) / (self.times or 1) if cursor else 0.0

    def open(self, lane: Lane, cursor: RepeatCursor | None) -> Blocks[RepeatCursor]:
        if self.times is not None and self.times <= 0:
            return iter(())
        cursor = cursor or RepeatCursor(self.first_pass if lane.is_continued else 0, None)
        inner = replace(lane, gauge=Gauge())
        blocks = self.parent.resume(self._in_pass(inner, cursor.passes), cursor.input)
        return self._gauged(self._passes(inner, cursor.passes, blocks), inner.gauge, lane)

    def _gauged(self, blocks: Blocks[RepeatCursor], of_pass: Gauge, lane: Lane) -> Blocks[RepeatCursor]:
        """Without an end, it counts passes."""
        for block, cursor in blocks:
            earlier = cursor.passes / lane.count
            lane.gauge.before = (earlier + of_pass.before) / (self.times or 1)
            lane.gauge.after = (earlier + of_pass.after) / (self.times or 1)
            yield block, cursor

    def _in_pass(self, lane: Lane, number: int) -> Lane:
        is_continued = lane.is_continued and number == self.first_pass
        passes = lane.passes * (self.times or 1) + number
        return replace(lane, key=(*lane.key, number), passes=passes, is_repeated=True, is_continued=is_continued)

    def _passes(self, lane: Lane, first: int, blocks: Blocks[object]) -> Blocks[RepeatCursor]:
        empty_passes = 0
        for number in itertools.count(first):
            empty_passes += 1
            for block, after in blocks:
                if block.tags:
                    empty_passes = 0
                yield block, RepeatCursor(number, after)
            if number + 1 == self.times:
                return
            if self.times is None and empty_passes == lane.count + 1:
                self._require_rows(self._in_pass(lane, number))
            blocks = self.parent.resume(self._in_pass(lane, number + 1), None)

    def _require_rows(self, lane: Lane) -> None:
        """This lane's shares have long been empty. That is no fault as long as another lane's is not."""
        streams = (self.parent.stream(replace(lane, index=index)) for index in range(lane.count))
        if not any(stream.take(1).tags for stream in streams):
            source = f"Source {lane.branch!r}" if lane.branch else "The source"
            raise DataError(
                f"{source} gives no samples, so it cannot be repeated. Check its files, exclude= and filters. pack "
                "needs at least one whole sequence. To leave a source of a mixture out, give it weight 0."
            )


def _repeated_low_down(node: AnyNode, times: int | None) -> AnyNode:
    """Put a repeat below the stages that do not care where a pass ends, or that would lose rows there."""
    if isinstance(node, SingleInput) and node.comes_after_repeat and not node.endless:
        return node.with_parent(_repeated_low_down(node.parent, times))
    return Repeat(node, times)
