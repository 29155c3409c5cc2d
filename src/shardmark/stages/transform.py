"""map and filter: users' functions, run on fixed blocks of a lane under seeded generators."""

import sys
from dataclasses import replace

from shardmark.checkpoint.cursor import START, Count
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import no_rows
from shardmark.pipeline.lane import Lane, all_columns
from shardmark.pipeline.node import AnyNode, Blocks, Stage, StageCursor
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.stream import RowStream
from shardmark.stages.transform_call import Call, Caller

_ROWS = 32  # under one seed: seeding costs more than most functions


class TransformCursor(StageCursor, frozen=True):
    rows_in: Count  # that the input has given


class Transform(Stage[TransformCursor]):
    start = TransformCursor(START, 0)

    def __init__(self, parent: AnyNode, call: Call) -> None:
        settings = f"batch_size={call.batch_size}" if call.batched else ""
        if call.batched and call.drop_last_batch:
            settings += ", drop_last_batch"
        super().__init__(parent, f"{'filter' if call.filters else 'map'}({settings})")
        self.call = call
        self.keeps_count = not (call.filters or call.batched or call.skips_errors or self.policy.skip)
        self.block_rows = _ROWS
        if call.batched:
            self.block_rows = max(0, call.batch_size or 0) or sys.maxsize
        if self.block_rows == sys.maxsize and parent.endless:
            raise ValueError("An endless stream does not fit into one batch: give a batch_size.")
        self._depth = len(parent.find(Transform))  # so that two functions get different seeds

    def calls_functions(self) -> bool:
        return True

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=all_columns)

    def blocks(self, rows: RowStream, lane: Lane, cursor: TransformCursor) -> Blocks[TransformCursor]:
        caller = Caller(self.call, lane)
        least = self.block_rows if self.call.batched and self.call.drop_last_batch else 1
        rows_in = cursor.rows_in
        while block := rows.next(self.block_rows):
            result = no_rows()
            if len(block) >= least:
                first_index = rows_in * lane.count + lane.index  # unique over all lanes
                indices = range(first_index, first_index + len(block) * lane.count, lane.count)
                with seeded(derive_seed(lane.seed, lane.key, lane.index, self._depth, rows_in)):
                    result = caller.apply(block, indices)
            result.skips = block.skips + result.skips
            rows_in += len(block)
            yield result, TransformCursor(rows.bookmark(), rows_in)
