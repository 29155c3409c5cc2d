"""Whole lines from a file: by byte range if it is plain, front to back if it is compressed."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.readers.reader import PIECE_BYTES
from shardmark.readers.sequential import Chunk
from shardmark.storage.compression import CODECS, CORRUPT_STREAM
from shardmark.storage.fetch import REQUEST_BYTES, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

MAX_ROW_BYTES = 256 << 20
CHUNK_BYTES = 512 << 10
"""Of a fine chunk. It is less than a piece, since a decompressor and a request wait beside each chunk."""
CHUNK_LINES = 2048
_STEP_BYTES = 128 << 10  # the most that is lost in front of a fault in a compressed stream


class LineTooLong(Exception):
    def __str__(self) -> str:
        return f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MB"


class Lines:
    """The lines in some bytes. They are found when a lane first needs them, so passing over them costs little."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._starts: NDArray[np.intp] | None = None

    @property
    def starts(self) -> NDArray[np.intp]:
        """Where each line starts, and then the end. Two threads may both work it out, which does no harm."""
        if self._starts is None:
            unended = [len(self.data)] if self.data and not self.data.endswith(b"\n") else []
            self._starts = np.concatenate([[0], _line_ends(self.data) + 1, np.array(unended, np.intp)])
        return self._starts

    def __len__(self) -> int:
        return len(self.starts) - 1

    def pick(self, indices: NDArray[np.intp]) -> list[bytes]:
        data, starts = self.data, self.starts
        return [data[start:stop] for start, stop in zip(starts[indices].tolist(), starts[indices + 1].tolist())]

    def without_empty(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Less the lines that are nothing but a line end, of which a small file can have millions."""
        starts = self.starts[indices]
        first_bytes = np.frombuffer(self.data, np.uint8)[starts]
        lengths = self.starts[indices + 1] - starts
        return np.extract((first_bytes != ord("\n")) & ((first_bytes != ord("\r")) | (lengths > 2)), indices)


class LineRange(NamedTuple):
    """Whole lines, and the bytes of the file that they take up."""

    lines: Lines
    start: int
    stop: int


def count_line_ends(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _line_ends(data: bytes) -> NDArray[np.intp]:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def read_plain(file: File, start: int, stop: int, retrier: Retrier) -> Iterator[LineRange]:
    """The lines that begin within a byte range, a piece at a time."""
    while start < stop:
        end = min(stop, start + PIECE_BYTES)
        base = max(0, start - 1)  # the byte in front tells whether a line begins at the start
        spare = max(256, (end - start) >> 7)  # most often enough to finish the last line
        data = read_range(file, base, end + spare, retrier)
        last_byte = end - base - 1
        first = data.find(b"\n", 0, last_byte) + 1 if start else 0
        if start and not first:  # all of it continues an earlier line
            start = end
            continue
        last = data.find(b"\n", last_byte) + 1
        if not last:
            last_line = data.rfind(b"\n") + 1
            rest = _rest_of_line(file, base + len(data), base + last_line + MAX_ROW_BYTES, retrier)
            if rest is None:
                yield LineRange(Lines(data[first:last_line]), base + first, base + last_line)
                raise LineTooLong
            data += rest
            last = len(data)
        yield LineRange(Lines(data[first:last]), base + first, base + last)
        start = base + last


def _rest_of_line(file: File, start: int, limit: int, retrier: Retrier) -> bytes | None:
    """With its line end, or None if that lies beyond the offset ``limit``."""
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


def read_compressed(file: File, raw: BinaryIO, exact: bool, is_fine: bool = False) -> Iterator[Chunk[Lines]]:
    """All lines. Those in front of a fault come first, and then the error.

    An ``exact`` chunk ends with the line that fills it, so it is the same whichever library decompresses.
    """
    rows = 0
    try:
        for data, count in _whole_lines(file, raw, _PendingLines(exact, is_fine)):
            yield Chunk(rows, count, len(data), Lines(data))
            rows += count
    except LineTooLong as error:
        raise DataError(str(error), file.name, rows) from None
    except CORRUPT_STREAM as error:
        raise DataError(f"the {file.codec} stream is truncated or corrupt: {summary(error)}", file.name, rows) from None


def _whole_lines(file: File, raw: BinaryIO, pending: "_PendingLines") -> Iterator[tuple[bytes, int]]:
    """Decompressed bytes that are cut at a line's end, and the number of lines in them."""
    try:
        with raw, CODECS[file.codec](raw) as stream:
            while part := stream.read1(_STEP_BYTES):
                yield from pending.add(part)
    except (LineTooLong, *CORRUPT_STREAM):
        data, line_ends = pending.take(b"")
        if line_ends:
            yield data[: data.rfind(b"\n") + 1], line_ends
        raise
    data, line_ends = pending.take(b"")
    if data:
        yield data, line_ends + (not data.endswith(b"\n"))


class _PendingLines:
    """Gathers bytes up to a chunk."""

    def __init__(self, exact: bool, is_fine: bool) -> None:
        self._exact = exact
        self._chunk_bytes = CHUNK_BYTES if is_fine else PIECE_BYTES
        self._most_lines = CHUNK_LINES if is_fine else 32 * CHUNK_LINES
        self._parts: list[bytes] = []
        self._size = self._line_ends = 0
        self._open_line = 0  # its bytes so far

    def add(self, part: bytes) -> Iterator[tuple[bytes, int]]:
        if self._open_line + len(part) > MAX_ROW_BYTES and b"\n" not in part[: MAX_ROW_BYTES - self._open_line + 1]:
            raise LineTooLong
        last_end = part.rfind(b"\n")
        self._open_line = self._open_line + len(part) if last_end < 0 else len(part) - last_end - 1
        line_ends = count_line_ends(part)  # while it is in the processor's cache
        while cut := self._find_cut(part, line_ends):
            chunk = self.take(part[:cut])
            part = part[cut:]
            line_ends = count_line_ends(part)
            yield chunk
        self._parts.append(part)
        self._size += len(part)
        self._line_ends += line_ends

    def take(self, last_part: bytes) -> tuple[bytes, int]:
        chunk = b"".join([*self._parts, last_part]), self._line_ends + count_line_ends(last_part)
        self._parts, self._size, self._line_ends = [], 0, 0
        return chunk

    def _find_cut(self, part: bytes, line_ends: int) -> int:
        """Where in a part the chunk is full, or 0."""
        cuts = []
        if (missing := self._chunk_bytes - self._size) <= len(part):
            cuts.append(1 + (part.find(b"\n", max(0, missing - 1)) if self._exact else part.rfind(b"\n")))
        if (missing := self._most_lines - self._line_ends) <= line_ends:
            cuts.append(1 + int(_line_ends(part)[missing - 1]))
        return min(filter(None, cuts), default=0)
