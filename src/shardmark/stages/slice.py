"""``take`` and ``skip``, where they cannot be moved down to the files as bounds.

They count the rows that a single lane gives in the first epoch. So ``take(n)`` and ``skip(n)`` of one recipe split it
in two, on any lanes and under any later stages. ``take`` runs as that one lane. A ``skip`` of large data finds its rows
once, and the sources then leave them out by origin.
"""

import copy
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import START, Count
from shardmark.checkpoint.plan import Kind, NodePlan, StagePlan
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Counting, Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import Stage, StageCursor
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source

_ROWS = 64
_QUICK_ROWS = 100_000  # so many are soon read, even by every process


class SliceCursor(StageCursor, frozen=True):
    rows_in: Count


class Slice(Stage[SliceCursor]):
    """With ``rest_of``, a ``skip`` prefers to give that node's other rows, which are the parent's in another order.

    Unless it ``keeps_epoch``, random numbers below it are those of the first epoch.
    """

    start = SliceCursor(START, 0)
    kind = Kind.FILTERS
    needs_file_order = True
    tells_time = False
    most_rows_held = _ROWS
    _fixes_seed = False  # of the functions below it, since one of them could pick rows at random

    def __init__(
        self, parent: AnyNode, count: int, takes: bool, rest_of: AnyNode | None = None, keeps_epoch: bool = False
    ) -> None:
        name = "take" if takes else "skip" if rest_of is None else "without the first"
        super().__init__(parent, f"{name}({count})")
        self.count = count
        self.takes = takes
        self.sets_gauge = takes
        self.holds_rows_out = not takes
        self.endless = parent.endless and not takes
        self._rest_of = rest_of
        self._keeps_epoch = keeps_epoch
        self._sources_by_seed: dict[int, dict[str, AnyNode] | None] = {}  # its copies share this
        if keeps_epoch:
            return  # it is a step of a chain, which always warns
        if not takes:
            self.remedy = "Hold rows out before pack, repeat, mix, and any function that joins or cuts rows."
        elif count > _QUICK_ROWS:
            self.remedy = "Put take before any shuffle or filter, or end the run after so many steps instead."

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        node = self.with_parent(inputs[""])
        node.endless = node.parent.endless and not self.takes
        return node

    def with_seed(self, seed: int) -> AnyNode:
        """No loader's seed may decide which rows come first, since ``take`` and ``skip`` have different loaders."""
        node = copy.copy(self)
        below = (each for _, each in self.parent.nodes())
        node._fixes_seed = any(each.lets_code_pick_rows and each.kind is not Kind.REGROUPS for each in below)
        return node

    def reshuffles(self) -> bool:
        return self._keeps_epoch and super().reshuffles()

    def describe(self) -> list[str]:
        return super().describe() if self._rest_of is None else [*self._rest_of.describe(), f"less {self.count} rows"]

    def count_rows(self, input_rows: int) -> int | None:
        if self.parent.endless:
            return None
        return min(input_rows, self.count) if self.takes else max(0, input_rows - self.count)

    def without_counting(self, counting: Counting) -> AnyNode:
        parent = self.parent.without_counting(counting)
        is_large = not all(source.reader.is_small() for source in parent.find(Source))
        is_worth_it = not self.takes and (is_large or self._rest_of is not None)
        if not is_worth_it or not all(node.gives_rows_once for _, node in parent.nodes()):
            return self.with_inputs({"": parent})
        seed = 0 if self._fixes_seed else counting.seed
        if seed not in self._sources_by_seed:
            first_rows = Slice(parent, self.count, takes=True)
            first_rows._fixes_seed = self._fixes_seed
            self._sources_by_seed[seed] = counting.hold_out(first_rows)
        sources = self._sources_by_seed[seed]
        if sources is None:
            return self.with_inputs({"": parent})
        rest = parent if self._rest_of is None else self._rest_of.simplified().without_counting(counting)
        return rest.with_sources(sources)

    def input_needs(self, needs: Needs) -> Needs:
        return needs.in_one_piece()

    def estimate(self, inputs: Size) -> Size:
        return inputs.at_most(self.count) if self.takes else inputs

    def count_teams(self, look: Look, needs: Needs) -> int:
        return 1

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return msgspec.structs.replace(super().plan(inputs, needs), is_of_first_epoch=not self._keeps_epoch)

    def warning_at_start(self) -> str | None:
        return in_one_piece(self.label) if self._keeps_epoch else None

    def input_lane(self, lane: Lane) -> Lane:
        lane = replace(lane, seed=0) if self._fixes_seed else lane
        return lane if self._keeps_epoch else replace(lane, key=(0,), passes=0, scope=(*lane.scope, *lane.key))

    def blocks(self, rows: RowStream, lane: Lane, cursor: SliceCursor) -> Blocks[SliceCursor]:
        rows_in = cursor.rows_in
        while block := rows.next(max(0, min(_ROWS, self.count - rows_in)) if self.takes else _ROWS):
            kept = block if self.takes else block.cut(min(len(block), max(0, self.count - rows_in)), len(block))
            if self.takes:
                lane.gauge.before, lane.gauge.after = rows_in / self.count, (rows_in + len(block)) / self.count
            rows_in += len(block)
            yield replace(kept, skips=block.skips), SliceCursor(rows.bookmark(), rows_in)


def in_one_piece(step: str) -> str:
    return (
        f"{step} needs its input in one piece, so each worker of each rank runs the chain up to there, "
        "your functions included. Put that step first in the chain, or the costly ones after it."
    )
