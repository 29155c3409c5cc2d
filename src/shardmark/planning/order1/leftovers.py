"""What a lane of order 1 has left of a pass over some files, as leftovers.

Such a lane took equal turns from a few places of a ``Deal``, each of which is some spans of files in a row. Its cursor
has a bookmark for each place: a span, the reader's cursor within it, and how many rows after that are out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.plan import SourcePlan
from shardmark.formats.reader import FILE_START, FilePiece, Offset
from shardmark.hf.order1 import files_of_shards
from shardmark.order.deal import Deal
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import no_rows
from shardmark.pipeline.lane import Lane
from shardmark.planning.order1.spans import OldSpan, old_span, was_read_by_datasets
from shardmark.sources.leftovers import Leftover
from shardmark.sources.shards import PlaceCursor, ShardsCursor
from shardmark.sources.source import Source

_UNSHUFFLED_TURN_ROWS = 1024
_LOST = -1  # in place of a reader's cursor: the rest of the span could not be read
_SPANS_IN_REACH = 8
_FEW_ROWS = 1 << 14


class OrderOneSource:
    """A prepared source as order 1 dealt it. ``todays_files`` has the new number of each of its files."""

    def __init__(self, source: Source, plan: SourcePlan, todays_files: Sequence[int]) -> None:
        self._source = source
        self._plan = plan
        self._todays_files = todays_files
        self._files_of_shards = files_of_shards(source.described)
        self._deals: dict[tuple[int, int | None], Deal] = {}

    def left_by(self, lane: Lane, bookmark: Bookmark) -> list[Leftover]:
        """A leftover for each span that an old lane has not finished at a bookmark. It reads no row."""
        deal = self._deal(lane)
        places = deal.places(lane.share(lane.index))
        bookmarks: ShardsCursor = parse_cursor(ShardsCursor, bookmark.cursor) or (START,) * len(places)
        require(len(bookmarks) == len(places), f"a lane has {len(places)} places, and its cursor {len(bookmarks)}")
        leftovers = []
        for place, own, rows_in_turns in zip(places, bookmarks, self._share_out(bookmark.rows, len(places))):
            spans = self._spans_left(lane, deal, place, parse_cursor(PlaceCursor, own.cursor) or PlaceCursor(0, None))
            # Each process that reads a span within reach must count the rows that are out, so the reach is short.
            reach = len(spans) if rows_in_turns > _FEW_ROWS else _SPANS_IN_REACH
            rest = _RestOfPlace(lane.source, lane.passes, spans[:reach], own.rows + rows_in_turns)
            for number, each in enumerate(spans):
                order = lane.passes, float(each.span.low)
                file = self._todays_files[each.span.file]
                leftovers.append(Leftover(file, order, each.weigh(), 0, partial(rest.pieces, number, each)))
        return leftovers

    def _deal(self, lane: Lane) -> Deal:
        source, shuffling = self._source, self._plan.shuffling
        seed = shuffling and derive_seed(shuffling.seed, lane.key)
        if (lane.count, seed) not in self._deals:
            weights, units, seeks = source.weights, source.units or 0, source.reader.access() == "seeking"
            if was_read_by_datasets(self._plan):
                weights = [file.size if weight else 0 for file, weight in zip(source.reader.files, weights)]
                units, seeks = sum(map(bool, weights)), False
            default_spread = max(1, min(10, 640 // lane.count) if seeks else min(2, 128 // lane.count))
            spread = (shuffling.spread or default_spread) if shuffling else 1
            self._deals[lane.count, seed] = Deal(weights, units, lane.count, spread, seed)
        return self._deals[lane.count, seed]

    def _share_out(self, rows: int, places: int) -> list[int]:
        """At least so many of a lane's next rows are of each place. If some have run out, the others gave more."""
        shuffling = self._plan.shuffling
        turn = max(1, shuffling.buffer_size // places) if shuffling else _UNSHUFFLED_TURN_ROWS
        rounds, in_last_round = divmod(rows, turn * places)
        return [rounds * turn + min(turn, max(0, in_last_round - turn * place)) for place in range(places)]

    def _spans_left(self, lane: Lane, deal: Deal, place: int, cursor: PlaceCursor) -> list[OldSpan]:
        source, plan = self._source, self._plan
        spans = list(deal.spans(place, cursor.span))
        require(spans or cursor.within is None, "a cursor lies beyond the files of its place")
        left = []
        for number, span in enumerate(spans):
            within = None if number else cursor.within
            if self._files_of_shards:
                span = span._replace(file=self._files_of_shards[span.file])
            was_excluded = source.is_excluded(span.file) and plan.exclusion == source.exclusion_line()
            if span.low < span.high and within != _LOST and not was_excluded:
                left.append(old_span(source, plan, lane.key, span, within))
        return left


class _FirstToCome(NamedTuple):
    """The first row of a place that is not out."""

    span: int
    piece: int  # its start
    row: int  # within that piece


@dataclass
class _RestOfPlace:
    """The first ``rows_out`` rows of these spans are out. Where they end is found when the place is first read."""

    source_number: int
    passes: int
    spans: list[OldSpan]
    rows_out: int
    _first: _FirstToCome | None = None

    def pieces(self, number: int, span: OldSpan, lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        """Those of the place's span that has this number."""
        lane = replace(lane, source=self.source_number, passes=self.passes)
        first = self._first_to_come(lane) if self.rows_out and number < len(self.spans) else _FirstToCome(0, 0, 0)
        if number < first.span:
            return
        for piece in span.pieces(lane, offset, start):
            if number == first.span and piece.start <= first.piece:
                block = piece.load(None)
                rest = block.cut(first.row, len(block)) if piece.start == first.piece else no_rows()
                skips = piece.skips if not first.row and piece.start == first.piece else ()
                piece = FilePiece.of(replace(rest, skips=skips), piece.start, piece.stop, piece.after)
            yield piece

    def _first_to_come(self, lane: Lane) -> _FirstToCome:
        if self._first is None:
            self._first = self._count_rows_out(lane)
        return self._first

    def _count_rows_out(self, lane: Lane) -> _FirstToCome:
        rows = self.rows_out
        for number, span in enumerate(self.spans):
            if span.source.is_excluded(span.span.file):  # it must not be read, so the spans after it come whole
                return _FirstToCome(number, 0, 0)
            for piece in span.pieces(lane, FILE_START, 0):
                if rows < piece.rows:
                    return _FirstToCome(number, piece.start, rows)
                rows -= piece.rows
        return _FirstToCome(len(self.spans), 0, 0)
