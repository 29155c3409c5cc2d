"""The node at the bottom of a recipe: some files, their reader, and what ``skip`` and ``take`` leave of them.

Opened itself, it takes equal numbers of rows from a few long places in turn. That is how order 1 reads, and how order 2
reads generators, which have no sizes. For files, order 2 puts a ``PlaceReader`` on top.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from shardmark.checkpoint.cursor import START, Bookmark, Count, Cursor, parse_cursor, require
from shardmark.checkpoint.state import Fingerprint
from shardmark.formats.reader import LOST, WHOLE_FILE, AnyReader, Bounds, Footprint
from shardmark.order.deal import Deal, Span, default_spread
from shardmark.order.seeds import derive_seed, digest
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane, all_columns
from shardmark.pipeline.node import AnyNode, Blocks, Node
from shardmark.pipeline.read_ahead import Cost, ReadAhead
from shardmark.pipeline.stream import RowStream
from shardmark.sources.holdout import Holdout, Selection
from shardmark.storage.files import describe_files

T = TypeVar("T")

_UNSHUFFLED_TURN_ROWS = 1024
_REMOTE_THREADS = 32
_LOCAL_THREADS = 2

SourceCursor = tuple[Bookmark, ...]
"""A bookmark for each of the lane's places."""


class PlaceCursor(Cursor, frozen=True):
    span: Count  # its number within the place
    within: object  # the reader's cursor


class RowRange(NamedTuple):
    """What ``skip`` and ``take`` leave of a source's rows."""

    start: int = 0
    stop: int | None = None


ALL_ROWS = RowRange()


class Extent(NamedTuple):
    """The same range as files and the reader's offsets in them. Finding it takes reading, so it is saved."""

    first_file: int = 0
    start: int = 0
    last_file: int = -1  # if there is no end
    stop: int = 0

    def bounds(self, file: int) -> Bounds:
        if file < self.first_file or 0 <= self.last_file < file:
            return Bounds(0, 0)
        return Bounds(self.start if file == self.first_file else 0, self.stop if file == self.last_file else None)


