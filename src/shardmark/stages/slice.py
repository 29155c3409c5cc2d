"""``take`` and ``skip`` of a recipe, where they cannot be moved down to the files.

Each lane takes or skips its share of the samples. The input is the same in every epoch and under any later stages, so
``take(n)`` and ``skip(n)`` of one recipe split it in two.
"""

from dataclasses import replace

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import Stage
from shardmark.pipeline.stream import RowStream
from shardmark.stages.file_order import SliceCursor

_ROWS = 64


class Slice(Stage[SliceCursor]):
    start = SliceCursor(START, 0)
    kind = Kind.FILTERS
    needs_file_order = True
    tells_time = False

    def __init__(self, parent: AnyNode, count: int, takes: bool) -> None:
        super().__init__(parent, f"{'take' if takes else 'skip'}({count})")
        self.count = count
        self.takes = takes
        self.sets_gauge = takes
        self.endless = parent.endless and not takes

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return Slice(inputs[""], self.count, self.takes)

    def input_needs(self, needs: Needs) -> Needs:
        return Needs(needs.lanes, needs.lanes, 1, needs.branch, needs.depth, feeds_samples=False, is_sliced=True)

    def estimate(self, inputs: Size) -> Size:
        return inputs.at_most(self.count) if self.takes else inputs

    def count_teams(self, look: Look, needs: Needs) -> int:
        return 1 if look.is_small(self) and not self.parent.endless else needs.lanes

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, key=(0,), passes=0, scope=(*lane.scope, *lane.key))

    def blocks(self, rows: RowStream, lane: Lane, cursor: SliceCursor) -> Blocks[SliceCursor]:
        share = self.count // lane.count + (lane.index < self.count % lane.count)
        rows_in = cursor.rows_in
        while block := rows.next(max(0, min(_ROWS, share - rows_in)) if self.takes else _ROWS):
            kept = block if self.takes else block.cut(min(len(block), max(0, share - rows_in)), len(block))
            if self.takes:
                lane.gauge.before, lane.gauge.after = rows_in / self.count, (rows_in + len(block)) / self.count
            rows_in += len(block)
            yield replace(kept, skips=block.skips), SliceCursor(rows.bookmark(), rows_in)
        if rows_in < share and lane.count > 1:
            lane.context.retrier(0).warn(
                f"Some lanes have fewer samples than their share of {self.label}, so it counts fewer in all. "
                "Put it before the shuffle and the filters, or use fewer lanes=."
            )
