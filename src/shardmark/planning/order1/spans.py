"""The rows that order 1 gave a span of a file, from its reader's cursor on, read as today's pieces."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import Count, parse_cursor, require
from shardmark.checkpoint.plan import Key, SourcePlan
from shardmark.formats.jsonl import JsonLinesReader
from shardmark.formats.parquet import ParquetReader
from shardmark.formats.parquet_footers import CORRUPT
from shardmark.formats.reader import FILE_START, FilePiece, Offset
from shardmark.order.deal import Span
from shardmark.order.seeds import GOLDEN, derive_seed, permutation
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block, no_rows
from shardmark.pipeline.lane import Lane
from shardmark.sources.source import Source

_WHOLE_GROUP_BYTES = 16 << 20  # lanes that shared a larger row group took stretches of it, and not random rows


def was_read_by_datasets(plan: SourcePlan) -> bool:
    """Order 1 had readers of its own only for parquet and JSON Lines."""
    return plan.data[0].startswith("opaque")


def old_span(source: Source, plan: SourcePlan, key: Key, span: Span, cursor: object) -> "OldSpan":
    """``key`` is that of the old lane."""
    if isinstance(source.reader, ParquetReader):
        seed = plan.shuffling and plan.shuffling.seed
        return _ParquetSpan(source, span, parse_cursor(Count, cursor) or 0, seed, key)
    if isinstance(source.reader, JsonLinesReader) and isinstance(cursor, list | tuple):
        offset, _ = parse_cursor(tuple[Count, Count], cursor) or (0, 0)
        return _from_byte(source, span, offset)
    return _StreamSpan(source, span, parse_cursor(Count, cursor) or 0)


@dataclass(frozen=True)
class OldSpan:
    """A span that has the same rows today. Subclasses are for those that do not."""

    source: Source
    span: Span

    def weigh(self) -> int:
        """About how many bytes it has left."""
        return max(1, round(self.source.weights[self.span.file] * (self.span.high - self.span.low)))

    def pieces(self, lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        """Loaded, and from the one that holds ``start`` on."""
        for piece in self.source.pieces(lane, self.span, offset, start):
            if piece.stop > start:
                yield _with_rows(piece, piece.load(None), counts_faults=True)


def _with_rows(piece: FilePiece, rows: Block, counts_faults: bool) -> FilePiece:
    """Of the spans that share a piece, only one counts the faults of the piece as a whole."""
    skips = rows.skips + piece.skips if counts_faults else rows.skips
    return FilePiece.of(replace(rows, skips=skips), piece.start, piece.stop, piece.after)


def _from_byte(source: Source, span: Span, offset: int) -> OldSpan:
    """In plain JSON Lines a span was a range of bytes, as it is today, and the cursor was the start of a line."""
    bounds, size = source.bounds(span.file), source.reader.sizes()[span.file]
    length = (size if bounds.stop is None else bounds.stop) - bounds.start
    require(length > 0 and bounds.start + span.cut(length).start <= offset <= size, "a cursor lies outside its file")
    return OldSpan(source, Span(span.file, min(span.high, Fraction(offset - bounds.start, length)), span.high))


@dataclass(frozen=True)
class _StreamSpan(OldSpan):
    """A file that could only be read from its start. Lanes that shared it took its rows by stride."""

    next_row: int

    def pieces(self, lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        reader, span = self.source.reader, self.span
        is_shared = span.splits_units(1) and span.high - span.low < 1
        if isinstance(reader, JsonLinesReader) and reader._seeks(span.file):  # a plain file that had not been begun
            return super().pieces(lane, offset, start)
        if not is_shared and not span.cut(1):  # a neighbour read it whole
            return iter(())
        if not is_shared and not self.next_row:
            return OldSpan(self.source, Span(span.file)).pieces(lane, offset, start)
        return self._counted_pieces(lane, start, span.cut(2**64) if is_shared else range(2**64))

    def _counted_pieces(self, lane: Lane, start: int, share: range) -> Iterator[FilePiece]:
        """Rows are numbered as they come. In JSON Lines, blank and bad lines have numbers too."""
        stop_row = self.source.bounds(self.span.file).start
        for piece in self.source.pieces(lane, Span(self.span.file), FILE_START, 0):
            first_row, stop_row = stop_row, stop_row + piece.rows
            if piece.stop <= start:
                continue
            numbers = np.arange(first_row, stop_row)
            strides = numbers.astype(np.uint64) * GOLDEN
            is_own = (strides >= np.uint64(share.start)) & (strides <= np.uint64(share.stop - 1))
            own = np.flatnonzero(is_own & (numbers >= self.next_row))
            counts_faults = not share.start and first_row >= self.next_row
            yield _with_rows(piece, piece.load(own) if len(own) else no_rows(), counts_faults)


@dataclass(frozen=True)
class _ParquetSpan(OldSpan):
    """Whole row groups or, where those were too few, a share of the rows. ``seed`` is the shuffle's."""

    next_row: int
    seed: int | None
    key: Key

    def weigh(self) -> int:
        """The rows of the largest file stand for all, which spares a footer for each place."""
        source, span = self.source, self.span
        unit_size = source.reader.unit_size(source.largest_file) if self.next_row else None
        if not unit_size or not unit_size.unit_rows:
            return super().weigh()
        rows_before = self.next_row - source.bounds(span.file).start
        left = source.weights[span.file] * span.high - rows_before * unit_size.unit_bytes / unit_size.unit_rows
        whole = super().weigh()
        return min(whole, max(round(left), 1 + whole // 10))

    def pieces(self, lane: Lane, offset: Offset, start: int) -> Iterator[FilePiece]:
        try:
            groups, shares = self._own_groups(lane)
        except CORRUPT:  # the reader reports it
            yield from super().pieces(lane, offset, start)
            return
        counts_faults = shares is None or not self.span.low
        for piece in self.source.pieces(lane, groups, offset, start) if groups.low < groups.high else ():
            if piece.stop > start:
                block = piece.load(None)
                numbers = np.array([origins.decode(origins.trace(tag).codes[0]).row for tag in block.tags], np.intp)
                is_own = True if shares is None else np.isin(numbers, shares)
                yield _with_rows(piece, block.pick(np.flatnonzero(is_own & (numbers >= self.next_row))), counts_faults)

    def _own_groups(self, lane: Lane) -> tuple[Span, NDArray[np.intp] | None]:
        """The groups that still have rows of the span. If they were shared, also the numbers of its own rows."""
        reader, span = self.source.reader, self.span
        assert isinstance(reader, ParquetReader)
        retrier = lane.context.retrier(reader.policy.retry_seconds)
        groups = reader._groups(span.file, self.source.bounds(span.file), retrier)
        own, shares = list(span.cut(len(groups))), None
        if span.splits_units(len(groups)):
            metadata = reader._footers.get(reader.files[span.file], retrier).metadata
            firsts = [0, *accumulate(group.size for group in groups)]
            rows, by_group = span.cut(firsts[-1]), {}
            for index, (group, first) in enumerate(zip(groups, firsts)):
                low, high = max(0, rows.start - first), min(group.size, rows.stop - first)
                if low < high:
                    is_small = metadata.row_group(group.number).total_byte_size <= _WHOLE_GROUP_BYTES
                    by_group[index] = group.start + self._order_of(group.number, group.size, is_small)[low:high]
            own, shares = list(by_group), np.concatenate([np.zeros(0, np.intp), *by_group.values()])
        left = [index for index in own if groups[index].stop > self.next_row]
        first, stop = (left[0], left[-1] + 1) if left else (0, 0)
        return Span(span.file, Fraction(first, len(groups) or 1), Fraction(stop, len(groups) or 1)), shares

    def _order_of(self, group: int, rows: int, is_small: bool) -> NDArray[np.intp]:
        """The order in which a group's rows were cut into shares."""
        if self.seed is None or not is_small:
            return np.arange(rows)
        return permutation(rows, derive_seed(self.seed, self.key, self.span.file, group))
