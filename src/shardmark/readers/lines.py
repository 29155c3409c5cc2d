"""Whole lines from a file: by byte range if it is plain, front to back if it is compressed."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from shardmark.errors import DataError, summary
from shardmark.readers.reader import PIECE_BYTES
from shardmark.readers.sequential import Chunk
from shardmark.storage.compression import CODECS, CORRUPT_STREAM
from shardmark.storage.fetch import read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

MAX_ROW_BYTES = 256 << 20
_STEP_BYTES = 128 << 10  # the most that is lost in front of a fault in a compressed stream


class LineTooLong(Exception):
    def __str__(self) -> str:
        return f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MB"


class Lines:
    """The lines in some bytes. They are found when a lane first needs them, so passing over them costs little."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._starts: list[int] | None = None

    @property
    def starts(self) -> list[int]:
        """Where each line starts, and then the end. Two threads may both work it out, which does no harm."""
        if self._starts is None:
            starts, find, start = [0], self._data.find, 0
            while start := find(b"\n", start) + 1:
                starts.append(start)
            if starts[-1] != len(self._data):
                starts.append(len(self._data))
            self._starts = starts
        return self._starts

    def __len__(self) -> int:
        return len(self.starts) - 1

    def pick(self, indices: Iterable[int]) -> list[bytes]:
        data, starts = self._data, self.starts
        return [data[starts[i] : starts[i + 1]] for i in indices]


class LineRange(NamedTuple):
    """Whole lines, and the bytes of the file that they take up."""

    lines: Lines
    start: int
    stop: int


def count_line_ends(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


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

        searched = last_byte
        while not (last := data.find(b"\n", searched) + 1) and base + len(data) < file.size:
            if len(data) > MAX_ROW_BYTES + PIECE_BYTES:
                last = max(first, data.rfind(b"\n") + 1)
                yield LineRange(Lines(data[first:last]), base + first, base + last)
                raise LineTooLong
            searched = len(data)
            more = searched - last_byte + 4095  # doubles what has been read of the line
            data += read_range(file, base + searched, base + searched + more, retrier)
        last = last or len(data)
        yield LineRange(Lines(data[first:last]), base + first, base + last)
        start = base + last


def read_compressed(file: File, raw: BinaryIO, exact: bool) -> Iterator[Chunk[Lines]]:
    """All lines. Those in front of a fault come first, and then the error.

    An ``exact`` chunk ends with the line that fills a piece, so it is the same whichever library decompresses.
    """
    rows = 0
    try:
        for data, count in _whole_lines(file, raw, exact):
            yield Chunk(rows, count, len(data), Lines(data))
            rows += count
    except LineTooLong as error:
        raise DataError(str(error), file.name, rows) from None
    except CORRUPT_STREAM as error:
        raise DataError(f"the {file.codec} stream is truncated or corrupt: {summary(error)}", file.name, rows) from None


def _whole_lines(file: File, raw: BinaryIO, exact: bool) -> Iterator[tuple[bytes, int]]:
    """About a piece of decompressed bytes at a time, cut at a line's end, and the number of lines in it."""
    parts: list[bytes] = []
    size = line_ends = 0
    try:
        with raw, CODECS[file.codec](raw) as stream:
            while part := stream.read1(_STEP_BYTES):
                missing = max(0, PIECE_BYTES - size)
                size += len(part)
                if size > MAX_ROW_BYTES + PIECE_BYTES:
                    raise LineTooLong
                cut = 0
                if size >= PIECE_BYTES:
                    cut = 1 + (part.find(b"\n", max(0, missing - 1)) if exact else part.rfind(b"\n"))
                if cut:
                    yield b"".join([*parts, part[:cut]]), line_ends + count_line_ends(part[:cut])
                    part = part[cut:]
                    parts, size, line_ends = [], len(part), 0
                parts.append(part)
                line_ends += count_line_ends(part)  # while it is in the processor's cache
    except (LineTooLong, *CORRUPT_STREAM):
        data = b"".join(parts)
        if line_ends:
            yield data[: data.rfind(b"\n") + 1], line_ends
        raise
    if data := b"".join(parts):
        yield data, line_ends + (not data.endswith(b"\n"))
