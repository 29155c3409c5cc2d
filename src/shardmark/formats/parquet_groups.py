"""Fetches and decodes row groups of one parquet file, and only the columns that are needed.

The file is open only while it is read, so any number of places can be open.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats import parquet_sizes
from shardmark.formats.parquet_footers import CORRUPT, Footer, GroupRows
from shardmark.formats.parquet_sizes import STREAM_BUFFER_BYTES
from shardmark.formats.reader import Reading
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, join, no_rows
from shardmark.pipeline.features import Caster
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.node import Blocks
from shardmark.storage.fetch import RangedFile
from shardmark.storage.files import File
from shardmark.storage.local import LocalStore

_GAP_BYTES = 64 << 10  # fetching this much that is not needed is cheaper than another request
_MAX_BATCH_ROWS = 1 << 16
_ROW_NUMBERS = "\0row"  # the name of a column that no file has


class Selection(NamedTuple):
    """What ``load_dataset`` was told to keep."""

    features: Mapping[str, Any]
    condition: Any  # the expression of ``filters=``, or None
    all_columns: bool
    keeps_others: bool  # the columns that the features lack
    verifies_pages: bool  # by their checksums


class Columns:
    """Those of a file that are wanted. The places of a file share this, since it takes as long as a small group."""

    def __init__(self, footer: Footer, selection: Selection, wants: Callable[[str], bool]) -> None:
        self.wants = wants
        self.caster = Caster(selection.features, wants, selection.keeps_others)
        schema = footer.metadata.schema
        arrow_schema = schema.to_arrow_schema()
        stored = arrow_schema.names
        warns = selection.all_columns and not selection.keeps_others
        self.left_out = set(stored) - selection.features.keys() if warns else set()
        self.tested = _columns_tested_by(selection.condition, arrow_schema, stored)
        needed = {*self.caster.features, *self.caster.others_among(stored), *self.tested}
        self.names = [name for name in stored if name in needed]
        prefixes = tuple(f"{name}." for name in self.names)
        leaves = range(footer.metadata.num_columns)  # a nested column is stored as several
        self.leaves = [leaf for leaf in leaves if f"{schema.column(leaf).path}.".startswith(prefixes)]
        types = self.caster.features.type
        self.texts = {  # the text columns that may be kept as dictionaries, by the number of their leaf
            leaf: name
            for leaf in self.leaves
            if (name := schema.column(leaf).path) in self.caster.features
            and name not in self.tested
            and arrow_schema.field(name).type in (pa.string(), pa.binary())
            and types.field(name).type == arrow_schema.field(name).type
        }


class GroupDecoder:
    def __init__(self, file: File, footer: Footer, selection: Selection, reading: Reading, policy: FaultPolicy) -> None:
        self._file = file
        self._footer = footer
        self._selection = selection
        self._condition = selection.condition
        self._reading = reading
        self._policy = policy
        wants = reading.lane.wants
        key = id(selection), file.url, id(wants)
        self._columns = reading.lane.context.share(key, partial(Columns, footer, selection, wants))
        reading.warn_of_extra_fields(self._columns.left_out)

    def batches(self, groups: list[GroupRows]) -> Iterator[list[GroupRows]]:
        """Small groups are fetched together. A large one stays alone."""
        pending: list[GroupRows] = []
        nbytes = 0
        for group, following in zip(groups, [*groups[1:], None]):
            pending.append(group)
            nbytes += self.decoded_bytes(group)
            if nbytes >= SIZES.piece or following is None or self.decoded_bytes(following) > SIZES.whole_group:
                yield pending
                pending, nbytes = [], 0

    def decode(self, batch: list[GroupRows]) -> Blocks[int]:
        """A batch as one block, or a large group as many. Each comes with the number of the row after it."""
        last = batch[-1]
        if self.decoded_bytes(last) <= SIZES.whole_group + SIZES.piece:
            yield self._decode_together(batch), last.stop
            return
        blocks = self._decode(RangedFile(self._file, self._reading.retrier), last, self._compact(batch), streams=True)
        if parquet_sizes.has_huge_pages(self._footer.metadata.row_group(last.number)):
            blocks = _all_at_once(blocks)
        yield from blocks

    def decoded_bytes(self, group: GroupRows) -> int:
        """It counts all columns, wanted or not, since it decides the edges of pieces and so the order."""
        return parquet_sizes.decoded_bytes(self._footer.metadata.row_group(group.number))

    def _compact(self, groups: list[GroupRows]) -> list[str]:
        """The columns to read as dictionaries."""
        metadata = [self._footer.metadata.row_group(group.number) for group in groups]
        return [
            name
            for leaf, name in self._columns.texts.items()
            if any(parquet_sizes.may_expand(group.column(leaf)) for group in metadata)
        ]

    @contextmanager
    def _opened(self, groups: list[GroupRows]) -> Iterator[Any]:
        store, retrier = self._file.store, self._reading.retrier
        if isinstance(store, LocalStore) and retrier.kept is None:
            with retrier.call(self._file.name, lambda: pa.OSFile(self._file.url)) as local:
                try:
                    yield local
                finally:
                    retrier.call(self._file.name, lambda: store.check(self._file))
        else:
            remote = RangedFile(self._file, retrier)
            remote.hold(self._byte_ranges(groups))
            yield remote
            remote.hold([])

    def _decode_together(self, groups: list[GroupRows]) -> Block:
        compact = self._compact(groups)
        with self._opened(groups) as raw:
            if len(groups) > 1 and not compact and (block := self._decode_in_one_call(raw, groups)):
                return block
            block = join([block for group in groups for block, _ in self._decode(raw, group, compact, streams=False)])
        if len(groups) > 1 and block.table is not None:
            block.data = block.table.combine_chunks()
        return block

    def _decode_in_one_call(self, raw: Any, groups: list[GroupRows]) -> Block | None:
        """None unless they are sound and lie in a row. Otherwise each is decoded alone, which finds any damaged one."""
        numbers = [group.number for group in groups]
        if numbers != list(range(numbers[0], numbers[-1] + 1)) or not self._footer.filtered_out.isdisjoint(numbers):
            return None
        first, stop = self._footer.starts[numbers[0]], self._footer.starts[numbers[-1] + 1]
        with suppress(*CORRUPT):
            [batch] = self._file_at(raw).iter_batches(stop - first, numbers, self._columns.names, use_threads=False)
            if len(batch) == stop - first:
                return self._block(batch[groups[0].start - first : groups[-1].stop - first], groups[0].start, [])
        return None

    def _byte_ranges(self, groups: list[GroupRows]) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        for group in (group for group in groups if group.number not in self._footer.filtered_out):
            chunks = self._footer.metadata.row_group(group.number)
            for chunk in map(chunks.column, self._columns.leaves):
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                stop = start + chunk.total_compressed_size
                if ranges and 0 <= start - ranges[-1][1] <= _GAP_BYTES:
                    start = ranges.pop()[0]
                ranges.append((start, stop))
        return ranges

    def _decode(self, raw: Any, group: GroupRows, compact: list[str], streams: bool) -> Blocks[int]:
        row = self._footer.starts[group.number]
        if group.number in self._footer.filtered_out:
            yield no_rows(), group.stop
            return
        try:
            for batch in self._batches(raw, group, compact, streams):
                start, stop = max(row, group.start), min(row + len(batch), group.stop)
                if start < stop:
                    yield self._block(batch[start - row : stop - row], start, compact), stop
                row += len(batch)
                if row >= group.stop:
                    return
            raise ValueError("it has fewer rows than the footer says")
        except CORRUPT as error:
            yield self._reject(group, max(row, group.start), error), group.stop

    def _batches(self, raw: Any, group: GroupRows, compact: list[str], streams: bool) -> Iterator[pa.RecordBatch]:
        rows = self._footer.starts[group.number + 1] - self._footer.starts[group.number]
        if streams:
            rows = max(1, rows * SIZES.piece // self.decoded_bytes(group))
        file = self._file_at(raw, compact, STREAM_BUFFER_BYTES if streams else 0)
        yield from file.iter_batches(min(rows, _MAX_BATCH_ROWS), [group.number], self._columns.names, use_threads=False)

    def _file_at(self, raw: Any, compact: list[str] | None = None, buffer_bytes: int = 0) -> pq.ParquetFile:
        return pq.ParquetFile(
            raw,
            metadata=self._footer.metadata,
            read_dictionary=compact,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=self._selection.verifies_pages,
        )

    def _block(self, batch: pa.RecordBatch, first_row: int, compact: list[str]) -> Block:
        # A copy of the exact size. The decoder's buffers grow by doubling, and would keep half as much again in use.
        table = pa.Table.from_batches([pa.concat_batches([batch]) if batch.num_columns else batch])
        caster, code = self._columns.caster, self._reading.first_code() + first_row
        block = Block(caster.table(table, compact), list(range(code, code + len(batch))), features=caster.features)
        if self._condition is None:
            return block
        tested = table.select(self._columns.tested).append_column(_ROW_NUMBERS, pa.array(np.arange(len(batch))))
        kept = tested.filter(self._condition)[_ROW_NUMBERS].to_numpy()
        return block if len(kept) == len(block) else block.pick(kept)

    def _reject(self, group: GroupRows, row: int, error: BaseException) -> Block:
        """Raise for a group that is unreadable from this row on, or return a block that skips those rows."""
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise FetchError(f"cannot be read: {summary(error)}", self._file.name, row) from None
        fault = DataError(f"row group {group.number} is unreadable: {summary(error)}", self._file.name, row)
        return no_rows(self._policy.reject(fault, self._reading.lane.branch, rows=group.stop - row))


def _columns_tested_by(condition: Any, schema: pa.Schema, candidates: list[str]) -> list[str]:
    """Those of the candidate columns that a filter reads.

    Arrow does not list an expression's columns, but it refuses an expression that names a missing one. So we leave the
    candidates out. If Arrow objects, we try each half of them, which keeps this quick for thousands of columns.
    """
    if condition is None:
        return []
    left_out = set(candidates)
    others = pa.schema([field for field in schema if field.name not in left_out])
    try:
        pyarrow.dataset.dataset([], schema=others).scanner(filter=condition)
    except pa.ArrowException:
        if len(candidates) <= 1:
            return candidates
        middle = len(candidates) // 2
        halves = candidates[:middle], candidates[middle:]
        return [name for half in halves for name in _columns_tested_by(condition, schema, half)]
    return []


def _all_at_once(blocks: Blocks[int]) -> Blocks[int]:
    """Decode all blocks first, so that the decoder's copies of huge pages are freed. Each block is freed once used."""
    waiting = deque(blocks)
    pa.default_memory_pool().release_unused()
    while waiting:
        yield waiting.popleft()
