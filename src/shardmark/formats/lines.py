"""Whole lines from a file: by byte range if it is plain, front to back if it is compressed."""

import io
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.order.sizes import SIZES
from shardmark.storage import compression
from shardmark.storage.compression import CORRUPT_STREAM, LineTooLong, decompress_in_parts
from shardmark.storage.fetch import REQUEST_BYTES, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

CHUNK_LINES = 2048
_STEP_BYTES = 128 << 10  # are decompressed at a time, so at most this much is lost in front of a fault

_LINE_FEED, _CARRIAGE_RETURN = b"\n\r"


@dataclass(frozen=True)
class Lines:
    """Lines in one string, each with its line end. The last of a file may have none.

    An object for each line would lie scattered in memory, and take longer to make and to parse.
    """

    data: bytes
    edges: NDArray[np.intp]  # where each begins, and then where the last one stops

    def __len__(self) -> int:
        return len(self.edges) - 1

    def pick(self, indices: NDArray[np.intp]) -> list[bytes]:
        starts, stops = self.edges[indices].tolist(), self.edges[indices + 1].tolist()
        return [self.data[start:stop] for start, stop in zip(starts, stops)]

    def without_empty(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Those of these lines that have more than a line end."""
        has_text: NDArray[np.bool_] = self._text_stops() > self.edges[:-1]
        return indices[has_text[indices]]

    def are_all_between(self, first: str, last: str) -> bool:
        """Whether each line begins with the one character, and has the other in front of its line end."""
        codes = np.frombuffer(self.data, np.uint8)
        return bool(((codes[self.edges[:-1]] == ord(first)) & (codes[self._text_stops() - 1] == ord(last))).all())

    def _text_stops(self) -> NDArray[np.intp]:
        codes, stops = np.frombuffer(self.data, np.uint8), self.edges[1:]
        stops = np.where(codes[stops - 1] == _LINE_FEED, stops - 1, stops)
        return np.where(codes[stops - 1] == _CARRIAGE_RETURN, stops - 1, stops)


def count_line_ends(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == _LINE_FEED))


def split_lines(data: bytes) -> Lines:
    return Lines(data, np.cumsum([0, *_sizes_of_lines(data)]))


def _sizes_of_lines(data: bytes) -> list[int]:
    return list(map(len, io.BytesIO(data)))  # unlike a search with numpy, it does not give up the GIL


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


def _whole_lines(file: File, raw: BinaryIO, pending: "_PendingLines", step_bytes: int) -> Iterator[Lines]:
    try:
        with raw:
            for part in decompress_in_parts(file.codec, raw, step_bytes):
                yield from pending.add(part)
    except (LineTooLong, *CORRUPT_STREAM):
        yield from pending.rest(with_open_line=False)
        raise
    yield from pending.rest(with_open_line=True)


class _PendingLines:
    """Holds decompressed bytes until their lines fill a chunk."""

    def __init__(self, is_fine: bool) -> None:
        self._chunk_bytes = SIZES.stream_piece if is_fine else SIZES.piece
        self._most_lines = CHUNK_LINES if is_fine else 32 * CHUNK_LINES
        self._parts: deque[memoryview] = deque()
        self._size = 0  # of those
        self._ended: list[int] = []  # the sizes of the lines whose ends have come
        self._open_bytes = 0  # of the line after those

    def add(self, part: bytes) -> list[Lines]:
        """Take in more decompressed bytes, and return the chunks that are now full."""
        sizes = _sizes_of_lines(part)
        sizes[0] += self._open_bytes
        if sizes[0] - (b"\n" in part) > compression.MAX_ROW_BYTES:
            raise LineTooLong
        self._open_bytes = 0 if part.endswith(b"\n") else sizes.pop()
        self._ended += sizes
        self._parts.append(memoryview(part))
        self._size += len(part)
        chunks = []
        while len(self._ended) >= self._most_lines or self._size - self._open_bytes >= self._chunk_bytes:
            chunks.append(self._take_chunk())
        return chunks

    def rest(self, with_open_line: bool) -> list[Lines]:
        """The last chunk, if there is any. A line is open if its end has not come."""
        if with_open_line and self._open_bytes:
            self._ended.append(self._open_bytes)
        return [self._take_chunk()] if self._ended else []

    def _take_chunk(self) -> Lines:
        edges = list(accumulate(self._ended[: self._most_lines], initial=0))
        del edges[bisect_left(edges, self._chunk_bytes) + 1 :]
        del self._ended[: len(edges) - 1]
        return Lines(self._take_bytes(edges[-1]), np.array(edges))

    def _take_bytes(self, count: int) -> bytes:
        self._size -= count
        taken = []
        while count:
            part = self._parts.popleft()
            if len(part) > count:
                self._parts.appendleft(part[count:])
            taken.append(part[:count])
            count -= len(taken[-1])
        return b"".join(taken)
