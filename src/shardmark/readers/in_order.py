"""An unshuffled source in order 2. A lane reads its places one after another, so a single lane is in file order."""

from itertools import chain

from shardmark.checkpoint.cursor import Count, Cursor, require
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import Blocks
from shardmark.readers.places import PlaceReader


class InOrderCursor(Cursor, frozen=True):
    place: Count  # of the lane's
    start: Count  # of the next piece


class InOrder(PlaceReader[InOrderCursor]):
    cursor_type = InOrderCursor

    def open(self, lane: Lane, cursor: InOrderCursor | None) -> Blocks[InOrderCursor]:
        layout = self.layout(lane)
        places = layout.places(lane.share(lane.index))
        require(cursor is None or cursor.place < len(places), "a cursor lies beyond the places of its lane")
        cursor = cursor or InOrderCursor(0, 0)

        def read(number: int, start: int = 0) -> Blocks[InOrderCursor]:
            pieces = self.read_place(lane, layout, places[number], start)
            return ((piece.block, InOrderCursor(number, piece.stop)) for piece in pieces)

        # The first place is opened at once, so that lanes which share it know of each other before any reads.
        current = read(cursor.place, cursor.start) if places else iter(())
        later = chain.from_iterable(map(read, range(cursor.place + 1, len(places))))
        return self.read_ahead(lane, chain(current, later))
