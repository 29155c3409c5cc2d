"""Arrow files, in the stream layout or the file layout. A span is rounded to whole record batches.

The stream layout has no index, so its batches are found by hopping from one header to the next.
"""

import bisect
import struct
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece, numbered
from shardmark.formats.reader import Bounds, FilePiece, Footprint, Offset, Reading, StreamFiles, UnitSize
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline.nested import types_within
from shardmark.storage.fetch import read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_FILE_MAGIC = b"ARROW1"  # after which, and some padding, comes a stream
_CONTINUATION = b"\xff" * 4
_TAIL_BYTES = 4 + len(_FILE_MAGIC)  # of the file layout: the length of its footer, and the magic again
_HEADER_GUESS = 1024
_BODY_LENGTH_FIELD = 3  # of a Message, in Arrow's Message.fbs
_HEADER_FIELD = 2
_MOST_INDEXES = 256
_NOT_READABLE = (ValueError, OSError, struct.error, pa.ArrowException)


class _Index:
    """Where the batches of one file begin, as far as anyone has needed to know. Its end counts as such a place."""

    def __init__(self, file: File, retrier: Retrier) -> None:
        self._file = file
        self._lock = threading.Lock()
        head = read_range(file, 0, 128, retrier)
        start, self._end = 0, file.size
        if head.startswith(_FILE_MAGIC):  # some writers put no end marker in front of the footer
            tail = read_range(file, file.size - _TAIL_BYTES, file.size, retrier)
            start = head.index(_CONTINUATION)
            self._end -= _TAIL_BYTES + _number(tail, "<I", 0) if tail.endswith(_FILE_MAGIC) else 0
        size, _ = _measure_message(file, start, retrier)
        self.schema = pa.ipc.read_schema(pa.py_buffer(read_range(file, start, start + size, retrier)))
        self.first = Offset(start + size, 0)
        self._known = [self.first]
        self._following: dict[Offset, Offset | None] = {}

    def after(self, batch: Offset, retrier: Retrier) -> Offset | None:
        with self._lock:
            if batch not in self._following:
                size, rows = _measure_message(self._file, batch.byte, retrier) if batch.byte < self._end else (0, 0)
                self._following[batch] = Offset(batch.byte + size, batch.row + rows) if size else None
                if following := self._following[batch]:
                    self.remember(following)
            return self._following[batch]

    def remember(self, batch: Offset) -> Offset:
        bisect.insort(self._known, batch)
        return batch

    def holding(self, byte: int, retrier: Retrier) -> Offset:
        """The last batch that begins at a byte or before it. It hops from the nearest that is known."""
        batch = self._known[max(0, bisect.bisect_left(self._known, (byte + 1,)) - 1)]
        while batch.byte < byte and (following := self.after(batch, retrier)) and following.byte <= byte:
            batch = following
        return batch


