"""What both ways of reading a source in order 2 share: its layout, and a lane's rows of one place."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.state import Fingerprint
from shardmark.formats.reader import FilePiece, Offset
from shardmark.order.layout import EVERY_ROW, Layout, Place, Spread
from shardmark.order.seeds import GOLDEN, derive_seed, permutation
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Node
from shardmark.pipeline.tee import Tee, TeeReader
from shardmark.sources.source import Source

C = TypeVar("C")

_EXACT_TOLERANCE = 0.03
_LOOSE_TOLERANCE = 0.25


class Loaded(NamedTuple):
    """A lane's rows of a piece, and that piece's edges."""

    block: Block
    start: int
    stop: int
    after: Offset


class PlaceReader(Node[C]):
    """Reads the files of a ``Source`` in order 2. That is its input in the tree, and is never opened.

    ``needs_equal_lanes`` where a longer lane does more than end later: before a repeat, or an interleave's stop.
    Under a shuffle, a piece starts at a random row and wraps around. ``scatters`` permutes it, which costs a copy.
    """

    def __init__(self, source: Source, spread: Spread, needs_equal_lanes: bool, scatters: bool = False) -> None:
        self._scatters = scatters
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

    def share_of_data(self, place: Place) -> float:
        """Of the whole source, less the files that are left out."""
        span, (low, high) = place.span, place.share
        if span.file in self.source.excluded:
            return 0
        return self.source.weights[span.file] * float(span.high - span.low) * (high - low) / self.source.included_bytes

    def read_place(self, lane: Lane, layout: Layout, place: Place, start: int, offset: Offset) -> Iterator[Loaded]:
        """From the piece that holds ``start`` on."""
        if place.span.file in self.source.excluded:
            return iter(())
        reading = self.source.reader.reading(lane, place.span, self.source.bounds(place.span.file))
        pieces_from = partial(self.source.reader.pieces, replace(reading, offset=offset))
        if place.share == EVERY_ROW:
            pieces: Iterator[FilePiece] = filter(lambda piece: piece.stop > start, pieces_from(start))
        else:
            shares = (lane.share(index) for index in lane.neighbours())
            key = id(self), lane.scope, lane.key, place.number
            tee: Tee[FilePiece] = lane.context.share(key, lambda: Tee(layout.count_sharers(place, list(shares))))
            pieces = _through(TeeReader(tee, start, partial(pieces_from, start)), pieces_from, start)
        return map(partial(self._load, lane, place), pieces)

    def _load(self, lane: Lane, place: Place, piece: FilePiece) -> Loaded:
        seed = derive_seed(self._seed(lane), place.number, piece.start)
        own = None if place.share == EVERY_ROW else _stride(piece.rows, place.share, seed)
        if lane.shuffling and (self._scatters or own is not None):
            block = piece.load(permutation(piece.rows, seed) if own is None else own[permutation(len(own), seed)])
        else:
            block = piece.load(own)
            if lane.shuffling and (first := seed % max(1, len(block))):
                block = join([block.cut(first, len(block)), block.cut(0, first)])
        block = self.source.select(place.span.file, block)
        if piece.skips and not place.share[0]:  # the lane with a place's first share counts its faults
            block = Block(block.data, block.tags, block.skips + piece.skips, block.features)
        return Loaded(block, piece.start, piece.stop, piece.after)

    def _seed(self, lane: Lane) -> int | None:
        return lane.shuffling and derive_seed(lane.shuffling.seed, lane.key)


def _stride(rows: int, share: tuple[float, float], seed: int) -> NDArray[np.intp]:
    """An even stride for any fraction of so many rows."""
    spots = ((np.arange(rows, dtype=np.uint64) * GOLDEN + np.uint64(seed)) >> np.uint64(11)) / 2.0**53
    return np.flatnonzero((spots >= share[0]) & (spots < share[1]))


def _through(
    tee: TeeReader[FilePiece], pieces_from: Callable[[int], Iterator[FilePiece]], position: int
) -> Iterator[FilePiece]:
    while piece := tee.item_at(position, partial(pieces_from, position)):
        position = piece.stop
        yield piece
