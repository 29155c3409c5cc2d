"""Permutes fixed windows. The source below fills them from several places, so the stage itself knows no files."""

import itertools
from dataclasses import replace

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind
from shardmark.order.layout import Shuffling
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import Stage
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.windows import PartCursor, Windows


class Shuffle(Stage[PartCursor]):
    start = PartCursor(START, 0, 0)
    kind = Kind.REORDERS
    runs_as_team = True
    sets_gauge = True
    mixes_rows = True

    def __init__(self, parent: AnyNode, shuffling: Shuffling, least_places: int = 0) -> None:
        """A lane of large data reads at least so many places at once, whatever memory they take."""
        super().__init__(parent, "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling))
        self.shuffling = shuffling
        self._least_places = least_places
        self.most_rows_held = shuffling.buffer_size

    def blocks(self, rows: RowStream, lane: Lane, cursor: PartCursor) -> Blocks[PartCursor]:
        windows = Windows(rows, lane, cursor)
        for number in itertools.count(cursor.window):
            size = windows.take(self.shuffling.buffer_size)
            if size is None:
                return
            seed = derive_seed(self.shuffling.seed, lane.key, lane.index, number)
            yield from windows.give_out(permutation(size, seed))

    def is_needless(self, needs: Needs) -> bool:
        """Under a shuffled concatenation it adds nothing, and would hide how far its input is."""
        return needs.needs_time

    def input_needs(self, needs: Needs) -> Needs:
        below = super().input_needs(needs)
        if self.is_needless(needs):
            return below
        return replace(below, shuffling=self.shuffling, feeds_shuffle=True, least_places=self._least_places)
