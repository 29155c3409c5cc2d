"""Parquet: a span is rounded to whole row groups, which the footer lets us fetch directly."""

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

from shardmark.errors import DataError, summary
from shardmark.formats.parquet_filters import as_condition, options_of
from shardmark.formats.parquet_footers import CORRUPT, Footer, Footers, GroupRows
from shardmark.formats.parquet_groups import GroupDecoder, Selection
from shardmark.formats.parquet_sizes import decoded_bytes, footprint
from shardmark.formats.reader import (
    FULL,
    WHOLE_FILE,
    Access,
    Bounds,
    FilePiece,
    Footprint,
    Reader,
    Reading,
    StreamFiles,
    UnitSize,
)
from shardmark.order.seeds import digest
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, no_rows
from shardmark.storage.files import Location
from shardmark.storage.retry import Retrier

_USUAL_PLACES = 64  # about how many places a process has open at once


class ParquetReader(Reader):
    kind = "parquet"

    def __init__(self, stream: StreamFiles) -> None:
        config, listing, policy = stream.config, stream.listing, stream.policy
        if getattr(config, "on_bad_files", "error") != "error":
            policy = replace(policy, skip=True)
        self._chosen_groups: list[list[int]] | None = None  # for each file
        entries = stream.arguments.get("row_groups_list") or [None]
        if entries[0] is not None:
            by_file = _groups_by_file(listing.locations, entries)
            listing, self._chosen_groups = listing.of(list(by_file)), list(by_file.values())
        super().__init__(listing, policy)
        condition = as_condition(config.filters)
        scan_options = getattr(config, "fragment_scan_options", None)
        verifies_pages = bool(scan_options and scan_options.page_checksum_verification)
        features, all_columns = stream.features or {}, config.columns is None
        self._selection = Selection(features, condition, all_columns, not stream.has_chosen_fields, verifies_pages)
        self._footers = Footers(condition)

    @classmethod
    def create(cls, stream: StreamFiles) -> "ParquetReader | None":
        return cls(stream) if stream.format == "Parquet" and stream.codecs == {""} else None

    def access(self) -> Access:
        return "seeking"

    def settings(self) -> list[str]:
        lines = []
        if self._selection.condition is not None:
            words = re.findall(r"[^\s,\[\]]+", str(self._selection.condition))
            lines.append(f"filters {digest(sorted(words))}")  # sorted, since the members of a set have no order
        if self._chosen_groups:
            lines.append(f"row groups {digest(self._chosen_groups)}")
        return lines

    def options(self) -> dict[str, str]:
        return options_of(self._selection.condition)

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        """An estimate from the largest file's footer. If it is off, lanes are less even, but no row is lost."""
        largest = weights.index(max(weights))
        try:
            groups = len(self._groups(largest, bounds[largest], self.retrier())) if weights[largest] else 0
        except CORRUPT:
            groups = 0
        return round(groups * sum(weights) / weights[largest]) if groups else len(weights)

    def weigh(self, file: int, bounds: Bounds) -> int:
        rows = sum(group.size for group in self._groups(file, bounds, self.retrier()))
        all_rows = self._footers.get(self.files[file], self.retrier()).rows
        return -(-self.files[file].size * rows // max(1, all_rows))

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        if self._selection.condition is not None or self.policy.skip:  # the footer does not tell which rows are left
            return super().find(reading, rows)
        seen = 0
        self._footer(reading)  # which raises if it is bad
        for group in self._own_rows(reading):
            if seen + group.size > rows:
                return rows, group.start + rows - seen
            seen += group.size
        return seen, None

    def footprint(self, file: int) -> Footprint:
        try:
            footer = self._footers.get(self.files[file], self.retrier())
            groups = map(footer.metadata.row_group, range(footer.metadata.num_row_groups))
            of_rows = footprint(max(groups, key=decoded_bytes))
        except CORRUPT:
            return super().footprint(file)
        # The places of one file share its footer, so with few files each place bears only a part of one.
        footer_bytes = footer.nbytes * min(len(self.files), _USUAL_PLACES) // _USUAL_PLACES
        return of_rows._replace(place_bytes=of_rows.place_bytes + SIZES.scaled(footer_bytes))

    def unit_size(self, file: int) -> UnitSize | None:
        try:
            groups = self._groups(file, WHOLE_FILE, self.retrier())
        except CORRUPT:
            groups = []
        count = max(1, len(groups))
        return UnitSize(self.files[file].size / count, sum(group.size for group in groups) / count)

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        try:
            footer = self._footer(reading)
        except _BadFooter as error:
            skip = self.policy.reject(error, reading.lane.branch, rows=0, files=1)
            yield FilePiece.of(no_rows() if reading.span.low else no_rows(skip), 0, 1)
            return
        own, decoder = self._own_rows(reading), self._decoder(reading, footer)
        total = sum(group.size for group in own)
        done = 0

        def as_piece(shift: int, block: Block, row: int) -> FilePiece:
            nonlocal done
            piece_start, done = done * FULL // total, shift + row
            return FilePiece.of(block, piece_start, done * FULL // total)

        for batch in decoder.batches(own):
            after = done + sum(group.size for group in batch)
            if after * FULL // total > start:
                # Without a loop variable, which would keep a piece alive beside its shuffled copy.
                yield from starmap(partial(as_piece, after - batch[-1].stop), decoder.decode(batch))
            done = after

    def _footer(self, reading: Reading) -> Footer:
        """Lanes that share a file fetch its footer once.

        The caller must keep the result while it reads, or a large footer may leave the cache and be fetched again.
        """
        file = reading.span.file
        once = reading.lane.context.share((id(self), file), _Once)
        try:
            with once.lock:
                return self._footers.get(self.files[file], reading.retrier)
        except CORRUPT as error:
            raise _BadFooter(f"is no readable parquet file: {summary(error)}", self.name(file)) from None

    def _decoder(self, reading: Reading, footer: Footer) -> GroupDecoder:
        return GroupDecoder(self.files[reading.span.file], footer, self._selection, reading, self.policy)

    def _own_rows(self, reading: Reading) -> list[GroupRows]:
        span = reading.span
        groups = self._groups(span.file, reading.bounds, reading.retrier)
        own = span.cut(len(groups))
        return groups[own.start : own.stop]

    def _groups(self, file: int, bounds: Bounds, retrier: Retrier) -> list[GroupRows]:
        """The rows of each group that are within bounds."""
        footer = self._footers.get(self.files[file], retrier)
        if bounds == WHOLE_FILE and not self._chosen_groups:
            return footer.groups
        numbers = (self._chosen_groups and self._chosen_groups[file]) or range(len(footer.starts) - 1)
        stop = footer.rows if bounds.stop is None else bounds.stop
        groups = (GroupRows(n, max(footer.starts[n], bounds.start), min(footer.starts[n + 1], stop)) for n in numbers)
        return [group for group in groups if group.size > 0]


class _BadFooter(DataError):
    pass


class _Once:
    """A lock in an object of its own, since the context shares only what it can refer to weakly."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


def _groups_by_file(locations: Sequence[Location], entries: Sequence[Any]) -> dict[Location, list[int]]:
    """After ``reshard()``, a stream names each file once for each of its row groups."""
    by_file: dict[Location, list[int]] = {}
    for location, numbers in zip(locations, entries):
        by_file.setdefault(location, []).extend(numbers)
    return {location: sorted(numbers) for location, numbers in by_file.items()}
