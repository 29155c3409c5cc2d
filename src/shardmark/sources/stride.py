"""A lane's rows of a shard that can only be read front to back.

Where there are too few shards, several lanes read the same one, and each keeps its own evenly spread share of the rows.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import require
from shardmark.errors import DataError
from shardmark.formats.fallback import FallbackReader
from shardmark.formats.reader import FilePiece, Reading
from shardmark.order.deal import Deal, Span
from shardmark.order.seeds import GOLDEN
from shardmark.pipeline.block import no_rows
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.tee import Tee, TeeReader

LOST = -1
"""The cursor, in place of a row number, once the rest of a shard has been skipped as unreadable."""


class Stride:
    """The rows of one span of a shard, from the shard's row number ``row`` on. ``deal`` is what made the span.

    The lanes of a process that share a shard run it only once. Make a stride as soon as its span is opened: that tells
    the other lanes from which row on this one needs the shard, so that they keep no earlier rows for it.
    """

    def __init__(self, reader: FallbackReader, reading: Reading, deal: Deal, row: int | None) -> None:
        self._reader = reader
        self._reading = reading
        self._deal = deal
        self._row = row
        self._is_shared = reading.span.splits_units(1) and reading.span.high - reading.span.low < 1
        self._shard = self._join() if row else None

    def blocks(self) -> Blocks[int]:
        """Each comes with the number of the shard's next row, or with ``LOST``."""
        span = self._reading.span
        try:
            yield from self._own_rows()
        except DataError as error:
            skip = self._reader.reject_rest(error, self._reading.lane)
            counts_fault = not span.splits_units(1) or not span.low  # of the lanes that share it, only the first does
            yield (no_rows(skip) if counts_fault else no_rows()), LOST

    def _own_rows(self) -> Blocks[int]:
        span, bounds = self._reading.span, self._reading.bounds
        if not self._is_shared and not span.cut(1):  # the lane with the middle of the shard reads all of it
            return
        shard = self._shard or self._join()
        if self._row:
            require(shard.item_at(self._row - 1, self._open), "a cursor lies beyond the end of its file")
        row = self._row or bounds.start
        while (bounds.stop is None or row < bounds.stop) and (piece := shard.item_at(row, self._open)):
            numbers = np.arange(row, piece.stop if bounds.stop is None else min(piece.stop, bounds.stop))
            if self._is_shared:
                numbers = numbers[_in_span(numbers, span)]
            yield piece.load(None if len(numbers) == piece.rows else numbers - piece.start), piece.stop
            row = piece.stop

    def _open(self) -> Iterator[FilePiece]:
        """The shard from its top. Its length is unknown, so the edges of these pieces are plain row numbers."""
        row = 0
        for block in self._reader.shard_blocks(self._reading, by_location=False):
            yield FilePiece.of(block, row, row + len(block))
            row += len(block)

    def _join(self) -> TeeReader[FilePiece]:
        lane, file = self._reading.lane, self._reading.span.file
        tee: Tee[FilePiece] = Tee()
        if self._is_shared:
            shares = (lane.share(index) for index in lane.neighbours)
            key = lane.source, lane.key, lane.passes, file
            tee = lane.context.share(key, lambda: Tee(self._deal.count_readers(file, list(shares))))
        return TeeReader(tee, (self._row or 1) - 1, self._open)


def _in_span(numbers: NDArray[np.intp], span: Span) -> NDArray[np.bool_]:
    """Which of these rows belong to a span.

    Multiples of the golden ratio, modulo 1, lie evenly between 0 and 1. So a span of any size gets evenly spaced rows.
    """
    share = span.cut(2**64)
    spots = numbers.astype(np.uint64) * GOLDEN
    return (spots >= np.uint64(share.start)) & (spots <= np.uint64(share.stop - 1))
