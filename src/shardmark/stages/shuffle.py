"""Permutes fixed windows. The source below fills them from several places, so the stage itself knows no files."""

import itertools
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind, NodePlan, SourcePlan, StagePlan, find
from shardmark.formats.reader import ROW_OVERHEAD_BYTES
from shardmark.order.layout import Shuffling
from shardmark.order.seeds import derive_seed, permutation
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import Stage
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.windows import PartCursor, Windows

USUAL_BUFFER_SIZE = 1000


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
        self.most_rows_held = self._window = shuffling.buffer_size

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
            size = windows.take(self._window)
            if size is None:
                return
            seed = derive_seed(self.shuffling.seed, lane.key, lane.index, number)
            yield from windows.give_out(permutation(size, seed), are_samples=lane.last_to_touch_values is self)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        row_bytes = max((source.row_bytes for source in find(inputs[""], SourcePlan)), default=0.0)
        for node in reversed(list(self.parent.main_line())):
            row_bytes = node.row_bytes(row_bytes)
        window = affordable_window(self.shuffling, row_bytes, needs)
        return msgspec.structs.replace(super().plan(inputs, needs), window=window)

    def following(self, plan: StagePlan, inputs: dict[str, AnyNode]) -> AnyNode:
        node = self.with_parent(inputs[""])
        node._window = plan.window or self.shuffling.buffer_size
        return node

    def held_bytes(self, input_row_bytes: float) -> float:
        return self._window * (input_row_bytes + ROW_OVERHEAD_BYTES)

    def is_needless(self, needs: Needs) -> bool:
        """Under a shuffled concatenation it adds nothing, and would hide how far its input is."""
        return needs.needs_time

    def input_needs(self, needs: Needs) -> Needs:
        below = super().input_needs(needs)
        if self.is_needless(needs):
            return below
        return replace(below, shuffling=self.shuffling, feeds_shuffle=True, least_places=self._least_places)


def affordable_window(shuffling: Shuffling, row_bytes: float, needs: Needs) -> int:
    """The default is made shorter for large rows. A rank then still holds as many as datasets does in one process."""
    if shuffling.buffer_size != USUAL_BUFFER_SIZE:
        return shuffling.buffer_size
    rows_of_a_lane = max(USUAL_BUFFER_SIZE // LANES_PER_RANK, int(SIZES.window // max(1, row_bytes)))
    return min(USUAL_BUFFER_SIZE, rows_of_a_lane * needs.lanes_it_stands_for)


def _label(shuffling: Shuffling) -> str:
    return "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling)
