"""Whole lines from a file: by byte range if it is plain, front to back if it is compressed."""

import bz2
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from shardmark.errors import DataError, summary
from shardmark.sources import fetch
from shardmark.sources.files import File
from shardmark.sources.retry import Patience
from shardmark.sources.sequential import Chunk
from shardmark.sources.source import PIECE_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_ROW_BYTES = 256 << 20
CODECS: dict[str, Callable[[Any], Any]] = {
    "gzip": igzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_CORRUPT: Any = (EOFError, OSError, lzma.LZMAError, zlib.error, isal_zlib.error, zstd.ZstdError)
_STEP_BYTES = 128 << 10  # the most that is lost in front of a fault in a compressed stream


class TooLong(Exception):
    def __str__(self) -> str:
        return f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MB"


class Lines:
    """The lines in some bytes. They are joined and found once, by the first lane that needs them."""

    def __init__(self, *parts: bytes) -> None:
        self._parts = parts

    @property
    def data(self) -> bytes:
        self._parts = (b"".join(self._parts),)  # a join of one part copies nothing
        return self._parts[0]

    @cached_property
    def starts(self) -> list[int]:
        """Where each line starts, and then the end."""
        starts, find, at = [0], self.data.find, 0
        while at := find(b"\n", at) + 1:
            starts.append(at)
        return starts if starts[-1] == len(self.data) else [*starts, len(self.data)]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def pick(self, indices: Iterable[int]) -> list[bytes]:
        data, starts = self.data, self.starts
        return [data[starts[i] : starts[i + 1]] for i in indices]


def count(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))


def pieces(file: File, start: int, stop: int, patience: Patience) -> Iterator[tuple[bytes, int]]:
    """The lines that begin within a byte range, a piece at a time, each with the offset after it."""
    while start < stop:
        before, end = max(0, start - 1), min(stop, start + PIECE_BYTES)
        data = fetch.read(file, before, end + max(256, (end - start) >> 7), patience)
        first = data.find(b"\n", 0, end - before - 1) + 1 if start else 0
        if start and not first:  # all of it continues an earlier line
            start = end
            continue
        searched = end - before - 1
        while not (last := data.find(b"\n", searched) + 1) and before + len(data) < file.size:
            if len(data) > MAX_ROW_BYTES + PIECE_BYTES:
                yield data[first : data.rfind(b"\n") + 1], before + max(first, data.rfind(b"\n") + 1)
                raise TooLong
            searched = len(data)
            data += fetch.read(file, before + searched, before + 2 * searched - (end - before) + 4096, patience)
        start = before + (last or len(data))
        yield data[first : last or None], start


def chunks(file: File, patience: Patience) -> Iterator[Chunk]:
    """The lines of a compressed file. They are counted but not split, so passing over them costs little."""
    parts: list[bytes] = []
    rows = size = ends = 0
    failure = None
    with fetch.Reader.buffered(file, patience) as raw, CODECS[file.codec](raw) as stream:
        while True:
            try:
                part = stream.read1(_STEP_BYTES)
            except _CORRUPT as error:
                part, failure = b"", f"the {file.codec} stream is truncated or corrupt: {summary(error)}"
            size += len(part)
            if size > MAX_ROW_BYTES + PIECE_BYTES:
                part, failure = b"", str(TooLong())
            if part and (size < PIECE_BYTES or b"\n" not in part):
                parts.append(part)
                ends += count(part)  # while it is in the processor's cache
                continue
            whole = part.rfind(b"\n") + 1
            parts, rest = [*parts, part[:whole]], part[whole:]
            if failure:
                data = b"".join(parts)
                parts = [data[: data.rfind(b"\n") + 1]]
            if parts := list(filter(None, parts)):
                lines = ends + count(part) + (not parts[-1].endswith(b"\n"))
                yield Chunk(lines, sum(map(len, parts)), Lines(*parts))
                rows += lines
            if failure:
                raise DataError(failure, file.name, rows)
            if not part:
                return
            parts, size, ends = [rest], len(rest), 0


def head(file: File, patience: Patience, size: int = 4096) -> bytes:
    """The first bytes, decompressed. A fault is left for the reader to report."""
    if not file.codec:
        return fetch.read(file, 0, size, patience)
    try:
        with CODECS[file.codec](fetch.Reader(file, patience, 1 << 20)) as stream:
            return bytes(stream.read(size))
    except _CORRUPT:
        return b""
