"""Parquet: a span snaps to row groups, or to rows where groups are too few. The cursor is a row of the file."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardmark.blocks import Block, join
from shardmark.errors import DataError, FetchError, summary
from shardmark.features import Caster
from shardmark.node import Blocks, Policy
from shardmark.randomness import derive, digest, permutation
from shardmark.sources import fetch
from shardmark.sources.files import Location
from shardmark.sources.retry import Patience
from shardmark.sources.source import PIECE_BYTES, Part, Reading, Source
from shardmark.state import Fingerprint

FOOTER_CACHE_BYTES = 32 << 20
WHOLE_GROUP_BYTES = 16 << 20
"""A larger row group is streamed in pieces."""
_GAP_BYTES = 64 << 10  # fetching this much that is not needed is cheaper than another request
_CORRUPT = (pa.ArrowException, OSError, ValueError, TypeError)


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    starts: list[int]  # the first row of each group, then the number of rows
    size: int


class _Rows(NamedTuple):
    group: int
    start: int
    stop: int
    picks: NDArray[np.intp] | None = None  # of those rows, if not all


class _Once:
    def __init__(self) -> None:
        self.lock = threading.Lock()


class Parquet(Source):
    kind = "parquet"

    def __init__(
        self,
        locations: Sequence[Location],
        policy: Policy,
        features: Mapping[str, Any],
        filters: Any,
        all_columns: bool,
        groups: Sequence[Sequence[int] | None] | None = None,
    ) -> None:
        super().__init__(locations, policy)
        self.features, self.groups, self.all_columns = features, groups, all_columns
        self.filter = pq.filters_to_expression(filters) if isinstance(filters, list) else filters
        self._footers: dict[int, _Footer] = {}
        self._footer_share = 0.001  # of a file's size; learnt from the footers seen, to get the next in one request
        self._units: int | None = None

    def access(self) -> str:
        return "seeking"

    def fingerprint(self) -> Fingerprint:
        lines = super().fingerprint()[""]
        lines += [f"filters {digest(_canonical(self.filter))}"] if self.filter is not None else []
        return {"": lines + ([f"row groups {digest(self.groups)}"] if self.groups else [])}

    def units(self) -> int:
        if self._units is None:  # one footer stands for all: this only steers the balance
            weights = self.weights
            sample = max(range(len(weights)), key=weights.__getitem__)
            try:
                groups = len(self._groups(sample, self.part(sample), self._patience())) if weights[sample] else 0
            except _CORRUPT:
                groups = 0
            self._units = round(groups * sum(weights) / weights[sample]) if groups else len(weights)
        return self._units

    def weight(self, file: int, part: Part) -> int:
        if not super().weight(file, part):
            return 0
        rows = sum(each.stop - each.start for each in self._groups(file, part, self._patience()))
        return -(-self.files[file].size * rows // max(1, self._footer(file, self._patience()).starts[-1]))

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        if self.filter is not None or self.policy.skip:
            return super().find(reading, rows)
        seen = 0
        for _, start, stop, _ in self._own(reading):
            if seen + stop - start > rows:
                return rows, start + rows - seen
            seen += stop - start
        return seen, None

    def read(self, reading: Reading, cursor: Any) -> Blocks:
        file = self.files[reading.span.file]
        row = cursor or 0
        if row < 0:
            return
        try:
            own = self._own(reading)
        except DataError as error:
            if isinstance(error, FetchError) or not self.policy.skip:
                raise
            # Of the lanes that touch the file, the one with its start counts it.
            skips = () if reading.span.low else (reading.lane.reject(self.policy, error, 0, 1),)
            yield Block([], [], skips), -1
            return
        todo = [rows._replace(start=max(rows.start, row)) for rows in own if rows.stop > row]
        if todo:
            footer = self._footer(reading.span.file, reading.patience)
            with fetch.Reader(file, reading.patience) if file.protocol else pa.OSFile(file.url) as raw:
                yield from _FileReader(self, reading, footer, raw).blocks(todo)

    def _patience(self) -> Patience:
        return Patience(self.policy.retry_seconds)

    def _own(self, reading: Reading) -> list[_Rows]:
        span = reading.span
        once = reading.lane.host.share((id(self), span.file), _Once)
        try:
            with once.lock:
                groups = self._groups(span.file, reading.part, reading.patience)
        except _CORRUPT as error:
            raise DataError(f"is no readable parquet file: {summary(error)}", self.name(span.file)) from None
        if not span.splits(len(groups)):
            return [groups[i] for i in span.cut(len(groups))]
        firsts = [0, *accumulate(each.stop - each.start for each in groups)]
        rows, shuffling, own = span.cut(firsts[-1]), reading.lane.shuffling, []
        metadata = self._footer(span.file, reading.patience).metadata
        for (group, start, stop, _), first in zip(groups, firsts):
            low, high = max(0, rows.start - first), min(stop - start, rows.stop - first)
            if low < high and shuffling and metadata.row_group(group).total_byte_size <= WHOLE_GROUP_BYTES:
                # It is decoded whole in any case, so take rows from all over it: small data is shuffled fully.
                order = permutation(stop - start, derive(shuffling.seed, reading.lane.key, span.file, group))
                own.append(_Rows(group, start, stop, np.sort(order[low:high]) + start))
            elif low < high:
                own.append(_Rows(group, start + low, start + high))
        return own

    def _groups(self, file: int, part: Part, patience: Patience) -> list[_Rows]:
        starts = self._footer(file, patience).starts
        chosen = (self.groups and self.groups[file]) or range(len(starts) - 1)
        stop = starts[-1] if part.stop is None else part.stop
        clipped = (_Rows(g, max(starts[g], part.start), min(starts[g + 1], stop)) for g in chosen)
        return [rows for rows in clipped if rows.start < rows.stop]

    def _footer(self, number: int, patience: Patience) -> _Footer:
        if footer := self._footers.get(number):
            return footer
        file = self.files[number]
        tail = fetch.read(file, max(0, file.size - 1024 - int(file.size * self._footer_share)), file.size, patience)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and len(tail) < size <= file.size:
            tail = fetch.read(file, file.size - size, file.size - len(tail), patience) + tail
        metadata = pq.read_metadata(pa.BufferReader(tail))
        self._footer_share = min(0.05, 1.25 * size / file.size)
        rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        footer = self._footers[number] = _Footer(metadata, [0, *accumulate(rows)], size)
        kept = dict(self._footers)
        if len(kept) > 1 and sum(max(other.size, 1 << 15) for other in kept.values()) > FOOTER_CACHE_BYTES:
            self._footers.pop(next(iter(kept)), None)
        return footer


class _FileReader:
    """Decodes row groups of one open file."""

    def __init__(self, source: Parquet, reading: Reading, footer: _Footer, raw: Any) -> None:
        self.source, self.reading, self.footer, self.raw = source, reading, footer, raw
        self.caster = Caster({name: kind for name, kind in source.features.items() if reading.lane.wants(name)})
        tested = str(source.filter) if source.filter is not None else ""
        stored = footer.metadata.schema.to_arrow_schema().names
        if source.all_columns:
            reading.leave_out(set(stored) - source.features.keys())
        self.columns = [name for name in stored if name in self.caster.features or name in tested]
        paths = (footer.metadata.schema.column(i).path for i in range(footer.metadata.num_columns))
        prefixes = tuple(f"{name}." for name in self.columns)
        self.leaves = [i for i, path in enumerate(paths) if f"{path}.".startswith(prefixes)]

    def blocks(self, todo: list[_Rows]) -> Blocks:
        """Small groups are fetched together and come as one block; a large one comes in many."""
        pending: list[_Rows] = []
        size = 0
        for rows, following in zip(todo, [*todo[1:], None]):
            pending.append(rows)
            size += self._bytes(rows.group)
            if size >= PIECE_BYTES or following is None or self._bytes(following.group) > WHOLE_GROUP_BYTES:
                if size > WHOLE_GROUP_BYTES + PIECE_BYTES:
                    yield from self._decode(rows, 1 << 20)
                else:
                    yield self._together(pending), rows.stop
                pending, size = [], 0

    def _bytes(self, group: int) -> int:
        chunks = self.footer.metadata.row_group(group)
        return sum(chunks.column(leaf).total_uncompressed_size for leaf in self.leaves)

    def _together(self, pending: list[_Rows]) -> Block:
        if isinstance(self.raw, fetch.Reader):
            self.raw.hold(self._ranges(pending))
        block = join([block for rows in pending for block, _ in self._decode(rows, 0)])
        if isinstance(self.raw, fetch.Reader):
            self.raw.hold([])
        if len(pending) > 1 and block.columnar:
            block.data = block.data.combine_chunks()
        return block

    def _ranges(self, pending: list[_Rows]) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        for chunk in (self.footer.metadata.row_group(r.group).column(leaf) for r in pending for leaf in self.leaves):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            stop = start + chunk.total_compressed_size
            if ranges and 0 <= start - ranges[-1][1] <= _GAP_BYTES:
                start = ranges.pop()[0]
            ranges.append((start, stop))
        return ranges

    def _decode(self, rows: _Rows, buffer_size: int) -> Iterator[tuple[Block, int]]:
        at, end = self.footer.starts[rows.group : rows.group + 2]
        step = max(1, (end - at) * PIECE_BYTES // self._bytes(rows.group)) if buffer_size else end - at
        try:
            file = pq.ParquetFile(
                self.raw, metadata=self.footer.metadata, buffer_size=buffer_size * 4, pre_buffer=False
            )
            for batch in file.iter_batches(min(step, 1 << 16), [rows.group], self.columns, use_threads=False):
                start, stop = max(at, rows.start), min(at + len(batch), rows.stop)
                if start < stop:
                    table, numbers = pa.Table.from_batches([batch[start - at : stop - at]]), np.arange(start, stop)
                    if rows.picks is not None:
                        numbers = np.intersect1d(numbers, rows.picks, assume_unique=True)
                        table = table.take(numbers - start) if table.num_columns else table[: len(numbers)]
                    yield self._block(table, numbers), stop
                at += len(batch)
                if at >= rows.stop:
                    return
            raise ValueError("it has fewer rows than the footer says")
        except _CORRUPT as error:
            name, at = self.source.name(self.reading.span.file), max(at, rows.start)
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise FetchError(f"cannot be read: {summary(error)}", name, at) from None
            lost = rows.stop - at if rows.picks is None else int((rows.picks >= at).sum())
            bad = DataError(f"row group {rows.group} is unreadable: {summary(error)}", name, at)
            yield Block([], [], (self.reading.lane.reject(self.source.policy, bad, lost),)), rows.stop

    def _block(self, table: pa.Table, numbers: NDArray[Any]) -> Block:
        if self.source.filter is not None:
            table = table.append_column("\0row", pa.array(numbers)).filter(self.source.filter)
            numbers = table["\0row"].to_numpy()
        code = self.reading.code()
        return Block(self.caster.table(table), [code + n for n in numbers.tolist()], features=self.caster.features)


def _canonical(expression: Any) -> list[str]:
    # The words of an expression in any order, since the members of a set have none.
    return sorted(re.findall(r"[^\s,\[\]]+", str(expression)))
