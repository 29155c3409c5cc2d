"""How a stage reads its input: any number of rows at a time, with a bookmark to come back to."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.order.sizes import SIZES
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import FaultPolicy, Gauge
from shardmark.pipeline.origins import NOWHERE, Tag, place_of
from shardmark.pipeline.read_ahead import ReadAhead

TICKS = 10**9
"""Of a pass, in the time of a bookmark."""
_ROWS_PASSED_OVER = 1024  # at a time
_MAX_BLOCKS_BEHIND = 1000
"""A bookmark points into the block after its cursor, or a few further where another release cut other blocks."""


class RowStream:
    """``blocks`` must have been opened at the bookmark's cursor. The rows that it has used are passed over.

    If it ``has_checks``, they are first compared with the bookmark's check.
    """

    def __init__(
        self,
        blocks: Iterator[tuple[Block, object]],
        policy: FaultPolicy,
        bookmark: Bookmark = START,
        has_checks: bool = False,
        gauge: Gauge | None = None,
    ) -> None:
        self.has_checks = has_checks
        self.max_blocks_behind = _MAX_BLOCKS_BEHIND
        self.may_end_early = False  # in front of the bookmark
        self.done_at_first = 0.0  # once a block has been loaded
        self.time_of: Callable[[object], float] | None = None  # of a cursor, if bookmarks are to tell theirs
        self._saved_time = bookmark.time
        self._is_first = True
        self._blocks = blocks
        self._policy = policy
        self._gauge = gauge or Gauge()
        self._before = bookmark.cursor  # the cursor in front of the held block
        self._used = bookmark.rows  # of that block's rows
        self._saved_check = bookmark.check  # until the first block is loaded
        self._expected = (0, 0)  # the rows that follow the bookmark, and their check; also until then
        self._held: Block | None = None
        self._row_bytes: float | None = None  # of the held block, once it has been measured
        self._after: object = None
        self._checked = self._check = 0  # so many of the held rows, and their check

    def expect(self, rows: int, check: int) -> None:
        """Before anything is read: so many rows after the bookmark are to be compared with this check too."""
        self._expected = rows, check

    def bookmark(self) -> Bookmark:
        if self._held is None or not self.has_checks or not self._used:
            return Bookmark(self._before, self._used, self._saved_check, self._time())
        self._check = checks.add(self._check, checks.of_rows(self._held.tags[self._checked : self._used]))
        self._checked = self._used
        return Bookmark(self._before, self._used, self._check, self._time())

    def _time(self) -> int:
        """The rows of a block lie evenly between the times of its two cursors."""
        if self.time_of is None or not self._used:
            return 0
        if self._held is None:
            return self._saved_time
        start, stop = self.time_of(self._before), self.time_of(self._after)
        return int(TICKS * (start + max(0.0, stop - start) * self._used / len(self._held)))

    def check_of(self, tags: Iterable[Tag], extra: int = 0) -> int:
        """For the cursor of a stage that passes over these rows when it resumes. It is 0 if no function made them."""
        return checks.of_rows(tags, extra) if self.has_checks else 0

    @property
    def done(self) -> float:
        """The gauge of its node, at the next row."""
        gauge = self._gauge
        if self._held is None:
            return gauge.after
        return gauge.before + (gauge.after - gauge.before) * self._used / (len(self._held.tags) or 1)

    def load(self) -> Block | None:
        """The block that the next row is in, or None at the end."""
        if self._held is not None:
            return self._held
        if self._saved_check or self._expected[0]:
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
            taken, size = len(part.tags), len(block.tags)  # which is quicker than ``len`` of a block
            count -= taken
            self._used += taken
            if isinstance(self._blocks, ReadAhead) and 2 * self._used >= size:
                self._blocks.prefetch()
            if self._used == size:
                self._release()
            for skip in part.skips:  # a search for rows must end, even in an endless stream of bad ones
                faults += not skip.tokens
                self._policy.check_count(faults, skip)
        return join(parts)

    def next(self, count: int) -> Block | None:
        """As ``take``, but None once nothing is left."""
        block = self.take(count)
        return block if block.tags or block.skips else None

    def next_few(self, count: int) -> Block | None:
        """As ``next``, but fewer rows if they are large. How many may differ after a resume, so no order can use it."""
        parts = []
        room = float(SIZES.worked_on)
        while count and room > 0 and (block := self.load()):
            if self._row_bytes is None:
                self._row_bytes = max(1, block.row_bytes)
            row_bytes = self._row_bytes
            parts.append(self.take(max(1, min(count, len(block) - self._used, math.ceil(room / row_bytes)))))
            count -= len(parts[-1])
            room -= len(parts[-1]) * row_bytes
        block = join(parts)
        return block if block.tags or block.skips else None

    def next_of_one_place(self, count: int) -> Block | None:
        """As ``next``, but it also stops in front of a row that is of another place than the first."""
        parts = self.take_skips()
        place = None
        while count and (block := self.load()):
            places = map(place_of, block.tags[self._used : self._used + count])
            if block.tags and place is None:
                place = place_of(block.tags[self._used])
            rows = sum(1 for _ in takewhile(partial(operator.eq, place), places))
            if block.tags and not rows:
                break
            parts += [self.take(rows)] if rows else self.take_skips()
            count -= rows
        return join(parts) if parts else None

    def pass_over(self, count: int) -> None:
        while count and (block := self.next(min(count, _ROWS_PASSED_OVER))):
            count -= len(block)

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
        self._held = self._row_bytes = None
        self._checked = self._check = 0

    def _verify(self) -> None:
        saved, self._saved_check = self._saved_check, 0
        (rows_after, check_after), self._expected = self._expected, (0, 0)
        if not self.has_checks:
            return
        items: list[tuple[Block, object]] = []
        rows = blocks = 0
        while rows < self._used + rows_after and (item := next(self._blocks, None)):
            items.append(item)
            rows += len(item[0])
            blocks += bool(item[0].tags)
            require(blocks <= self.max_blocks_behind + rows_after, "a cursor lies far beyond its block")
        self._blocks = chain(items, self._blocks)
        tags = [tag for block, _ in items for tag in block.tags]
        self._compare(saved, tags, self._used)
        self._compare(check_after, tags[self._used :], rows_after)

    def _compare(self, saved: int, tags: list[Tag], rows: int) -> None:
        is_short = len(tags) < rows
        if NOWHERE not in tags[:rows] and not (is_short and self.may_end_early):  # a dropped source's rows are not read
            checks.compare(saved, 0 if is_short else checks.of_rows(tags[:rows]))
