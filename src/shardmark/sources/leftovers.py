"""What the lanes of an earlier plan left of a pass over a source, as files that can be laid out on new lanes.

Each unfinished place is one such file. It is read as its old lane read it, so its cursor still says which rows are out.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardmark.checkpoint.cursor import Bookmark
from shardmark.formats.reader import FULL, FilePiece, Offset
from shardmark.order.deal import Span
from shardmark.order.layout import Layout
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.sources.places import PlaceReader, Unfinished
from shardmark.sources.source import Source

Pieces = Callable[[Lane, Offset, int], Iterator[FilePiece]]
"""Reads a place from an offset and a position on."""


class Leftover(NamedTuple):
    file: int  # among today's files of the source
    order: tuple[int, float]  # its pass, and where it begins in that file
    weight: int
    start: int  # the position in its place from which on it has rows
    pieces: Pieces


def whole_file(source: Source, file: int) -> Leftover:
    """A file that has been added."""

    def pieces(lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        for piece in (each for each in source.pieces(lane, Span(file), offset, start) if each.stop > start):
            block = source.select(file, piece.load(None))
            yield FilePiece.of(replace(block, skips=block.skips + piece.skips), piece.start, piece.stop, piece.after)

    return Leftover(file, (0, 0), source.weights[file], 0, pieces)


class _OldLane(NamedTuple):
    reading: PlaceReader[Any]
    layout: Layout
    lane: Lane
    bookmark: Bookmark

    def unfinished(self) -> list[Unfinished]:
        places = self.layout.places(self.lane.share(self.lane.index))
        return self.reading.unfinished(self.lane, places, self.bookmark)


@dataclass(slots=True)
class _PiecesLeft:
    """Of one of an old lane's unfinished places. There may be millions, so each is worked out anew when it is read."""

    old: _OldLane
    number: int

    def __call__(self, lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        place, _, saved_offset, rest_of = self.old.unfinished()[self.number]
        old_lane = replace(self.old.lane, context=lane.context, wants=lane.wants, branch=lane.branch)
        for piece in self.old.reading.read_place(old_lane, None, place, max(offset, saved_offset), start):
            yield FilePiece.of(rest_of(piece), piece.start, piece.stop, piece.after)


def left_by(reading: PlaceReader[Any], lane: Lane, bookmark: Bookmark, todays_files: list[int]) -> Iterator[Leftover]:
    """What an old lane has left after a bookmark. ``todays_files`` has the new number of each file of its source."""
    old = _OldLane(reading, reading.layout(lane), lane, bookmark)
    for number, (place, start, _, _) in enumerate(old.unfinished()):
        file, order = place.span.file, (lane.passes, float(place.span.low))
        if isinstance(reading.files, Leftovers):  # of a yet earlier change
            file, order, *_ = reading.files.leftover(file)
        weight = max(1, round(reading.weigh(place) * (1 - start / FULL)))
        yield Leftover(todays_files[file], order, weight, start, _PiecesLeft(old, number))


class Leftovers:
    """They are ``Files``, in the order of the source's own. One can be cut wherever a piece begins."""

    def __init__(self, source: Source, leftovers: Iterable[Leftover]) -> None:
        self._source = source
        self._pieces: list[Pieces] = []
        columns = array("d")  # which holds each of these numbers exactly, in far less memory than a list
        for file, order, weight, start, pieces in leftovers:
            columns.extend([order[0], file, order[1], weight, start, len(self._pieces)])
            self._pieces.append(pieces)
        table = np.array(columns).reshape(-1, 6)
        self._table = table[np.lexsort((table[:, 2], table[:, 1], table[:, 0]))]
        files, weights = self._table[:, 1], self._table[:, 3]
        self.weights: list[int] = weights.astype(np.int64).tolist()
        self.unit_bytes = source.unit_bytes and max(source.unit_bytes, SIZES.piece)
        left = int(weights[~np.isin(files, list(source.excluded))].sum())
        self.included_bytes = max(source.included_bytes, left)
        self.done_before = 1 - left / self.included_bytes

    def leftover(self, number: int) -> Leftover:
        passes, file, begins, weight, start, pieces = self._table[number].tolist()
        return Leftover(int(file), (int(passes), begins), int(weight), int(start), self._pieces[int(pieces)])

    def is_excluded(self, file: int) -> bool:
        return self._source.is_excluded(self.file_in_source(file))

    def file_in_source(self, file: int) -> int:
        return int(self._table[file, 1])

    def select(self, file: int, block: Block) -> Block:
        return self._source.select(self.file_in_source(file), block)  # a migration may have brought in a holdout

    def pieces(self, lane: Lane, span: Span, offset: Offset, start: int) -> Iterator[FilePiece]:
        """A piece belongs to the span in which it begins."""
        leftover = self.leftover(span.file)
        length = max(0, FULL - leftover.start)
        part = _Range(*(leftover.start + int(edge * length) for edge in (span.low, span.high)))
        for piece in leftover.pieces(lane, offset, part.in_place(start)):
            if span.high < 1 and piece.start >= part.high:
                return
            if piece.stop > part.low and (piece.start >= part.low or not span.low):
                yield piece._replace(start=part.within(piece.start), stop=part.within(piece.stop))
            if span.high < 1 and piece.stop >= part.high:
                return


class _Range(NamedTuple):
    """A part of a place. Its own positions go from 0 to ``FULL``, and on at the place's pace if a piece ends later."""

    low: int
    high: int

    def within(self, position: int) -> int:
        if position > self.high:
            return FULL + position - self.high
        return max(0, position - self.low) * FULL // max(1, self.high - self.low)

    def in_place(self, position: int) -> int:
        """Never beyond the position in the place that ``within`` turns into this one."""
        return self.high + position - FULL if position > FULL else self.low + position * (self.high - self.low) // FULL
