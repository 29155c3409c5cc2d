"""Permutes fixed windows. The source below fills them from several places, so the stage itself knows no files."""

import itertools
from dataclasses import replace

from shardmark.checkpoint.chain import Shuffling
from shardmark.checkpoint.cursor import START, Count, require
from shardmark.order.seeds import derive_seed, permutation
from shardmark.order.sizes import SIZES
from shardmark.pipeline.checks import sum_of_origins
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, Stage, StageCursor
from shardmark.pipeline.stream import RowStream


class ShuffleCursor(StageCursor, frozen=True):
    """``input`` is where the window begins."""

    window: Count  # its number
    rows_out: Count
    check: Count = 0  # of those rows


class Shuffle(Stage[ShuffleCursor]):
    start = ShuffleCursor(START, 0, 0)
    sets_gauge = True
    keeps_count = True

    def __init__(self, parent: AnyNode, shuffling: Shuffling) -> None:
        super().__init__(parent, "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling))
        self.shuffling = shuffling

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, shuffling=self.shuffling)

    def blocks(self, rows: RowStream, lane: Lane, cursor: ShuffleCursor) -> Blocks[ShuffleCursor]:
        rows_out, saved_check = cursor.rows_out, cursor.check
        for number in itertools.count(cursor.window):
            window_start, done_before = rows.bookmark(), rows.done
            window = rows.next(self.shuffling.buffer_size)
            size = len(window) if window else 0
            order = permutation(size, derive_seed(self.shuffling.seed, lane.key, lane.index, number))
            total = sum_of_origins(window.tags[i] for i in order[:rows_out]) if window and rows.checker else 0
            if (
                saved_check
                and rows.checker
                and not rows.checker.holds(saved_check, total if rows_out <= size else None)
            ):
                rows_out = total = 0
            require(not rows_out or rows_out < size + bool(saved_check), "a cursor lies beyond its shuffle window")
            if window is None:
                return
            nbytes = 0 if window.table is None else window.nbytes
            step = 1 + size * SIZES.shuffled_block // (1 + nbytes)
            done_a_row = (rows.done - done_before) / max(1, size)
            for start in range(rows_out, max(size, rows_out + 1), step):
                block = window.pick(order[start : start + step], nbytes)
                if start:
                    block.skips = ()
                lane.gauge.before = done_before + start * done_a_row
                lane.gauge.after = lane.gauge.before + len(block) * done_a_row
                if start + step < size:
                    total += sum_of_origins(block.tags) if rows.checker else 0
                    check = rows.checker.check(total) if rows.checker else 0
                    yield block, ShuffleCursor(window_start, number, start + step, check)
            del window  # before the last block waits to be used up
            yield block, ShuffleCursor(rows.bookmark(), number + 1, 0)
            rows_out = saved_check = 0
