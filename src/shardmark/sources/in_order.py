"""An unshuffled source. A lane reads its places one after another, so a single lane is in file order."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from shardmark.checkpoint.cursor import Bookmark, Count, Cursor, parse_cursor, require
from shardmark.formats.compact import in_parts
from shardmark.formats.reader import FILE_START, FULL, FilePiece, Offset
from shardmark.order.layout import Place
from shardmark.pipeline.block import Block, no_rows
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.read_ahead import ReadAhead
from shardmark.sources.places import PlaceReader, Unfinished


class InOrderCursor(Cursor, frozen=True):
    place: Count  # its index among the lane's places
    start: Count  # the position in that place at which the next piece begins
    rows: Count = 0  # how many rows from that position on are already out
    offset: Offset = FILE_START  # from which the reader can get to that piece


class _Part(NamedTuple):
    """A block that has been read ahead, with the cursor and the progress to report when it is given out."""

    block: Block
    cursor: InOrderCursor
    before: float  # the share of its place that lies in front of it
    after: float  # the same with its own rows


class InOrder(PlaceReader[InOrderCursor]):
    cursor_type = InOrderCursor

    def open(self, lane: Lane, cursor: InOrderCursor | None) -> Blocks[InOrderCursor]:
        layout = self.layout(lane)
        places = layout.places(lane.share(lane.index))
        require(cursor is None or cursor.place < len(places), "a cursor lies beyond the places of its lane")
        cursor = cursor or InOrderCursor(0, 0)

        def read(cursor: InOrderCursor) -> Iterator[_Part]:
            return _parts(self.read_place(lane, layout, places[cursor.place], cursor.offset, cursor.start), cursor)

        # The first place is opened at once, so that lanes which share it know of each other before any reads.
        current = read(cursor) if places else iter(())
        later = chain.from_iterable(read(InOrderCursor(place, 0)) for place in range(cursor.place + 1, len(places)))
        parts = self.source.read_ahead(lane, chain(current, later))
        shares = list(map(self.share_of_samples, places))
        return _blocks(parts, shares, lane.gauge, self.files.done_before / lane.count)

    def unfinished(self, lane: Lane, places: Sequence[Place], bookmark: Bookmark) -> list[Unfinished]:
        cursor = parse_cursor(InOrderCursor, bookmark.cursor) or InOrderCursor(0, 0)
        if not places:
            return []
        require(cursor.place < len(places), "a cursor lies beyond the places of its lane")
        rest_of = partial(_after_rows, cursor.start, cursor.rows + bookmark.rows)
        current = Unfinished(places[cursor.place], cursor.start, cursor.offset, rest_of)
        return [current, *map(Unfinished, places[cursor.place + 1 :])]


def _after_rows(start: int, rows_out: int, piece: FilePiece) -> Block:
    """A piece without the rows that are out. Those all lie in the piece that holds ``start``."""
    block = piece.load_with_skips()
    return block.cut(min(len(block), rows_out), len(block)) if piece.start <= start else block


def _parts(pieces: Iterator[FilePiece], cursor: InOrderCursor) -> Iterator[_Part]:
    for piece in pieces:
        size = piece.rows
        if cursor.rows and cursor.rows >= size:
            cursor = InOrderCursor(cursor.place, piece.stop, cursor.rows - size, piece.after)
            continue
        if piece.start > cursor.start and not cursor.rows:  # so that a bookmark's rows are always of its cursor's piece
            cursor = InOrderCursor(cursor.place, piece.start, 0, cursor.offset)
            yield _Part(no_rows(), cursor, *[min(1, piece.start / FULL)] * 2)
        share_a_row = (piece.stop - piece.start) / FULL / max(1, size)
        for block, rows in in_parts(piece.load_with_skips(), cursor.rows):
            before, after = (min(1, piece.start / FULL + count * share_a_row) for count in (cursor.rows, rows))
            cursor = InOrderCursor(cursor.place, cursor.start, rows, cursor.offset)
            if rows == size:
                cursor = InOrderCursor(cursor.place, piece.stop, 0, piece.after)
            yield _Part(block, cursor, before, after)


def _blocks(parts: ReadAhead[_Part], shares: list[float], gauge: Gauge, done_before: float) -> Blocks[InOrderCursor]:
    earlier = list(accumulate(shares, initial=done_before))
    place = None
    for block, cursor, before, after in parts:
        parts.prefetch()
        gauge.before, gauge.after = (earlier[cursor.place] + shares[cursor.place] * each for each in (before, after))
        # A bookmark counts rows from the cursor before them. This empty block moves that cursor into the new place.
        if cursor.place != place and not before:
            yield no_rows(), InOrderCursor(cursor.place, 0)
        place = cursor.place
        yield block, cursor
