"""The two nodes that let a branch go on after a change of recipe, by hiding what has changed above it."""

from collections.abc import Callable
from dataclasses import replace

from shardmark.checkpoint.chain import Shuffling
from shardmark.checkpoint.cursor import START
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, BlockStage, Stage, StageCursor
from shardmark.pipeline.stream import RowStream


class ReadAsBefore(BlockStage):
    """A source's order depends on the shuffle above it. This tells it of the one that it began with."""

    def __init__(self, parent: AnyNode, shuffling: Shuffling | None) -> None:
        super().__init__(parent, "")
        self.shuffling = shuffling

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, shuffling=self.shuffling)

    def converter(self, lane: Lane) -> Callable[[Block], Block]:
        return lambda block: block


class SeedAsBefore(Stage[StageCursor]):
    """Seeds depend on a branch's name in a mixture. This keeps those that it began with."""

    start = StageCursor(START)

    def __init__(self, parent: AnyNode, key: tuple[int | str, ...]) -> None:
        super().__init__(parent, "")
        self.key = key

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, key=(lane.key[0], *self.key), passes=0)

    def blocks(self, rows: RowStream, lane: Lane, cursor: StageCursor) -> Blocks[StageCursor]:
        while rows.load():
            yield rows.take(max(1, rows.rows_at_hand())), StageCursor(rows.bookmark())
