"""Reads a source that has no sizes, such as a generator. A lane takes equal numbers of rows from its places in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from shardmark.checkpoint.cursor import START, Bookmark, Count, Cursor, parse_cursor, require
from shardmark.checkpoint.plan import SourcePlan
from shardmark.formats.fallback import FallbackReader
from shardmark.formats.reader import RowNumber
from shardmark.order.deal import Deal, Span, default_spread
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, Node
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source
from shardmark.sources.stride import LOST, Stride
from shardmark.timing import DECODING

_UNSHUFFLED_TURN_ROWS = 1024

ShardsCursor = tuple[Bookmark, ...]
"""A bookmark for each of the lane's places."""


class PlaceCursor(Cursor, frozen=True):
    span: Count  # its number within the place
    within: object  # the number of the shard's next row, or ``LOST``


class ByShards(Node[ShardsCursor]):
    """``number`` is the source's index among the sources of its recipe, which goes into the origins of its rows."""

    cursor_type = ShardsCursor

    def __init__(self, source: Source, plan: SourcePlan, number: int) -> None:
        assert isinstance(source.reader, FallbackReader)  # every other reader knows its sizes
        self._reader = source.reader
        self.source = source
        self.policy = source.policy
        self._shuffling = plan.shuffling
        self._is_consecutive = bool(plan.consecutive)
        self._number = number

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.source}

    def validate(self, saved: object) -> None:
        bookmarks: ShardsCursor | None = parse_cursor(ShardsCursor, saved)
        for bookmark in bookmarks or ():
            self._parse_place(bookmark.cursor)

    def count_open_places(self, lane: Lane) -> int:
        return len(self._deal(lane).places(0))

    def count_reads(self, lane: Lane, processes: Sequence[Sequence[int]]) -> float:
        """The share of the shards that is read in a pass by these processes, each of which has some lanes."""
        deal, shards = self._deal(lane), 0
        for own in processes:
            spans = (span for index in own for place in deal.places(index) for span in deal.spans(place))
            shards += len({span.file for span in spans if span.splits_units(1) or span.cut(1)})
        return shards / max(1, self.source.units or 1)

    @property
    def name_in_profile(self) -> str:
        return "the generator" if self._reader.runs_generator else DECODING

    def open(self, lane: Lane, cursor: ShardsCursor | None) -> Blocks[ShardsCursor]:
        lane = replace(lane, source=self._number)
        deal = self._deal(lane)
        places = deal.places(lane.share(lane.index))
        bookmarks = [START] * len(places) if cursor is None else cursor
        require(len(bookmarks) == len(places), f"a lane has {len(places)} places, and its cursor {len(bookmarks)}")
        streams = []
        for place, bookmark in zip(places, bookmarks):
            blocks = self._open_place(lane, deal, place, self._parse_place(bookmark.cursor))
            streams.append(RowStream(blocks, self.policy, bookmark))
        rows = max(1, self._shuffling.buffer_size // len(streams)) if self._shuffling else _UNSHUFFLED_TURN_ROWS
        return _take_turns(streams, rows)

    def _deal(self, lane: Lane) -> Deal:
        source, seed, spread = self.source, None, 1
        if self._shuffling:
            seed = derive_seed(self._shuffling.seed, lane.key)
            spread = 1 if self._is_consecutive else self._shuffling.spread or default_spread(lane.count)
        assert source.units is not None
        make = partial(Deal, source.weights, source.units, lane.count, spread, seed)
        return lane.context.share((id(self), seed, lane.count), make)

    def _parse_place(self, saved: object) -> PlaceCursor | None:
        cursor = parse_cursor(PlaceCursor, saved)
        if cursor is None or (type(cursor.within) is int and cursor.within == LOST):
            return cursor
        return PlaceCursor(cursor.span, parse_cursor(RowNumber, cursor.within))

    def _open_place(self, lane: Lane, deal: Deal, place: int, cursor: PlaceCursor | None) -> Blocks[PlaceCursor]:
        first, within = (cursor.span, cursor.within) if cursor else (0, None)
        spans = enumerate(deal.spans(place, first), first)

        def read(number: int, span: Span, within: Any = None) -> Blocks[PlaceCursor]:
            blocks = self._read_span(lane, span, deal, within)
            return ((block, PlaceCursor(number, after)) for block, after in blocks)

        # The first span is opened at once, so that lanes which share a stream know of each other before any reads.
        current = next(spans, None)
        require(current or not cursor, "a cursor lies beyond the files of its place")
        later = chain.from_iterable(read(number, span) for number, span in spans)
        blocks = chain(read(*current, within), later) if current else later
        return self.source.read_ahead(lane, blocks) if self._reader.pure else blocks

    def _read_span(self, lane: Lane, span: Span, deal: Deal, row: int | None) -> Blocks[int]:
        if span.low >= span.high or row == LOST:
            return iter(())
        reading = self._reader.reading(lane, span, self.source.bounds(span.file))
        return Stride(self._reader, reading, deal, row).blocks()


def _take_turns(places: list[RowStream], rows: int) -> Blocks[ShardsCursor]:
    """Each block has so many rows of every place that still has some."""
    while True:
        if len(places) == 1:  # a single place needs no turns, so its blocks are passed on as they come
            rows = max(1, places[0].rows_at_hand())
        block = join([place.take(rows) for place in places])
        if not block.tags and not block.skips:
            return
        yield block, tuple(place.bookmark() for place in places)
