"""Arrow files, in the stream layout or the file layout. A span is rounded to whole record batches.

The stream layout has no index, so its batches are found by hopping from one header to the next.
"""

import bisect
import struct
import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece, numbered
from shardmark.formats.reader import Bounds, FilePiece, Footprint, Profile, Reading, StreamFiles
from shardmark.order.sizes import SIZES
from shardmark.pipeline.nested import types_within
from shardmark.storage.fetch import read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_FILE_MAGIC = b"ARROW1"  # after which, and some padding, comes a stream
_CONTINUATION = b"\xff" * 4
_HEADER_GUESS = 1024
_BODY_LENGTH_FIELD = 3  # of a Message, in Arrow's Message.fbs
_HEADER_FIELD = 2
_MOST_INDEXES = 256


class _Index:
    """Where the batches of one file begin, as far as anyone has needed to know."""

    def __init__(self, file: File, retrier: Retrier) -> None:
        self._file = file
        self._lock = threading.Lock()
        head = read_range(file, 0, 128, retrier)
        start = head.index(_CONTINUATION) if head.startswith(_FILE_MAGIC) else 0
        size, _ = _measure_message(file, start, retrier)
        self.schema = pa.ipc.read_schema(pa.py_buffer(read_range(file, start, start + size, retrier)))
        self.bytes = [start + size]  # where each batch begins, and then where the last one ends
        self.rows = [0]
        self._is_complete = False

    def extend(self, byte: int, retrier: Retrier) -> None:
        """Read further headers, until the index has the end of the batch that holds this byte."""
        with self._lock:
            while not self._is_complete and self.bytes[-1] <= byte:
                size, rows = _measure_message(self._file, self.bytes[-1], retrier)
                self._is_complete = not size
                if size:
                    self.rows.append(self.rows[-1] + rows)
                    self.bytes.append(self.bytes[-1] + size)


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
        try:
            schema = self._index(0, self.retrier()).schema
            return not any(map(pa.types.is_dictionary, types_within(*schema.types)))
        except (ValueError, OSError, struct.error):
            return False

    def profile(self, file: int) -> Profile | None:
        try:
            index = self._index(file, self.retrier())
            index.extend(index.bytes[0], self.retrier())
            return Profile(index.bytes[1] - index.bytes[0], index.rows[1])
        except (ValueError, OSError, IndexError, struct.error):
            return super().profile(file)

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        first_batch = self.profile(weights.index(max(weights)))
        return round(sum(weights) / max(1, first_batch.unit_bytes)) if first_batch else len(weights)

    def footprint(self, file: int) -> Footprint:
        first_batch = self.profile(file)
        piece_bytes = int(max(SIZES.piece, first_batch.unit_bytes if first_batch else 0))
        return Footprint(piece_bytes, piece_bytes, 1)

    def byte_range(self, reading: Reading) -> range:
        return reading.span.cut(self.files[reading.span.file].size)

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The span is cut into equal byte ranges, and a piece holds the batches that begin in one of them.

        If its last batch fills further ranges, the piece covers those too.
        """
        file, own = self.files[reading.span.file], self.byte_range(reading)
        index = self._index(reading.span.file, reading.retrier)

        def first_batch_from(byte: int) -> int:
            index.extend(byte - 1, reading.retrier)
            return min(bisect.bisect_left(index.bytes, byte), len(index.bytes) - 1)

        def step_of(byte: int) -> int:
            return byte - (byte - own.start) % SIZES.piece

        low = step_of(max(own.start, index.bytes[max(0, first_batch_from(start + 1) - 1)]))
        while low < own.stop:
            first, stop = first_batch_from(low), first_batch_from(min(own.stop, low + SIZES.piece))
            high = min(own.stop, max(low + SIZES.piece, step_of(index.bytes[stop])))
            data = pa.py_buffer(read_range(file, index.bytes[first], index.bytes[stop], reading.retrier))
            edges = [byte - index.bytes[first] for byte in index.bytes[first : stop + 1]]
            batches = [pa.ipc.read_record_batch(data[begin:end], index.schema) for begin, end in pairwise(edges)]
            table = pa.Table.from_batches(batches, index.schema)
            table.validate(full=True)
            load = numbered(self.stream.builder.cast(table), reading.first_code() + index.rows[first])
            yield byte_piece(low, high, len(table), load)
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
    if not 0 <= body <= file.size - start - prefix - length:
        raise ValueError("the file is truncated")
    return prefix + length + body, rows_at and _number(header, "<q", rows_at)


def _field(flatbuffer: bytes, table: int, number: int) -> int:
    """The position of a field of a flatbuffer's table, or 0 if the field is left out because it has its default."""
    vtable = table - _number(flatbuffer, "<i", table)
    slot = 4 + 2 * number
    offset = _number(flatbuffer, "<H", vtable + slot) if slot < _number(flatbuffer, "<H", vtable) else 0
    return offset and table + offset


def _number(data: bytes, layout: str, start: int) -> int:
    return int(struct.unpack_from(layout, data, start)[0])
