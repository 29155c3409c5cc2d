"""What both ways of reading a source in order 2 share: its layout, and a lane's rows of one place."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.state import Fingerprint
from shardmark.order.layout import EVERY_ROW, Layout, Place, Spread
from shardmark.order.seeds import GOLDEN, derive_seed, permutation
from shardmark.pipeline.block import Block
from shardmark.pipeline.context import ReadAhead
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Node
from shardmark.pipeline.tee import Tee, TeeReader
from shardmark.readers.reader import FilePiece
from shardmark.readers.source import Source

C = TypeVar("C")
T = TypeVar("T")

_EXACT_TOLERANCE = 0.03
_LOOSE_TOLERANCE = 0.25


class Loaded(NamedTuple):
    """A lane's rows of a piece, and that piece's edges."""

    block: Block
    start: int
    stop: int


class PlaceReader(Node[C]):
    """Reads the files of a ``Source`` in order 2. That is its input in the tree, and is never opened.

    ``needs_equal_lanes`` where a longer lane does more than end later: before a repeat, or an interleave's stop.
    """

    def __init__(self, source: Source, spread: Spread, needs_equal_lanes: bool) -> None:
        self.source = source
        self.policy = source.policy
        self.spread = spread
        self._tolerance = _EXACT_TOLERANCE if needs_equal_lanes else _LOOSE_TOLERANCE

    def fingerprint(self) -> Fingerprint:
        return self.source.fingerprint()

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.source}

    def layout(self, lane: Lane) -> Layout:
        seed = self._seed(lane)
        make = partial(
            Layout, self.source.weights, self.source.unit_bytes, lane.count, self.spread, seed, self._tolerance
        )
        return lane.context.share((id(self), seed), make)

    def count_open_places(self, lane: Lane) -> int:
        places = self.layout(lane).places(lane.index)
        return sum(not place.opens for place in places) if lane.shuffling else 1

    def read_place(self, lane: Lane, layout: Layout, place: Place, start: int) -> Iterator[Loaded]:
        """From the piece that holds ``start`` on. If the lane is shuffled, so are the rows of each piece."""
        reader, file = self.source.reader, place.span.file
        reading = reader.reading(lane, place.span, self.source.bounds(file))
        tee: Tee[FilePiece] = Tee()
        if place.share != EVERY_ROW:
            shares = (lane.share(index) for index in lane.neighbours())
            key = id(self), lane.key, place.number
            tee = lane.context.share(key, lambda: Tee(layout.count_sharers(place, list(shares))))
        pieces = TeeReader(tee, start, partial(reader.pieces, reading, start))

        def load(position: int) -> Iterator[Loaded]:
            while piece := pieces.item_at(position, partial(reader.pieces, reading, position)):
                block = self.source.select(file, piece.load(self._own_rows(lane, place, piece)))
                if piece.skips and not place.share[0]:
                    block = Block(block.data, block.tags, block.skips + piece.skips, block.features)
                position = piece.stop
                yield Loaded(block, piece.start, piece.stop)

        return load(start)

    def read_ahead(self, lane: Lane, items: Iterator[T]) -> ReadAhead[T]:
        return ReadAhead(items, lane.context, self.source.threads)

    def _seed(self, lane: Lane) -> int | None:
        return lane.shuffling and derive_seed(lane.shuffling.seed, lane.key)

    def _own_rows(self, lane: Lane, place: Place, piece: FilePiece) -> NDArray[np.intp] | None:
        """None for all, as they are."""
        pass_seed = self._seed(lane)
        seed = derive_seed(pass_seed, place.number, piece.start)
        if place.share == EVERY_ROW:
            return None if pass_seed is None else permutation(piece.rows, seed)
        spots = ((np.arange(piece.rows, dtype=np.uint64) * GOLDEN + np.uint64(seed)) >> np.uint64(11)) / 2.0**53
        own = np.flatnonzero((spots >= place.share[0]) & (spots < place.share[1]))  # an even stride for any fraction
        return own if pass_seed is None else own[permutation(len(own), seed)]
