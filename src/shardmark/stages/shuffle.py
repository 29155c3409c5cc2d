"""Permutes fixed windows. The source below fills them from several places, so the stage itself knows no files."""

import itertools
from dataclasses import replace

from shardmark.checkpoint.cursor import START, Count, require
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.lane import Lane, Shuffling
from shardmark.pipeline.node import AnyNode, Blocks, Stage, StageCursor
from shardmark.pipeline.stream import RowStream

_BLOCK_BYTES = 1 << 20  # a window is gathered in pieces this large, and never copied whole


class ShuffleCursor(StageCursor, frozen=True):
    """``input`` is where the window begins."""

    window: Count  # its number
    rows_out: Count


class Shuffle(Stage[ShuffleCursor]):
    start = ShuffleCursor(START, 0, 0)

    def __init__(self, parent: AnyNode, shuffling: Shuffling) -> None:
        super().__init__(parent, "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling))
        self.shuffling = shuffling

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, shuffling=self.shuffling)

    def blocks(self, rows: RowStream, lane: Lane, cursor: ShuffleCursor) -> Blocks[ShuffleCursor]:
        rows_out = cursor.rows_out
        for number in itertools.count(cursor.window):
            window_start = rows.bookmark()
            window = rows.next(self.shuffling.buffer_size)
            require(not rows_out or (window and rows_out < len(window)), "a cursor lies beyond its shuffle window")
            if window is None:
                return
            size = len(window)
            order = permutation(size, derive_seed(self.shuffling.seed, lane.key, lane.index, number))
            nbytes = 0 if window.table is None else window.nbytes
            step = 1 + size * _BLOCK_BYTES // (1 + nbytes)
            for start in range(rows_out, max(size, 1), step):
                block = window.pick(order[start : start + step], nbytes)
                if start:
                    block.skips = ()
                if start + step < size:
                    yield block, ShuffleCursor(window_start, number, start + step)
            del window  # before the last block waits to be used up
            yield block, ShuffleCursor(rows.bookmark(), number + 1, 0)
            rows_out = 0