class ArrowReader(ByteRangeReader):
    """Files with dictionary columns are left to datasets, since such a batch cannot be read by itself."""

    kind = "arrow"

    def __init__(self, stream: StreamFiles) -> None:
        super().__init__(stream)
        self._indexes: dict[int, _Index] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indexes": {}}

    @classmethod
    def create(cls, stream: StreamFiles) -> "ArrowReader | None":
        return cls(stream) if stream.format == "Arrow" and stream.codecs == {""} else None

    def can_seek(self) -> bool:
        return self._can_seek_in(0, self.retrier())

    def _can_seek_in(self, file: int, retrier: Retrier) -> bool:
        try:
            schema = self._index(file, retrier).schema
            return not any(map(pa.types.is_dictionary, types_within(*schema.types)))
        except _NOT_READABLE:
            return False

    def unit_size(self, file: int) -> UnitSize | None:
        try:
            index = self._index(file, self.retrier())
            second = index.after(index.first, self.retrier())
        except _NOT_READABLE:
            second = None
        return UnitSize(second.byte - index.first.byte, second.row) if second else super().unit_size(file)

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        first_batch = self.unit_size(weights.index(max(weights)))
        return round(sum(weights) / max(1, first_batch.unit_bytes)) if first_batch else len(weights)

    def footprint(self, file: int) -> Footprint:
        first_batch = self.unit_size(file)
        piece_bytes = int(max(SIZES.piece, first_batch.unit_bytes if first_batch else 0))
        return Footprint(piece_bytes, piece_bytes, 1)

    def byte_range(self, reading: Reading) -> range:
        return reading.span.cut(self.files[reading.span.file].size)

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        file = reading.span.file
        if self._can_seek_in(file, reading.retrier):
            yield from super().pieces(reading, start)
        elif reading.span.cut(1):  # one span reads all of it
            yield from self.stream.fallback.pieces(replace(reading, span=Span(file)), start)

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The span is cut into equal byte ranges, and a piece holds the batches that begin in one of them.

        If its last batch fills further ranges, the piece covers those too.
        """
        file, own = self.files[reading.span.file], self.byte_range(reading)
        index = self._index(reading.span.file, reading.retrier)

        def step_of(byte: int) -> int:
            return byte - (byte - own.start) % SIZES.piece

        batch = index.remember(reading.offset) if reading.offset.byte else index.holding(start, reading.retrier)
        low = step_of(max(own.start, batch.byte))
        if not reading.offset.byte:  # earlier batches may begin in the same range
            batch = index.holding(low, reading.retrier)
        while low < own.stop:
            batches = [batch]  # those of the piece, and then the first one after it
            while batch.byte < min(own.stop, low + SIZES.piece) and (following := index.after(batch, reading.retrier)):
                batches = [*batches, following] if batch.byte >= low else [following]
                batch = following
            high = min(own.stop, max(low + SIZES.piece, step_of(batch.byte)))
            data = pa.py_buffer(read_range(file, batches[0].byte, batch.byte, reading.retrier))
            edges = [each.byte - batches[0].byte for each in batches]
            read = [pa.ipc.read_record_batch(data[begin:end], index.schema) for begin, end in pairwise(edges)]
            table = pa.Table.from_batches(read, index.schema)
            table.validate(full=True)
            load = numbered(self.stream.builder.cast(table), reading.first_code() + batches[0].row)
            yield byte_piece(low, high, len(table), load, batch)
            low = high

    def _index(self, file: int, retrier: Retrier) -> _Index:
        if (index := self._indexes.get(file)) is None:
            if len(self._indexes) > _MOST_INDEXES:
                self._indexes = {}
            index = self._indexes.setdefault(file, _Index(self.files[file], retrier))
        return index


def _measure_message(file: File, start: int, retrier: Retrier) -> tuple[int, int]:
    """The bytes of a message with its body, or 0 at the end, and its rows if it is a batch.

    pyarrow tells neither without reading the body, so two fields are taken from the header's flatbuffer.
    """
    data = read_range(file, start, start + _HEADER_GUESS, retrier)
    prefix = 8 if data.startswith(_CONTINUATION) else 4
    length = int.from_bytes(data[prefix - 4 : prefix], "little")
    if not length:
        return 0, 0
    if start + prefix + length > file.size:
        raise ValueError("the file is truncated")
    header = (data + read_range(file, start + len(data), start + prefix + length, retrier))[prefix : prefix + length]
    message = _number(header, "<I", 0)
    body_at, batch_at = (_field(header, message, each) for each in (_BODY_LENGTH_FIELD, _HEADER_FIELD))
    body = body_at and _number(header, "<q", body_at)
    rows_at = body and _field(header, batch_at + _number(header, "<I", batch_at), 0)
    rows = rows_at and _number(header, "<q", rows_at)
    if not 0 <= body <= file.size - start - prefix - length or rows < 0:
        raise ValueError("the file is truncated")
    return prefix + length + body, rows


def _field(flatbuffer: bytes, table: int, number: int) -> int:
    """The position of a field of a flatbuffer's table, or 0 if the field is left out because it has its default."""
    vtable = table - _number(flatbuffer, "<i", table)
    slot = 4 + 2 * number
    offset = _number(flatbuffer, "<H", vtable + slot) if slot < _number(flatbuffer, "<H", vtable) else 0
    return offset and table + offset


def _number(data: bytes, layout: str, start: int) -> int:
    return int(struct.unpack_from(layout, data, start)[0])
