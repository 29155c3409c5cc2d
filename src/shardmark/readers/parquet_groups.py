"""Fetches and decodes row groups of one open parquet file, and only the columns that are needed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError, summary
from shardmark.pipeline.block import Block, join, no_rows
from shardmark.pipeline.features import Caster
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.node import Blocks
from shardmark.readers.parquet_footers import CORRUPT, Footer
from shardmark.readers.reader import PIECE_BYTES, Reading
from shardmark.storage.fetch import RangedFile
from shardmark.storage.files import File

WHOLE_GROUP_BYTES = 16 << 20
"""A larger row group is streamed in pieces."""
_STREAM_BUFFER_BYTES = 4 << 20
_GAP_BYTES = 64 << 10  # fetching this much that is not needed is cheaper than another request
_MAX_BATCH_ROWS = 1 << 16
_ROW_NUMBERS = "\0row"  # the name of a column that no file has


class Selection(NamedTuple):
    """What ``load_dataset`` was told to keep."""

    features: Mapping[str, Any]
    condition: Any  # the expression of ``filters=``, or None
    all_columns: bool


class GroupRows(NamedTuple):
    """Rows of one group, numbered within the file."""

    number: int
    start: int
    stop: int
    picks: NDArray[np.intp] | None = None  # of those rows, if not all

    @property
    def size(self) -> int:
        return self.stop - self.start


class GroupDecoder:
    def __init__(
        self, file: File, raw: Any, footer: Footer, selection: Selection, reading: Reading, policy: FaultPolicy
    ) -> None:
        self._sizes_by_all_columns = reading.deal is None  # order 2, in which a block's edges are part of the order
        self._file = file
        self._raw = raw
        self._footer = footer
        self._condition = selection.condition
        self._reading = reading
        self._policy = policy
        self._caster = Caster(selection.features, reading.lane.wants)

        schema = footer.metadata.schema
        stored = schema.to_arrow_schema().names
        if selection.all_columns:
            reading.warn_of_extra_fields(set(stored) - selection.features.keys())
        tested = "" if self._condition is None else str(self._condition)
        self._columns = [name for name in stored if name in self._caster.features or name in tested]
        prefixes = tuple(f"{name}." for name in self._columns)
        leaves = range(footer.metadata.num_columns)  # a nested column is stored as several
        self._leaves = [leaf for leaf in leaves if f"{schema.column(leaf).path}.".startswith(prefixes)]

    def blocks(self, groups: list[GroupRows]) -> Blocks[int]:
        for batch in self.batches(groups):
            yield from self.decode(batch)

    def batches(self, groups: list[GroupRows]) -> Iterator[list[GroupRows]]:
        """Small groups are fetched together. A large one stays alone."""
        pending: list[GroupRows] = []
        nbytes = 0
        for group, following in zip(groups, [*groups[1:], None]):
            pending.append(group)
            nbytes += self.decoded_bytes(group)
            if nbytes >= PIECE_BYTES or following is None or self.decoded_bytes(following) > WHOLE_GROUP_BYTES:
                yield pending
                pending, nbytes = [], 0

    def decode(self, batch: list[GroupRows]) -> Blocks[int]:
        """One block, or many for a large group. Each comes with the row after it."""
        if self.decoded_bytes(batch[-1]) > WHOLE_GROUP_BYTES + PIECE_BYTES:
            yield from self._decode(batch[-1], streams=True)
        else:
            yield self._decode_together(batch), batch[-1].stop

    def decoded_bytes(self, group: GroupRows) -> int:
        chunks = self._footer.metadata.row_group(group.number)
        if self._sizes_by_all_columns:
            return max(1, int(chunks.total_byte_size))
        return sum(chunks.column(leaf).total_uncompressed_size for leaf in self._leaves)

    def _decode_together(self, groups: list[GroupRows]) -> Block:
        is_remote = isinstance(self._raw, RangedFile)
        if is_remote:
            self._raw.hold(self._byte_ranges(groups))
        block = join([block for group in groups for block, _ in self._decode(group, streams=False)])
        if is_remote:
            self._raw.hold([])
        if len(groups) > 1 and block.table is not None:
            block.data = block.table.combine_chunks()
        return block

    def _byte_ranges(self, groups: list[GroupRows]) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        for group in groups:
            chunks = self._footer.metadata.row_group(group.number)
            for chunk in map(chunks.column, self._leaves):
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                stop = start + chunk.total_compressed_size
                if ranges and 0 <= start - ranges[-1][1] <= _GAP_BYTES:
                    start = ranges.pop()[0]
                ranges.append((start, stop))
        return ranges

    def _decode(self, group: GroupRows, streams: bool) -> Blocks[int]:
        row = self._footer.starts[group.number]
        try:
            for batch in self._batches(group, streams):
                start, stop = max(row, group.start), min(row + len(batch), group.stop)
                if start < stop:
                    yield self._block(batch[start - row : stop - row], start, group.picks), stop
                row += len(batch)
                if row >= group.stop:
                    return
            raise ValueError("it has fewer rows than the footer says")
        except CORRUPT as error:
            yield self._reject(group, max(row, group.start), error), group.stop

    def _batches(self, group: GroupRows, streams: bool) -> Iterator[pa.RecordBatch]:
        rows = self._footer.starts[group.number + 1] - self._footer.starts[group.number]
        if streams:
            rows = max(1, rows * PIECE_BYTES // self.decoded_bytes(group))
        buffer_size = _STREAM_BUFFER_BYTES if streams else 0
        file = pq.ParquetFile(self._raw, metadata=self._footer.metadata, buffer_size=buffer_size, pre_buffer=False)
        yield from file.iter_batches(min(rows, _MAX_BATCH_ROWS), [group.number], self._columns, use_threads=False)

    def _block(self, batch: pa.RecordBatch, first_row: int, picks: NDArray[np.intp] | None) -> Block:
        table = pa.Table.from_batches([batch])
        numbers = np.arange(first_row, first_row + len(batch))
        if picks is not None:
            numbers = np.intersect1d(numbers, picks, assume_unique=True)
            table = table.take(numbers - first_row) if table.num_columns else table[: len(numbers)]
        if self._condition is not None:
            table = table.append_column(_ROW_NUMBERS, pa.array(numbers)).filter(self._condition)
            numbers = table[_ROW_NUMBERS].to_numpy()
        code = self._reading.first_code()
        return Block(self._caster.table(table), [code + n for n in numbers.tolist()], features=self._caster.features)

    def _reject(self, group: GroupRows, row: int, error: BaseException) -> Block:
        """The group is lost from this row on."""
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise FetchError(f"cannot be read: {summary(error)}", self._file.name, row) from None
        lost = group.stop - row if group.picks is None else int((group.picks >= row).sum())
        fault = DataError(f"row group {group.number} is unreadable: {summary(error)}", self._file.name, row)
        return no_rows(self._policy.reject(fault, self._reading.lane.branch, lost))
