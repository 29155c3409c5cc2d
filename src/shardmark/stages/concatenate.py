"""``concatenate_datasets``: one input after another or, under a shuffle, all at once."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import parse_cursor, require
from shardmark.checkpoint.plan import CombinationPlan, NodePlan
from shardmark.order.draws import DRAWS, LaneOrder, pick_by_weight
from shardmark.pipeline.block import join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source
from shardmark.stages.combination import FIRST_DRAW, Combination, DrawCursor, Draws
from shardmark.stages.interleave import Interleave


class Concatenate(Interleave):
    """Under a shuffle it merges its inputs by time. If some cannot tell theirs, it draws by their bytes."""

    tells_time = True
    keeps_neighbours = True
    gives_rows_once = True
    remedy = ""

    def __init__(self, sources: Mapping[str, AnyNode]) -> None:
        super().__init__(sources, None, "concatenate")

    @property
    def keeps_count(self) -> bool:
        return True

    def input_needs(self, needs: Needs) -> Needs:
        needs_time = needs.needs_time or self._merges_by_time(needs)
        return replace(needs, feeds_shuffle=False, feeds_samples=False, needs_file_order=False, needs_time=needs_time)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> CombinationPlan:
        return CombinationPlan(
            inputs, self.label, needs.turn_length, bool(needs.shuffling), self._merges_by_time(needs)
        )

    def following(self, plan: CombinationPlan, inputs: dict[str, AnyNode]) -> AnyNode:
        return MergeByTime(inputs, self.label) if plan.merges_by_time else super().following(plan, inputs)

    def picks(self, lane: Lane, draws: Draws) -> list[str]:
        if not self.planned.is_shuffled:
            return [next(name for name in self.sources if name not in draws.spent)] * DRAWS
        weights = {name: float(_count_bytes(node) or 1) for name, node in self.sources.items()}
        order = LaneOrder(lane.index, lane.count, self.planned.turn_length)
        return pick_by_weight(order, draws.count, [(0, [(0, weights)])], draws.spent)

    def _merges_by_time(self, needs: Needs) -> bool:
        return bool(needs.shuffling) and all(node.tells_time and not node.endless for _, node in self.nodes())


class MergeByTime(Combination):
    """Rows come in the order of their times in their inputs, so that all inputs end together."""

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        require(cursor.bookmarks.keys() <= self.sources.keys(), "a cursor names an input that is not there")
        return [(self.sources[name], bookmark.cursor) for name, bookmark in cursor.bookmarks.items()]

    def input_lane(self, lane: Lane, name: str) -> Lane:
        return replace(super().input_lane(lane, name), needs_time=True)

    def time_of(self, saved: object) -> float:
        bookmarks = (parse_cursor(DrawCursor, saved) or FIRST_DRAW).bookmarks
        return max((self.sources[name].time_at(each) for name, each in bookmarks.items()), default=0.0)

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        draws = Draws(self, lane, cursor or FIRST_DRAW)
        return self._blocks(draws, {name: draws.stream(name) for name in self.sources})

    def _blocks(self, draws: Draws, streams: dict[str, RowStream]) -> Blocks[DrawCursor]:
        while True:
            parts = [block for stream in streams.values() for block in stream.take_skips()]
            times = {name: self._times(name, stream) for name, stream in streams.items() if stream.load()}
            if not times and not parts:
                return
            horizon = min((each[-1] for each in times.values()), default=0)
            due = {name: each[each <= horizon] for name, each in times.items()}
            parts += [streams[name].take(len(each)) for name, each in due.items()]
            order = np.argsort(np.concatenate([[], *due.values()]), kind="stable")
            yield join(parts).pick(order), draws.cursor()

    def _times(self, name: str, stream: RowStream) -> NDArray[np.float64]:
        """Of the unused rows of the loaded block, which lie evenly between the times of its two cursors."""
        before, after, used = stream.held_between()
        start, stop = self.sources[name].time_of(before), self.sources[name].time_of(after)
        rows = used + stream.rows_at_hand()
        return start + max(0.0, stop - start) * np.arange(used + 1, rows + 1) / rows


def _count_bytes(node: AnyNode) -> int:
    return sum(source.nbytes for source in node.find(Source))
