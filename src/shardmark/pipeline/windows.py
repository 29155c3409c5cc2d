"""Gives out a large window of rows a part at a time, and sees to the cursors, checks and progress of the parts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import Count, require
from shardmark.order.sizes import SIZES
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.stage import StageCursor
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.tables import with_views


class PartCursor(StageCursor, frozen=True):
    """``input`` is where the window begins."""

    window: Count  # its number
    rows_out: Count
    check: Count = 0  # of those rows

    def count_rows_out(self) -> int:
        return self.rows_out


class Windows:
    """A stage calls ``take`` and ``give_out`` in turn. It must set ``sets_gauge``."""

    def __init__(self, rows: RowStream, lane: Lane, cursor: PartCursor) -> None:
        self._rows = rows
        self._gauge = lane.gauge
        self._cursor = cursor  # within the window that is held, or else in front of the next
        self._window: Block | None = None
        self._done_before = 0.0

    def take(self, size: int) -> int | None:
        """Take the next window. Returns the number of its rows, or None at the end."""
        rows, cursor = self._rows, self._cursor
        self._cursor = PartCursor(rows.bookmark(), cursor.window, cursor.rows_out, cursor.check)
        self._done_before = rows.done
        self._window = rows.next(size)
        if self._window is None:
            self._check_of_rows_out(np.zeros(0, np.intp))
            return None
        return len(self._window)

    def give_out(self, order: NDArray[np.intp], are_samples: bool) -> Iterator[tuple[Block, PartCursor]]:
        """The window's rows in this order, less those that were out before a resume. It is never held twice.

        If they ``are_samples``, no stage works on their values any more.
        """
        cursor, check = self._cursor, self._check_of_rows_out(order)
        window, self._window = self._window, None
        assert window
        nbytes = 0 if window.table is None else window.nbytes
        part_rows = 1 + len(order) * SIZES.shuffled_block // (1 + nbytes)
        done_a_row = (self._rows.done - self._done_before) / max(1, len(order))
        if are_samples and part_rows < len(order) and nbytes <= SIZES.viewed_window:
            window = replace(window, data=with_views(window.data))

        for start in range(cursor.rows_out, max(len(order), cursor.rows_out + 1), part_rows):
            block = window.pick(order[start : start + part_rows], nbytes)
            if start:
                block.skips = ()
            self._gauge.before = self._done_before + start * done_a_row
            self._gauge.after = self._gauge.before + len(block) * done_a_row
            if start + part_rows < len(order):
                check = checks.add(check, self._rows.check_of(block.tags))
                yield block, PartCursor(cursor.input, cursor.window, start + part_rows, check)
        del window  # before the last block waits to be used up
        self._cursor = PartCursor(self._rows.bookmark(), cursor.window + 1, 0)
        yield block, self._cursor

    def _check_of_rows_out(self, order: NDArray[np.intp]) -> int:
        """Raises unless they are the rows that were given out before the resume."""
        rows_out, saved = self._cursor.rows_out, self._cursor.check
        if not rows_out:
            return 0
        tags = self._window.tags if self._window else []
        check = self._rows.check_of(tags[index] for index in order[:rows_out]) if rows_out <= len(order) else 0
        if self._rows.has_checks:
            checks.compare(saved, check)
        require(rows_out < len(order) + bool(saved), "a cursor lies beyond its shuffle window")
        return check
