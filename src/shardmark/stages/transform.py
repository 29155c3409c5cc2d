"""map and filter: users' functions, run on fixed blocks of a lane under seeded generators."""

import copy
import sys
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import START, Count
from shardmark.checkpoint.plan import Kind, NodePlan, StagePlan
from shardmark.errors import DataError, FetchError
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import no_rows
from shardmark.pipeline.lane import Lane, all_columns
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.stage import Stage, StageCursor
from shardmark.pipeline.stream import RowStream
from shardmark.stages.transform_call import Call, Caller

_ROWS = 32  # under one seed: seeding costs more than most functions
_LEAST_BATCHES = 8  # for each lane, of a function that changes the number of rows
_LEAST_BATCHES_IF_DROPPED = 200  # the same with drop_last_batch
_KEPT_BY_FILTER = 1 / 8  # a guess, which errs towards fewer lanes
_TRIAL_ROWS = 16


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
        self.kind = Kind.FILTERS if call.filters else Kind.REGROUPS if call.batched else Kind.ONE_FOR_ONE
        self.skips_rows = call.skips_errors or self.policy.skip
        self.block_rows = _ROWS
        if call.batched:
            self.block_rows = max(0, call.batch_size or 0) or sys.maxsize
        if self.block_rows == sys.maxsize and parent.endless:
            raise ValueError("An endless stream does not fit into one batch: give a batch_size.")
        self.most_rows_held = self.most_rows_in_one = None if self.block_rows == sys.maxsize else self.block_rows
        self._depth = len(parent.find(Transform))  # so that two functions get different seeds

    def calls_functions(self) -> bool:
        return True

    @property
    def ignores_positions(self) -> bool:
        return self.kind is Kind.ONE_FOR_ONE and not self.call.with_indices

    def limited(self, skip: int, take: int | None) -> AnyNode | None:
        if self.kind is not Kind.ONE_FOR_ONE or self.call.skips_errors:
            return None
        parent = self.parent.limited(skip, take)
        return parent and self.with_parent(parent)

    def estimate(self, inputs: Size) -> Size:
        return inputs.times(_KEPT_BY_FILTER) if self.call.filters else inputs

    def count_teams(self, look: Look, needs: Needs) -> int:
        """A function that changes the number of rows may lose a remainder of each lane's short last batch."""
        if self.kind is not Kind.REGROUPS or needs.lanes == 1 or self.endless:
            return needs.lanes
        batches = _LEAST_BATCHES_IF_DROPPED if self.call.drop_last_batch else _LEAST_BATCHES
        teams = look.count_lanes_with(Size(batches * self.block_rows, 0), self.parent, needs.lanes)
        return teams if teams < needs.lanes and self._changes_rows(look) else needs.lanes

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return msgspec.structs.replace(super().plan(inputs, needs), calls_function=True)

    def _changes_rows(self, look: Look) -> bool:
        """Tries the function on a few rows."""
        if self.call.drop_last_batch:
            return True
        trial = copy.copy(self)
        trial.block_rows = min(self.block_rows, _TRIAL_ROWS)
        try:
            for block, cursor in look.try_out(trial):
                if isinstance(cursor, TransformCursor) and cursor.rows_in:
                    return len(block) != cursor.rows_in
        except FetchError:
            raise
        except DataError:  # the run itself will say so, if it fails there too
            pass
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
