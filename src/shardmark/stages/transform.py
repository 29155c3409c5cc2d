"""map and filter: users' functions, run on fixed blocks of a lane under seeded generators."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from shardmark.checkpoint.cursor import START, Count, parse_cursor
from shardmark.checkpoint.plan import Batching, Kind, NodePlan, StagePlan
from shardmark.errors import leaving_bad_data_to_the_run
from shardmark.order.seeds import derive_seed
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, join, no_rows
from shardmark.pipeline.global_generators import get_states, set_states, sign_states
from shardmark.pipeline.lane import Lane, all_columns
from shardmark.pipeline.needs import Counting, Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import first_code
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.stage import Stage, StageCursor
from shardmark.pipeline.stream import RowStream
from shardmark.stages import neighbours
from shardmark.stages.batches import Batches, BatchesByPlace, Waiting
from shardmark.stages.transform_call import Call, Caller

_ROWS = 32  # under one seed: seeding costs more than most functions
_LEAST_BATCHES_IF_DROPPED = 200  # for each lane, with drop_last_batch
_KEPT_BY_FILTER = 1 / 8  # a guess, which errs towards fewer lanes
_TRIAL_ROWS = 16
_GROWTH = 8  # a guess at how much more memory results take, such as lists of tokens


class TransformCursor(StageCursor, frozen=True):
    rows_in: Count  # that the function has been given
    waiting: Waiting | None = None
    time: float = 0  # as ``time_of`` gives it, if rows wait


class Transform(Stage[TransformCursor]):
    """A function with indices runs in one piece, unless its rows can be numbered by their origins."""

    start = TransformCursor(START, 0)
    keeps_neighbours = True

    def __init__(self, parent: AnyNode, call: Call, may_number_by_origin: bool = True) -> None:
        settings = f"batch_size={call.batch_size}" if call.batched else ""
        if call.batched and call.drop_last_batch:
            settings += ", drop_last_batch"
        super().__init__(parent, f"{'filter' if call.filters else 'map'}({settings})")
        self.call = call
        self.kind = Kind.FILTERS if call.filters else Kind.REGROUPS if call.batched else Kind.ONE_FOR_ONE
        self.skips_rows = call.skips_errors or self.policy.skip
        self.needs_file_order = call.with_indices
        self.block_rows = _ROWS
        if call.batched:
            self.block_rows = max(0, call.batch_size or 0) or sys.maxsize
        if self.block_rows == sys.maxsize and parent.endless:
            raise ValueError("An endless stream does not fit into one batch: give a batch_size.")
        self.most_rows_held = self.most_rows_in_one = None if self.block_rows == sys.maxsize else self.block_rows
        self._depth = len(parent.find(Transform))  # so that two functions get different seeds
        self._may_number_by_origin = may_number_by_origin
        self._numbers_of: Callable[[list[int]], list[int]] | None = None
        self._first_index = 0  # above 0 if a later ``skip`` has been moved below it
        self._batching: Batching | None = None

    @property
    def name_in_profile(self) -> str:
        method = "apply" if self.call.takes_rows else "filter" if self.call.filters else "map"
        return f"{method}({self.call.function_name})"

    def calls_functions(self) -> bool:
        return True

    @property
    def lets_code_pick_rows(self) -> bool:
        return self.kind is not Kind.ONE_FOR_ONE

    def derive_features(self) -> Mapping[str, Any] | None:
        return self.parent.features if self.call.filters else None

    @property
    def ignores_positions(self) -> bool:
        return self.kind is Kind.ONE_FOR_ONE and not self.call.with_indices

    @property
    def gives_rows_once(self) -> bool:  # type: ignore[override]
        """Whether a batched function does so shows in the origins of its rows."""
        return not self.needs_file_order and not self._needs_exact_batches

    @property
    def remedy(self) -> str:  # type: ignore[override]
        if self.needs_file_order:
            return "Use a column of the data in place of with_indices, or put costly stages after it."
        if self._needs_exact_batches:
            return "Give it a batch_size, and leave drop_last_batch out."
        return "Store the data in more files, or use a smaller batch_size." if self.call.batched else ""

    def limited(self, skip: int, take: int | None) -> AnyNode | None:
        if self.kind is not Kind.ONE_FOR_ONE or self.call.skips_errors:
            return None
        parent = self.parent.limited(skip, take)
        if parent is None:
            return None
        node = self.with_parent(parent)
        node._first_index += skip
        return node

    def without_counting(self, counting: Counting) -> AnyNode:
        node = self.with_parent(self.parent.without_counting(counting))
        *stages, bottom = node.parent.main_line()
        keeps_rows = all(stage.kind is Kind.ONE_FOR_ONE and stage.keeps_count for stage in stages)
        if self.needs_file_order and self._may_number_by_origin and keeps_rows:
            node._numbers_of = counting.number_rows(bottom)
            node.needs_file_order = node._numbers_of is None
        return node

    def held_bytes(self, input_row_bytes: float) -> float:
        if not self.call.batched:
            return _GROWTH * max(input_row_bytes, min(_ROWS * input_row_bytes, SIZES.worked_on))
        batches = self._batching.batches_to_mix if self._batching else 1
        return 2 * batches * (self.most_rows_in_one or 0) * input_row_bytes  # the rows, and as much for the results

    def estimate(self, inputs: Size) -> Size:
        return inputs.times(_KEPT_BY_FILTER) if self.call.filters else inputs

    # Planning

    @property
    def _needs_exact_batches(self) -> bool:
        return self.call.batched and (self.call.drop_last_batch or self.block_rows == sys.maxsize)

    @property
    def _gets_neighbours(self) -> bool:
        """Whether the rows of its batches follow each other in the files, as they do unless they were mixed before."""
        is_batched = self.call.batched and self.block_rows > 1
        return is_batched and all(node.keeps_neighbours for _, node in self.parent.nodes())

    def input_needs(self, needs: Needs) -> Needs:
        if self.needs_file_order or (self._gets_neighbours and self._needs_exact_batches):
            return needs.in_one_piece()
        below = super().input_needs(needs)
        return replace(below, batch_rows=max(below.batch_rows, self.block_rows)) if self._gets_neighbours else below

    def count_teams(self, look: Look, needs: Needs) -> int:
        if needs.lanes == 1 or self.needs_file_order or self.block_rows == sys.maxsize:
            return 1
        if self._gets_neighbours:
            return 1 if self._needs_exact_batches else neighbours.count_teams(self.parent, self.block_rows, look, needs)
        if self.kind is not Kind.REGROUPS or self.endless:
            return needs.lanes
        # A function that changes the number of rows may lose a remainder of each lane's short last batch.
        batches = _LEAST_BATCHES_IF_DROPPED if self.call.drop_last_batch else neighbours.LEAST_BATCHES
        teams = look.count_lanes_with(Size(batches * self.block_rows, 0), self.parent, needs.lanes)
        return teams if teams < needs.lanes and self._changes_rows(look) else needs.lanes

    def _changes_rows(self, look: Look) -> bool:
        """Tries the function on a few rows."""
        if self.call.drop_last_batch:
            return True
        trial = copy.copy(self)
        trial.block_rows = min(self.block_rows, _TRIAL_ROWS)
        with leaving_bad_data_to_the_run():
            return look.try_out(trial, _first_batch_changes_rows)
        return True

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        plan = super().plan(inputs, needs)
        plan = msgspec.structs.replace(plan, calls_function=True, takes_indices=self.call.with_indices)
        if not self._gets_neighbours:
            return plan
        batching = neighbours.plan_batching(plan.input, self.block_rows, needs, self._gets_places_in_turns())
        held = neighbours.count_rows_held(batching, self.block_rows) if batching else plan.most_rows_held
        return msgspec.structs.replace(plan, most_rows_held=held, batching=batching)

    def _gets_places_in_turns(self) -> bool:
        """Under a shuffle it does, unless another function hands it whole batches."""
        for node in self.parent.main_line():
            if node.kind is not Kind.ONE_FOR_ONE:
                return not (isinstance(node, Transform) and node.kind is Kind.REGROUPS and node._gets_neighbours)
        return True

    def following(self, plan: StagePlan, inputs: dict[str, AnyNode]) -> AnyNode:
        node = self.with_parent(inputs[""])
        node._batching = plan.batching
        node.has_long_blocks = bool(plan.batching)
        node.sets_gauge = bool(plan.batching and plan.batching.most_rows_waiting)
        return node

    # Running

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=all_columns)

    def time_of(self, saved: object) -> float:
        cursor = parse_cursor(TransformCursor, saved)
        return cursor.time if cursor and cursor.waiting else super().time_of(saved)

    def blocks(self, rows: RowStream, lane: Lane, cursor: TransformCursor) -> Blocks[TransformCursor]:
        if self.call.batched or lane.needs_time:  # the time of a row depends on the edges of its block
            return self._in_batches(rows, lane, cursor)
        return self._row_by_row(rows, lane, cursor.rows_in)

    def _row_by_row(self, rows: RowStream, lane: Lane, rows_in: int) -> Blocks[TransformCursor]:
        """Large rows go out before all that share their seed are done, unless the function has drawn a random number.

        The others then begin with that seed again, and so get the same random numbers as in one go.
        """
        caller = Caller(self.call, lane)
        while batch := rows.next_few(_ROWS - rows_in % _ROWS):
            done = rows_in % _ROWS
            with seeded(self._seed(lane, rows_in - done)):
                unused = sign_states() if done + len(batch) < _ROWS else None
                result = self._call_on(caller, batch, rows_in)
                rows_in += len(batch)
                if unused and unused != sign_states() and (rest := _next_unnoticed(rows, -rows_in % _ROWS)):
                    result = join([result, self._call_on(caller, rest, rows_in)])
                    rows_in += len(rest)
            yield result, TransformCursor(rows.bookmark(), rows_in)

    def _in_batches(self, rows: RowStream, lane: Lane, cursor: TransformCursor) -> Blocks[TransformCursor]:
        caller = Caller(self.call, lane)
        batches = Batches(rows, self.block_rows, ends_with_places=bool(self._batching))
        if self._batching and self._batching.most_rows_waiting:
            batches = BatchesByPlace(rows, self.block_rows, self._batching, cursor.waiting)
        rows_in = cursor.rows_in
        while True:
            results = []
            for batch in self._next_round(batches):
                with seeded(self._seed(lane, rows_in)):
                    results.append(self._call_on(caller, batch, rows_in))
                rows_in += len(batch)
            if not results:
                return
            bookmark, waiting = batches.cursor()
            time = 0.0
            if self.sets_gauge:
                reached, done = batches.reached()
                lane.gauge.before, lane.gauge.after = lane.gauge.after, done
                time = round(self.parent.time_at(reached), 9) if waiting else 0.0
            yield _in_turns(results), TransformCursor(bookmark, rows_in, waiting, time)

    def _next_round(self, batches: Batches) -> Iterator[Block]:
        """The batches whose results are given out together."""
        yield from islice(iter(batches.next, None), self._batching.batches_to_mix if self._batching else 1)
        if self._batching and self._batching.ends_rounds:
            yield from batches.end_round()

    def _seed(self, lane: Lane, rows_in: int) -> int:
        return derive_seed(lane.seed, lane.key, lane.index, self._depth, rows_in)

    def _call_on(self, caller: Caller, batch: Block, rows_in: int) -> Block:
        result = no_rows()
        if len(batch) >= (self.block_rows if self.call.batched and self.call.drop_last_batch else 1):
            result = caller.apply(batch, self._indices(batch, rows_in))
        result.skips = batch.skips + result.skips
        return result

    def _indices(self, batch: Block, rows_in: int) -> Sequence[int]:
        if self._numbers_of is None:
            return range(self._first_index + rows_in, self._first_index + rows_in + len(batch))
        numbers = self._numbers_of([first_code(tag) or 0 for tag in batch.tags])
        return [self._first_index + number for number in numbers]


def _next_unnoticed(rows: RowStream, count: int) -> Block | None:
    """The functions below seed the same generators, so their states are put back."""
    states = get_states()
    block = rows.next(count)
    set_states(states)
    return block


def _first_batch_changes_rows(rows: RowStream) -> bool:
    block = rows.load()
    _, cursor, _ = rows.held_between()
    return not (block and isinstance(cursor, TransformCursor) and 0 < len(block) == cursor.rows_in)


def _in_turns(blocks: list[Block]) -> Block:
    """One block, over which the rows of each of these are spread evenly."""
    if len(blocks) == 1:
        return blocks[0]
    spots = np.concatenate([(np.arange(len(block)) + 0.5) / max(1, len(block)) for block in blocks])
    return join(blocks).pick(np.argsort(spots, kind="stable"))
