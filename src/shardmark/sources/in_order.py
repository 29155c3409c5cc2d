"""An unshuffled source in order 2. A lane reads its places one after another, so a single lane is in file order."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from shardmark.checkpoint.cursor import Count, Cursor, require
from shardmark.formats.compact import in_parts
from shardmark.formats.reader import FILE_START, FULL, Offset
from shardmark.pipeline.block import Block, no_rows
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.read_ahead import ReadAhead
from shardmark.sources.places import Loaded, PlaceReader


class InOrderCursor(Cursor, frozen=True):
    place: Count  # of the lane's
    start: Count  # of the next piece
    rows: Count = 0  # that are out from there on
    offset: Offset = FILE_START  # of that piece


class _Part(NamedTuple):
    block: Block
    cursor: InOrderCursor
    before: float  # the share of its place that lies in front of it
    after: float


class InOrder(PlaceReader[InOrderCursor]):
    cursor_type = InOrderCursor

    def open(self, lane: Lane, cursor: InOrderCursor | None) -> Blocks[InOrderCursor]:
        layout = self.layout(lane)
        places = layout.places(lane.share(lane.index))
        require(cursor is None or cursor.place < len(places), "a cursor lies beyond the places of its lane")
        cursor = cursor or InOrderCursor(0, 0)

        def read(cursor: InOrderCursor) -> Iterator[_Part]:
            return _parts(self.read_place(lane, layout, places[cursor.place], cursor.start, cursor.offset), cursor)

        # The first place is opened at once, so that lanes which share it know of each other before any reads.
        current = read(cursor) if places else iter(())
        later = chain.from_iterable(read(InOrderCursor(place, 0)) for place in range(cursor.place + 1, len(places)))
        parts = self.source.read_ahead(lane, chain(current, later))
        return _blocks(parts, list(map(self.share_of_data, places)), lane.gauge)


def _parts(pieces: Iterator[Loaded], cursor: InOrderCursor) -> Iterator[_Part]:
    for piece in pieces:
        size = len(piece.block)
        if cursor.rows and cursor.rows >= size:
            cursor = InOrderCursor(cursor.place, piece.stop, cursor.rows - size, piece.after)
            continue
        share_a_row = (piece.stop - piece.start) / FULL / max(1, size)
        for block, rows in in_parts(piece.block, cursor.rows):
            before, after = (min(1, piece.start / FULL + count * share_a_row) for count in (cursor.rows, rows))
            cursor = InOrderCursor(cursor.place, cursor.start, rows, cursor.offset)
            if rows == size:
                cursor = InOrderCursor(cursor.place, piece.stop, 0, piece.after)
            yield _Part(block, cursor, before, after)


def _blocks(parts: ReadAhead[_Part], shares: list[float], gauge: Gauge) -> Blocks[InOrderCursor]:
    earlier = [0, *accumulate(shares)]
    place = None
    for block, cursor, before, after in parts:
        parts.prefetch()
        gauge.before, gauge.after = (earlier[cursor.place] + shares[cursor.place] * each for each in (before, after))
        if cursor.place != place and not before:  # so that a bookmark's rows are always of its cursor's place
            yield no_rows(), InOrderCursor(cursor.place, 0)
        place = cursor.place
        yield block, cursor
