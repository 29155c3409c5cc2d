"""``concatenate_datasets``: one input after another or, under a shuffle, all at once."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import require
from shardmark.pipeline.block import join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source
from shardmark.stages.combination import DRAWS, FIRST_DRAW, Combination, DrawCursor, Draws, LaneOrder, pick_by_weight
from shardmark.stages.interleave import Interleave


class Concatenate(Interleave):
    """Under a shuffle it draws by the inputs' bytes, so inputs of long rows run out first."""

    def __init__(self, sources: Mapping[str, AnyNode]) -> None:
        super().__init__(sources, None, "concatenate")

    def picks(self, lane: Lane, draws: Draws) -> list[str]:
        if not lane.shuffling:
            return [next(name for name in self.sources if name not in draws.spent)] * DRAWS
        weights = {name: float(_count_bytes(node) or 1) for name, node in self.sources.items()}
        return pick_by_weight(LaneOrder.of(lane), draws.count, [(0, [(0, weights)])], draws.spent)


class MergeByProgress(Combination):
    """A shuffled concatenation in order 2. Rows come in the order of their inputs' progress, so all end together."""

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        require(cursor.bookmarks.keys() <= self.sources.keys(), "a cursor names an input that is not there")
        return [(self.sources[name], bookmark.cursor) for name, bookmark in cursor.bookmarks.items()]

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
        """Of the unused rows of the loaded block, which lie evenly between the progress of its two cursors."""
        before, after, used = stream.held_between()
        start, stop = self.sources[name].progress(before), self.sources[name].progress(after)
        rows = used + stream.rows_at_hand()
        return start + max(0.0, stop - start) * np.arange(used + 1, rows + 1) / rows


def _count_bytes(node: AnyNode) -> int:
    return sum(source.nbytes for source in node.find(Source))