class Source(Node[SourceCursor]):
    """``prepare`` must have been called before it is opened."""

    cursor_type = SourceCursor

    def __init__(self, reader: AnyReader, rows: RowRange = ALL_ROWS, holdouts: Sequence[Holdout] = ()) -> None:
        self.reader = reader
        self.policy = reader.policy
        self.rows = rows
        self.holdouts = holdouts
        self.extent = Extent()
        self.excluded: frozenset[int] = frozenset()  # files that keep their places, and are not read
        self.included_bytes = 1
        self._successor: Source | None = None
        self.footprint = Footprint(0, 0)
        self.unit_bytes: float | None = (
            None  # the mean size of the parts that are best read whole, unless those are files
        )
        self._selections: list[Selection] = []
        self.weights: list[int] = []  # the bytes that there are to read in each file
        self.nbytes = 0  # their sum
        self.units: int | None = None

    def limited(self, skip: int, take: int | None) -> "Source":
        start, stop = self.rows.start + skip, self.rows.stop
        if take is not None:
            stop = start + take if stop is None else min(stop, start + take)
        source = Source(self.reader, RowRange(start if stop is None else min(start, stop), stop))
        source.excluded = self.excluded
        return source

    def in_order_2(self) -> "Source":
        """With its reader's successor, if it has one. That cannot count the rows in front of a seek."""
        successor = self.reader.successor
        if self._successor is None:
            is_whole = self.rows == ALL_ROWS and not self.holdouts
            self._successor = Source(successor) if successor and is_whole and successor.can_seek() else self
            self._successor.excluded = self.excluded
        return self._successor

    def fingerprint(self) -> Fingerprint:
        lines = [f"{self.reader.kind}: {describe_files(self.reader.files)}"]
        if self.rows != ALL_ROWS:
            lines.append(f"rows {self.rows.start} to {self.rows.stop}")
        lines += self.reader.settings()
        if self.excluded:
            lines.append(f"exclude({len(self.excluded)} files, {digest(sorted(self.excluded))})")
        return {"": lines}

    def check_extent(self, saved: list[int]) -> None:
        require(self.rows != ALL_ROWS and len(saved) == len(Extent._fields), "it has bounds that fit no skip or take")
        extent, files = Extent(*saved), len(self.reader.sizes())
        files_exist = 0 <= extent.first_file <= files and -1 <= extent.last_file <= files
        require(files_exist and min(extent.start, extent.stop) >= 0, "the bounds of skip or take lie outside the data")

    def prepare(self, lane: Lane, saved_extent: list[int] | None) -> None:
        """Find out once, before any worker starts, what every lane needs."""
        if self.units is not None:
            return
        self.reader.prepare(lane)
        if self.rows != ALL_ROWS:
            self.extent = Extent(*saved_extent) if saved_extent else self._find_extent(lane)
        sizes = self.reader.sizes()
        self._selections = [holdout.select(self.reader, lane) for holdout in self.holdouts]
        bounds = [self.bounds(file) for file in range(len(sizes))]
        self.weights = [self._weigh(file, size, bounds[file]) for file, size in enumerate(sizes)]
        self.nbytes = sum(self.weights)
        self.included_bytes = max(1, self.nbytes - sum(self.weights[file] for file in self.excluded))
        self.units = self.reader.count_units(self.weights, bounds)
        if self.nbytes:
            self.footprint = self.reader.footprint(self.largest_file)
        if self.nbytes and self.units and self.reader.access() == "seeking":
            self.unit_bytes = self.nbytes / self.units

    @property
    def largest_file(self) -> int:
        return self.weights.index(max(self.weights))

    @property
    def holdout_digest(self) -> int:
        rows = [sorted((file, sorted(rows)) for file, rows in each.rows.items()) for each in self._selections]
        return derive_seed(rows) >> 16

    def bounds(self, file: int) -> Bounds:
        bounds = self.extent.bounds(file)
        for selection in self._selections:
            bounds = selection.narrow(file, bounds)
        return bounds

    def select(self, file: int, block: Block) -> Block:
        """What the holdouts leave of a block of a file."""
        for selection in self._selections:
            block = selection.apply(file, block)
        return block

    def measure_row(self, lane: Lane) -> float:
        """The bytes of a row in memory, from the start of the largest file."""
        for block, _ in self._read_span(lane, Span(self.largest_file), None, None) if self.nbytes else ():
            return block.nbytes / max(1, len(block))
        return 0

    def read_ahead(self, lane: Lane, items: Iterator[T]) -> ReadAhead[T]:
        threads = _REMOTE_THREADS if self.reader.listing.is_remote else _LOCAL_THREADS
        return ReadAhead(items, lane.context.pool, Cost(threads, self.footprint.piece_bytes))

    def deal(self, lane: Lane) -> Deal:
        assert self.units is not None
        seed, spread = None, 1
        if lane.shuffling:
            seed = derive_seed(lane.shuffling.seed, lane.key)
            spread = lane.shuffling.spread or default_spread(lane.count, self.reader.access() == "seeking")
        make = partial(Deal, self.weights, self.units, lane.count, spread, seed)
        return lane.context.share((id(self), seed, spread), make)

    def cursors(self, saved: object) -> Iterator[tuple[AnyNode, object]]:
        bookmarks: SourceCursor | None = parse_cursor(SourceCursor, saved)
        for bookmark in bookmarks or ():
            self._parse_place(bookmark.cursor)
        return super().cursors(bookmarks)

    def open(self, lane: Lane, cursor: SourceCursor | None) -> Blocks[SourceCursor]:
        deal = self.deal(lane)
        places = deal.places(lane.share(lane.index))
        bookmarks = [START] * len(places) if cursor is None else cursor
        require(len(bookmarks) == len(places), f"a lane has {len(places)} places, and its cursor {len(bookmarks)}")
        streams = []
        for place, bookmark in zip(places, bookmarks):
            blocks = self._open_place(lane, deal, place, self._parse_place(bookmark.cursor))
            streams.append(RowStream(blocks, self.policy, bookmark))
        rows = max(1, lane.shuffling.buffer_size // len(streams)) if lane.shuffling else _UNSHUFFLED_TURN_ROWS
        return _take_turns(streams, rows)

    def _parse_place(self, saved: object) -> PlaceCursor | None:
        cursor = parse_cursor(PlaceCursor, saved)
        if cursor is None or (type(cursor.within) is int and cursor.within == LOST):
            return cursor
        return PlaceCursor(cursor.span, parse_cursor(self.reader.cursor_type, cursor.within))

    def _open_place(self, lane: Lane, deal: Deal, place: int, cursor: PlaceCursor | None) -> Blocks[PlaceCursor]:
        first, within = (cursor.span, cursor.within) if cursor else (0, None)
        spans = enumerate(deal.spans(place, first), first)

        def read(number: int, span: Span, within: object = None) -> Blocks[PlaceCursor]:
            blocks = self._read_span(lane, span, deal, within)
            return ((block, PlaceCursor(number, after)) for block, after in blocks)

        # The first span is opened at once, so that lanes which share a stream know of each other before any reads.
        current = next(spans, None)
        require(current or not cursor, "a cursor lies beyond the files of its place")
        later = chain.from_iterable(read(number, span) for number, span in spans)
        blocks = chain(read(*current, within), later) if current else later
        if not self.reader.pure:
            return blocks
        return self.read_ahead(lane, blocks)

    def _read_span(self, lane: Lane, span: Span, deal: Deal | None, cursor: object) -> Blocks[object]:
        if span.low >= span.high or cursor == LOST or span.file in self.excluded:
            return iter(())
        return self.reader.read_or_skip(self.reader.reading(lane, span, self.bounds(span.file), deal), cursor)

    def _weigh(self, file: int, size: int, bounds: Bounds) -> int:
        if bounds == WHOLE_FILE:
            return size
        return 0 if bounds.is_empty or not size else self.reader.weigh(file, bounds)

    def _find_extent(self, lane: Lane) -> Extent:
        lane = replace(lane, wants=all_columns)
        first = self._find_row(lane, self.rows.start)
        return Extent(*first) if self.rows.stop is None else Extent(*first, *self._find_row(lane, self.rows.stop))

    def _find_row(self, lane: Lane, row: int) -> tuple[int, int]:
        """The file that holds a row of the source, and the reader's offset of it."""
        if not row:
            return 0, 0
        sizes = self.reader.sizes()
        for file, size in enumerate(sizes):
            seen, offset = self.reader.find(self.reader.reading(lane, Span(file)), row) if size else (0, None)
            if offset is not None:
                return file, offset
            row -= seen
        return len(sizes), 0


def _take_turns(places: list[RowStream], rows: int) -> Blocks[SourceCursor]:
    while True:
        if len(places) == 1:  # it needs no turns, so pass on what is at hand
            rows = max(1, places[0].rows_at_hand())
        block = join([place.take(rows) for place in places])
        if not block.tags and not block.skips:
            return
        yield block, tuple(place.bookmark() for place in places)
