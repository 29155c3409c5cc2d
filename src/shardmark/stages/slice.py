"""``take`` and ``skip`` of a recipe, where they cannot be moved down to the files.

Each lane takes or skips its share of the samples. The input is the same in every epoch and under any later stages, so
``take(n)`` and ``skip(n)`` of one recipe split it in two.
"""

from dataclasses import replace

from shardmark.checkpoint.cursor import START
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, Stage
from shardmark.pipeline.stream import RowStream
from shardmark.stages.file_order import SliceCursor

_ROWS = 64


class Slice(Stage[SliceCursor]):
    start = SliceCursor(START, 0)

    def __init__(self, parent: AnyNode, count: int, takes: bool) -> None:
        super().__init__(parent, f"{'take' if takes else 'skip'}({count})")
        self.count = count
        self.takes = takes
        self.sets_gauge = takes
        self.endless = parent.endless and not takes

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return Slice(inputs[""], self.count, self.takes)

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, key=(0,), passes=0, shuffling=None, run=1, weights=None, scope=(*lane.scope, *lane.key))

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
