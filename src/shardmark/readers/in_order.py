"""An unshuffled source in order 2. A lane reads its places one after another, so a single lane is in file order."""

from collections.abc import Iterator
from itertools import chain

from shardmark.checkpoint.cursor import Count, Cursor, require
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import Blocks
from shardmark.readers.compact import in_parts
from shardmark.readers.places import Loaded, PlaceReader


class InOrderCursor(Cursor, frozen=True):
    place: Count  # of the lane's
    start: Count  # of the next piece
    rows: Count = 0  # of that piece that are out


class InOrder(PlaceReader[InOrderCursor]):
    cursor_type = InOrderCursor

    def open(self, lane: Lane, cursor: InOrderCursor | None) -> Blocks[InOrderCursor]:
        layout = self.layout(lane)
        places = layout.places(lane.share(lane.index))
        require(cursor is None or cursor.place < len(places), "a cursor lies beyond the places of its lane")
        cursor = cursor or InOrderCursor(0, 0)

        def read(number: int, start: int = 0, rows: int = 0) -> Blocks[InOrderCursor]:
            return _blocks(self.read_place(lane, layout, places[number], start), InOrderCursor(number, start, rows))

        # The first place is opened at once, so that lanes which share it know of each other before any reads.
        current = read(cursor.place, cursor.start, cursor.rows) if places else iter(())
        later = chain.from_iterable(map(read, range(cursor.place + 1, len(places))))
        return self.source.read_ahead(lane, chain(current, later))


def _blocks(pieces: Iterator[Loaded], cursor: InOrderCursor) -> Blocks[InOrderCursor]:
    for piece in pieces:
        require(not cursor.rows or cursor.rows < len(piece.block), "a cursor lies beyond its piece of a file")
        for part, rows in in_parts(piece.block, cursor.rows):
            is_last = rows == len(piece.block)
            cursor = InOrderCursor(cursor.place, *((piece.stop, 0) if is_last else (cursor.start, rows)))
            yield part, cursor
