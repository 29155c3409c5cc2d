"""Permutes fixed windows. The source below fills them from several places, so the stage itself knows no files."""

from typing import Any

from shardmark.node import Blocks, Lane, Node, Shuffling, Stage, Tap
from shardmark.randomness import derive, permutation

_BLOCK_BYTES = 1 << 20  # a window is gathered in pieces this large, never copied whole


class Shuffle(Stage):
    """Cursor: where the window began, its number, and how many of its rows are out."""

    def __init__(self, parent: Node, shuffling: Shuffling) -> None:
        super().__init__(parent, "shuffle(seed={}, buffer_size={}, spread={})".format(*shuffling))
        self.shuffling = shuffling

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        mark, number, out = cursor or (None, 0, 0)
        return self._windows(self.parent.tap(lane, mark, shuffling=self.shuffling), lane, number, out)

    def _windows(self, tap: Tap, lane: Lane, number: int, out: int) -> Blocks:
        mark = tap.mark()
        while window := tap.next(self.shuffling.buffer_size):
            size = len(window.tags)
            order = permutation(size, derive(self.shuffling.seed, lane.key, lane.index, number))
            step = 1 + size * _BLOCK_BYTES // (1 + (window.data.nbytes if window.columnar else 0))
            for start in range(out, max(size, 1), step):
                block = window.pick(order[start : start + step])
                block.skips = () if start else block.skips
                if start + step < size:
                    yield block, (mark, number, start + step)
            mark, number, out = tap.mark(), number + 1, 0
            del window
            yield block, (mark, number, 0)
