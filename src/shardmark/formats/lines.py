"""Whole lines from a file: by byte range if it is plain, front to back if it is compressed."""

import io
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from shardmark.errors import DataError, summary
from shardmark.order.sizes import SIZES
from shardmark.storage import compression
from shardmark.storage.compression import CODECS, CORRUPT_STREAM, LineTooLong
from shardmark.storage.fetch import REQUEST_BYTES, OpenStreams, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

CHUNK_LINES = 2048
_MOST_CHUNKS_AT_A_TIME = 4
_STEP_BYTES = 128 << 10  # are decompressed at a time, so at most this much is lost in front of a fault


Lines = list[bytes]
"""Each with its line end. The last of a file may have none."""


def count_line_ends(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def split_lines(data: bytes) -> Lines:
    return io.BytesIO(data).readlines()  # several times faster than bytes.split, and it does not release the GIL


def read_plain(file: File, start: int, stop: int, retrier: Retrier) -> tuple[int, bytes]:
    """The lines that begin within a byte range: the byte at which the first begins, and all of them in one string."""
    if start >= stop:
        return stop, b""
    base = max(0, start - 1)  # the byte in front tells whether a line begins at the start
    spare = max(256, (stop - start) >> 7)  # most often enough to finish the last line
    data = read_range(file, base, stop + spare, retrier)
    last_byte = stop - base - 1
    first = data.find(b"\n", 0, last_byte) + 1 if start else 0
    if start and not first:  # all of the range continues an earlier line
        return stop, b""
    if last := data.find(b"\n", last_byte) + 1:
        return base + first, data[first:last]
    last_line_start = base + data.rfind(b"\n") + 1
    rest = _rest_of_line(file, base + len(data), last_line_start + compression.MAX_ROW_BYTES, retrier)
    if rest is None:
        raise LineTooLong(last_line_start)
    return base + first, data[first:] + rest


def _rest_of_line(file: File, start: int, limit: int, retrier: Retrier) -> bytes | None:
    """The bytes from ``start`` to the next line end, inclusive. None if that lies beyond the byte ``limit``."""
    parts = []
    step = 4096
    while start < file.size:
        if start > limit:
            return None
        part, line_end, _ = read_range(file, start, min(start + step, limit + 1), retrier).partition(b"\n")
        parts += [part, line_end]
        if line_end:
            return b"".join(parts)
        start += len(part)
        step = min(2 * step, REQUEST_BYTES)
    return b"".join(parts) if start <= limit else None


def read_compressed(file: File, raw: BinaryIO, is_fine: bool) -> Iterator[Lines]:
    """All lines, in chunks, which are smaller if ``is_fine``. Those in front of a fault come first, and then the error.

    A chunk ends with the line that fills it, so the chunks are the same whichever library decompresses.
    """
    rows, pending = 0, _PendingLines(is_fine)
    try:
        for found in _whole_lines(file, raw, pending, SIZES.stream_piece if is_fine else _STEP_BYTES):
            yield found
            rows += len(found)
    except LineTooLong as error:
        raise DataError(str(error), file.name, rows) from None
    except CORRUPT_STREAM as error:
        raise DataError(f"the {file.codec} stream is truncated or corrupt: {summary(error)}", file.name, rows) from None


def several_at_a_time(chunks: Iterator[Lines], streams: OpenStreams) -> Iterator[Lines]:
    """The same chunks, of which a few are made in one go, as far as the memory that the streams share allows.

    zstd copies from its last 2 MB of output. Those leave the processor's cache while other files are read, and it
    then takes twice as long.
    """
    made: deque[Lines] = deque()
    try:
        for number, chunk in enumerate(chunks):
            made.append(chunk)
            if len(made) >= min(number, _MOST_CHUNKS_AT_A_TIME, streams.share // SIZES.stream_piece):
                while made:
                    yield made.popleft()
    except DataError:
        yield from made
        raise
    yield from made


def _whole_lines(file: File, raw: BinaryIO, pending: "_PendingLines", step_bytes: int) -> Iterator[Lines]:
    try:
        with raw, CODECS[file.codec](raw) as stream:
            while part := stream.read1(step_bytes):
                yield from pending.add(part)
    except (LineTooLong, *CORRUPT_STREAM):
        yield from filter(None, [pending.ended])
        raise
    yield from filter(None, [pending.ended + split_lines(b"".join(pending.open_line))])


class _PendingLines:
    """Holds decompressed lines until they fill a chunk."""

    def __init__(self, is_fine: bool) -> None:
        self.ended: Lines = []
        self.open_line: list[bytes] = []  # the parts of the line whose end has not come yet
        self._chunk_bytes = SIZES.stream_piece if is_fine else SIZES.piece
        self._most_lines = CHUNK_LINES if is_fine else 32 * CHUNK_LINES
        self._open_bytes = 0
        self._size = 0  # the bytes of the ended lines and the open one

    def add(self, part: bytes) -> list[Lines]:
        """Take in more decompressed bytes, and return the chunks that are now full."""
        if (
            self._open_bytes + len(part) > compression.MAX_ROW_BYTES
            and b"\n" not in part[: compression.MAX_ROW_BYTES - self._open_bytes + 1]
        ):
            raise LineTooLong
        found = split_lines(part)
        rest = b"" if part.endswith(b"\n") else found.pop()
        if found:
            found[0] = b"".join([*self.open_line, found[0]])
            self.open_line, self._open_bytes = [], 0
        self.open_line.append(rest)
        self._open_bytes += len(rest)
        self._size += len(part)
        self.ended += found
        return self._full_chunks() if found else []

    def _full_chunks(self) -> list[Lines]:
        chunks, start = [], 0
        while self._size >= self._chunk_bytes or len(self.ended) - start >= self._most_lines:
            chunk = self.ended[start : start + self._most_lines]
            filling = bisect_left(list(accumulate(map(len, chunk))), self._chunk_bytes)
            if filling == len(chunk) < self._most_lines:  # the line that will fill it is still open
                break
            del chunk[filling + 1 :]
            chunks.append(chunk)
            start += len(chunk)
            self._size -= sum(map(len, chunk))
        del self.ended[:start]
        return chunks
