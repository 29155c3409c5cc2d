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

    def __init__(self, parent: AnyNode, shuffling: Shuffling, least_places: int = 0, is_bare: bool = False) -> None:
        """A lane of large data reads at least so many places at once, whatever memory they take.

        A shuffle ``is_bare`` if the user gave it no seed. A loader then gives it its own.
        """
        super().__init__(parent, _label(shuffling))
        self.shuffling = shuffling
        self._least_places = least_places
        self._is_bare = is_bare
        self.most_rows_held = shuffling.buffer_size

    def with_seed(self, seed: int) -> AnyNode:
        node = self.with_parent(self.parent.with_seed(seed))
        if self._is_bare:
            node.shuffling = self.shuffling._replace(seed=seed)
            node.label = _label(node.shuffling)
        return node

    def reshuffles(self) -> bool:
        return True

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


def _label(shuffling: Shuffling) -> str:
    return "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling)
