"""How a stage reads its input: any number of rows at a time, with a bookmark to come back to."""

from collections.abc import Iterator
from itertools import chain

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.checks import Checker, sum_of_origins
from shardmark.pipeline.lane import FaultPolicy, Gauge
from shardmark.pipeline.origins import NOWHERE
from shardmark.pipeline.read_ahead import ReadAhead

_MAX_BLOCKS_BEHIND = 1000
"""A bookmark points into the block after its cursor, or a few further where another release cut other blocks."""


class RowStream:
    """``blocks`` must have been opened at the bookmark's cursor. The rows that it has used are passed over.

    With a ``checker``, they are first compared with the bookmark's check. If that may fail and does, they come again.
    """

    def __init__(
        self,
        blocks: Iterator[tuple[Block, object]],
        policy: FaultPolicy,
        bookmark: Bookmark = START,
        checker: Checker | None = None,
        gauge: Gauge | None = None,
    ) -> None:
        self.checker = checker
        self.max_blocks_behind = _MAX_BLOCKS_BEHIND
        self.may_end_early = False  # in front of the bookmark
        self.done_at_first = 0.0  # once a block has been loaded
        self._is_first = True
        self._blocks = blocks
        self._policy = policy
        self._gauge = gauge or Gauge()
        self._before = bookmark.cursor  # the cursor in front of the held block
        self._used = bookmark.rows  # of that block's rows
        self._saved_check = bookmark.check  # until the first block is loaded
        self._held: Block | None = None
        self._after: object = None
        self._summed = self._sum = 0  # so many of the held rows, and the sum of their origins

    def bookmark(self) -> Bookmark:
        if self._held is None or not self.checker or not self._used:
            return Bookmark(self._before, self._used, self._saved_check)
        self._sum += sum_of_origins(self._held.tags[self._summed : self._used])
        self._summed = self._used
        return Bookmark(self._before, self._used, self.checker.check(self._sum))

    @property
    def done(self) -> float:
        """The gauge of its node, at the next row."""
        gauge = self._gauge
        if self._held is None:
            return gauge.after
        return gauge.before + (gauge.after - gauge.before) * self._used / max(1, len(self._held))

    def load(self) -> Block | None:
        """The block that the next row is in, or None at the end."""
        if self._saved_check:
            self._verify()
        passed = 0
        while self._held is None:
            item = next(self._blocks, None)
            if item is None:
                fault = "a cursor lies beyond the end of the data, or a function has changed"
                require(not self._used or self.may_end_early, fault)
                return None
            self._held, self._after = item
            if self._used and self._used >= len(self._held):
                passed += bool(self._held.tags)
                require(passed <= self.max_blocks_behind, "a cursor lies far beyond its block")
                self._release(self._used - len(self._held))
        if self._is_first:
            self._is_first, self.done_at_first = False, self.done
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
        self._summed = self._sum = 0

    def _verify(self) -> None:
        saved, self._saved_check = self._saved_check, 0
        if not self.checker:
            return
        items: list[tuple[Block, object]] = []
        rows = blocks = 0
        while rows < self._used and (item := next(self._blocks, None)):
            items.append(item)
            rows += len(item[0])
            blocks += bool(item[0].tags)
            require(blocks <= self.max_blocks_behind, "a cursor lies far beyond its block")
        self._blocks = chain(items, self._blocks)
        tags = [tag for block, _ in items for tag in block.tags][: self._used]
        is_known = NOWHERE not in tags  # a source that has left a mixture is not read
        if is_known and not self.checker.holds(saved, sum_of_origins(tags) if len(tags) == self._used else None):
            self._used = 0
