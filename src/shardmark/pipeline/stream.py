"""How a stage reads its input: any number of rows at a time, with a bookmark to come back to."""

from collections.abc import Iterator

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.read_ahead import ReadAhead

_MAX_BLOCKS_BEHIND = 1000
"""A bookmark points into the block after its cursor, or a few further where another release cut other blocks."""


class RowStream:
    """``blocks`` must have been opened at the bookmark's cursor. The rows that it has used are passed over."""

    def __init__(self, blocks: Iterator[tuple[Block, object]], policy: FaultPolicy, bookmark: Bookmark = START) -> None:
        self._blocks = blocks
        self._policy = policy
        self._before = bookmark.cursor  # the cursor in front of the held block
        self._used = bookmark.rows  # of that block's rows
        self._held: Block | None = None
        self._after: object = None
        self.max_blocks_behind = _MAX_BLOCKS_BEHIND

    def bookmark(self) -> Bookmark:
        return Bookmark(self._before, self._used)

    def load(self) -> Block | None:
        """The block that the next row is in, or None at the end."""
        passed = 0
        while self._held is None:
            item = next(self._blocks, None)
            if item is None:
                require(not self._used, "a cursor lies beyond the end of the data, or a function has changed")
                return None
            self._held, self._after = item
            if self._used and self._used >= len(self._held):
                passed += bool(self._held.tags)
                require(passed <= self.max_blocks_behind, "a cursor lies far beyond its block")
                self._release(self._used - len(self._held))
        return self._held

    def rows_at_hand(self) -> int:
        """How many rows can be taken without reading more than the next block."""
        block = self.load()
        return len(block) - self._used if block else 0

    def held_between(self) -> tuple[object, object, int]:
        """The cursors around the loaded block, and how many of its rows are used."""
        return self._before, self._after, self._used

    def take(self, count: int) -> Block:
        """The next rows: fewer than ``count`` only at the end."""
        parts = []
        faults = 0
        while count and (block := self.load()) is not None:
            part = block.cut(self._used, self._used + count)
            parts.append(part)
            count -= len(part)
            self._used += len(part)
            if isinstance(self._blocks, ReadAhead) and 2 * self._used >= len(block):
                self._blocks.prefetch()
            if self._used == len(block):
                self._release()
            for skip in part.skips:  # a search for rows must end, even in an endless stream of bad ones
                faults += not skip.tokens
                self._policy.check_count(faults, skip)
        return join(parts)

    def next(self, count: int) -> Block | None:
        """As ``take``, but None once nothing is left."""
        block = self.take(count)
        return block if block.tags or block.skips else None

    def take_skips(self) -> list[Block]:
        """Take the blocks without rows that come next. After this, ``load`` gives a row or the end."""
        taken = []
        while (block := self.load()) and not block.tags:
            taken.append(block)
            self._release()
        return taken

    def _release(self, used_of_next: int = 0) -> None:
        self._before = self._after
        self._used = used_of_next
        self._held = None
