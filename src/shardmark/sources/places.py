"""What reading in order and reading shuffled have in common: the layout of a pass, and a lane's rows of one place.

A *place* is a span of a file that is read front to back. Lanes that share one each keep a share of its rows.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from shardmark.checkpoint.cursor import Bookmark, require
from shardmark.checkpoint.plan import SourcePlan
from shardmark.formats.reader import FILE_START, FULL, FilePiece, Offset
from shardmark.order.deal import Span
from shardmark.order.layout import EVERY_ROW, Balance, Layout, Place, Spread
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Node
from shardmark.pipeline.tee import Tee, TeeReader
from shardmark.sources import own_rows
from shardmark.sources.source import Source
from shardmark.timing import DECODING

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

    def file_in_source(self, file: int) -> int: ...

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

    ``number`` is the source's index among the sources of its recipe, which goes into the origins of its rows.
    """

    def __init__(self, source: Source, plan: SourcePlan, number: int, leftovers: Files | None = None) -> None:
        self.source = source
        self.files: Files = leftovers or source
        self.plan_of_reading = plan
        self.policy = source.policy
        self._number = number
        self._has_exact_sizes = bool(plan.consecutive) and source.reader.access() == "seeking"

    @abstractmethod
    def unfinished(self, lane: Lane, places: Sequence[Place], bookmark: Bookmark) -> list[Unfinished]:
        """Those of a lane's places that have rows after a bookmark. Some rows in front of it may count among these."""

    @property
    def name_in_profile(self) -> str:
        return DECODING

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.source}

    def layout(self, lane: Lane) -> Layout:
        plan, seed = self.plan_of_reading, self._seed(lane)
        spread = Spread(plan.cuts, plan.open_places)

        def make() -> Layout:
            return Layout(self.files.weights, self.files.unit_bytes, lane.count, spread, seed, self._balance())

        return lane.context.share((id(self), seed, lane.count), make)

    def count_reads(self, lane: Lane, processes: Sequence[Sequence[int]]) -> float:
        """The share of the data that is read in a pass by these processes, each of which has some lanes."""
        layout = self.layout(lane)
        read = [{place.number: place for index in own for place in layout.places(index)} for own in processes]
        places = (place._replace(share=EVERY_ROW) for own in read for place in own.values())
        return sum(map(self.share_of_data, places))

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

    def share_of_samples(self, place: Place) -> float:
        """The same in samples, if the plan has weighed the files."""
        densities, weights = self.plan_of_reading.densities, self.source.weights
        if not densities:
            return self.share_of_data(place)
        mean = sum(weights[file] * densities[file] for file in self.source.included_files) / self.source.included_bytes
        return self.share_of_data(place) * densities[self.files.file_in_source(place.span.file)] / max(1, mean)

    def read_place(
        self, lane: Lane, layout: Layout | None, place: Place, offset: Offset, start: int
    ) -> Iterator[FilePiece]:
        """The lane's own rows, from the piece that holds ``start`` on."""
        return map(partial(self.own_rows, lane, place), self.pieces_of(lane, layout, place, offset, start))

    def pieces_of(
        self, lane: Lane, layout: Layout | None, place: Place, offset: Offset, start: int
    ) -> Iterator[FilePiece]:
        """The same before ``own_rows``. Given the layout, the lanes of a process that share a place read it once."""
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
        return pieces

    def _balance(self) -> Balance:
        plan, consecutive = self.plan_of_reading, self.plan_of_reading.consecutive
        tolerance = _EXACT_TOLERANCE if plan.needs_equal_lanes else _LOOSE_TOLERANCE
        if consecutive and not consecutive.may_share:
            tolerance = sys.maxsize
        require(len(plan.densities) in (0, len(self.source.weights)), "its weights do not fit the files")
        files = range(len(self.files.weights)) if plan.densities else ()
        densities = [plan.densities[self.files.file_in_source(file)] for file in files]
        return Balance(tolerance, densities, plan.shares_within_ranks, consecutive.least_place if consecutive else 0)

    def own_rows(self, lane: Lane, place: Place, piece: FilePiece) -> FilePiece:
        """Parsed and shuffled, so ``rows`` is exact, and all faults are among the ``skips``."""
        plan = self.plan_of_reading
        if plan.consecutive:
            block = self._consecutive_rows(lane, place, piece, plan.consecutive.rows)
        else:
            seed = derive_seed(self._seed(lane), place.number, piece.start)
            block = own_rows.single_rows(piece, place, seed, bool(plan.shuffling), plan.scatters)
            block = self.files.select(place.span.file, block)
        if piece.skips and not place.share[0]:  # the lane with a place's first share counts its faults
            block = Block(block.data, block.tags, block.skips + piece.skips, block.features)
        return piece.with_rows(block)

    def _consecutive_rows(self, lane: Lane, place: Place, piece: FilePiece, batch_rows: int) -> Block:
        block = own_rows.in_file_order(self.files.select(place.span.file, piece.load(None)))
        if place.share == EVERY_ROW:
            return own_rows.marked(block, place, self._may_join_next_file(place, piece))
        seed = derive_seed(self._seed(lane), place.number)
        return own_rows.whole_batches(block, place, self.source.reader, batch_rows, seed)

    def _may_join_next_file(self, place: Place, piece: FilePiece) -> bool:
        """As in datasets, a batch goes on from the end of a file to the start of another.

        That needs the two not to overlap in time, as they can under a shuffle if the first one's size was a guess.
        """
        is_whole_file = self.files is self.source and place.span.high - place.span.low == 1
        is_on_time = self._has_exact_sizes or not self.plan_of_reading.shuffling
        return is_whole_file and (is_on_time or (piece.start, piece.stop) == (0, FULL))

    def _seed(self, lane: Lane) -> int | None:
        shuffling = self.plan_of_reading.shuffling
        return shuffling and derive_seed(shuffling.seed, lane.key)


def _through(
    tee: TeeReader[FilePiece], pieces_from: Callable[[int], Iterator[FilePiece]], position: int
) -> Iterator[FilePiece]:
    """The pieces of a shared place from a position on."""
    while piece := tee.item_at(position, partial(pieces_from, position)):
        position = piece.stop
        yield piece
