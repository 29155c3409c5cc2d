"""What reading in order and reading shuffled have in common: the layout of a pass, and a lane's rows of one place.

A *place* is a span of a file that is read front to back. Lanes that share one each keep a share of its rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import Bookmark
from shardmark.checkpoint.plan import SourcePlan
from shardmark.formats.reader import FILE_START, FilePiece, Offset
from shardmark.order.deal import Span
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
"""How uneven the lanes of a layout may be, where the recipe needs equal lanes and where it does not."""


class Files(Protocol):
    """What is laid out on lanes: the files of a ``Source``, or the ``Leftovers`` of a pass over them."""

    weights: list[int]  # the bytes that there are to read in each file
    unit_bytes: float | None  # the mean size of the parts that are best read whole, unless those are the files
    included_bytes: int  # of the whole source, less the files that are left out
    done_before: float  # the share of those bytes that earlier plans have already read in this pass

    def is_excluded(self, file: int) -> bool: ...

    def pieces(self, lane: Lane, span: Span, offset: Offset, start: int) -> Iterator[FilePiece]:
        """The pieces of a span, as ``Reader.pieces`` gives them."""

    def select(self, file: int, block: Block) -> Block:
        """What ``skip`` and ``take`` leave of a block of a file."""


class Unfinished(NamedTuple):
    """A place that a lane has not read to its end."""

    place: Place
    start: int = 0  # a position within the first piece that still has rows, or in front of that
    offset: Offset = FILE_START
    rest_of: Callable[[FilePiece], Block] = FilePiece.load_with_skips  # the rows of a piece that are not out


class PlaceReader(Node[C]):
    """Reads the files of a source, or else some ``leftovers`` of them.

    ``number`` is the source's index among the sources of its recipe, which goes into the origins of its rows. Under a
    shuffle, a piece starts at a random row and wraps around. It is permuted instead if the plan ``scatters``, or if
    lanes share it.
    """

    def __init__(self, source: Source, plan: SourcePlan, number: int, leftovers: Files | None = None) -> None:
        self.source = source
        self.files: Files = leftovers or source
        self.plan_of_reading = plan
        self.policy = source.policy
        self._number = number

    @abstractmethod
    def unfinished(self, lane: Lane, places: Sequence[Place], bookmark: Bookmark) -> list[Unfinished]:
        """Those of a lane's places that have rows after a bookmark. Some rows in front of it may count among these."""

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.source}

    def layout(self, lane: Lane) -> Layout:
        plan, seed = self.plan_of_reading, self._seed(lane)
        spread = Spread(plan.cuts, plan.open_places)
        tolerance = _EXACT_TOLERANCE if plan.needs_equal_lanes else _LOOSE_TOLERANCE
        make = partial(Layout, self.files.weights, self.files.unit_bytes, lane.count, spread, seed, tolerance)
        return lane.context.share((id(self), seed, lane.count), make)

    def count_open_places(self, lane: Lane) -> int:
        places = self.layout(lane).places(lane.index)
        return sum(not place.opens for place in places) if self.plan_of_reading.shuffling else 1

    def weigh(self, place: Place) -> float:
        """About how many bytes the lane's rows of a place take up on disk."""
        span, (low, high) = place.span, place.share
        return self.files.weights[span.file] * float(span.high - span.low) * (high - low)

    def share_of_data(self, place: Place) -> float:
        """A place's share of the source's bytes. Excluded files count for neither."""
        return 0 if self.files.is_excluded(place.span.file) else self.weigh(place) / self.files.included_bytes

    def read_place(
        self, lane: Lane, layout: Layout | None, place: Place, offset: Offset, start: int
    ) -> Iterator[FilePiece]:
        """The lane's own rows, from the piece that holds ``start`` on.

        The pieces are already parsed and shuffled, so ``rows`` is exact, and all faults are among their ``skips``.
        Given the layout, the lanes of a process that share the place read it once.
        """
        if self.files.is_excluded(place.span.file):
            return iter(())
        pieces_from = partial(self.files.pieces, replace(lane, source=self._number), place.span, offset)
        if place.share == EVERY_ROW or layout is None:
            pieces: Iterator[FilePiece] = filter(lambda piece: piece.stop > start, pieces_from(start))
        else:
            shares = (lane.share(index) for index in lane.neighbours)
            key = id(self), lane.scope, lane.key, place.number
            tee: Tee[FilePiece] = lane.context.share(key, lambda: Tee(layout.count_sharers(place, list(shares))))
            pieces = _through(TeeReader(tee, start, partial(pieces_from, start)), pieces_from, start)
        return map(partial(self._load, lane, place), pieces)

    def _load(self, lane: Lane, place: Place, piece: FilePiece) -> FilePiece:
        plan = self.plan_of_reading
        seed = derive_seed(self._seed(lane), place.number, piece.start)
        own = None if place.share == EVERY_ROW else _stride(piece.rows, place.share, seed)
        if plan.shuffling and (plan.scatters or own is not None):
            block = piece.load(permutation(piece.rows, seed) if own is None else own[permutation(len(own), seed)])
        else:
            block = piece.load(own)
            if plan.shuffling and (first := seed % max(1, len(block))):
                block = join([block.cut(first, len(block)), block.cut(0, first)])
        block = self.files.select(place.span.file, block)
        if piece.skips and not place.share[0]:  # the lane with a place's first share counts its faults
            block = Block(block.data, block.tags, block.skips + piece.skips, block.features)
        return piece.with_rows(block)

    def _seed(self, lane: Lane) -> int | None:
        shuffling = self.plan_of_reading.shuffling
        return shuffling and derive_seed(shuffling.seed, lane.key)


def _stride(rows: int, share: tuple[float, float], seed: int) -> NDArray[np.intp]:
    """The indices of a share of so many rows. Multiples of the golden ratio space them evenly, whatever the share."""
    spots = ((np.arange(rows, dtype=np.uint64) * GOLDEN + np.uint64(seed)) >> np.uint64(11)) / 2.0**53
    return np.flatnonzero((spots >= share[0]) & (spots < share[1]))


def _through(
    tee: TeeReader[FilePiece], pieces_from: Callable[[int], Iterator[FilePiece]], position: int
) -> Iterator[FilePiece]:
    """The pieces of a shared place from a position on."""
    while piece := tee.item_at(position, partial(pieces_from, position)):
        position = piece.stop
        yield piece
