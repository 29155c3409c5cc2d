"""Streams that cannot seek. Lanes that share one take its rows by stride, and a process reads it once for them all."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.randomness import GOLDEN
from shardmark.sources.deal import Span
from shardmark.sources.source import Needs, Reading

TEE_BYTES = 512 << 20
"""What is kept of one stream for lanes that are behind. One that falls further back reads it again by itself."""


class Chunk(NamedTuple):
    rows: int
    bytes: int
    payload: Any


class _Gone(Exception):
    pass


class _Tee:
    def __init__(self, chunks: Iterator[Chunk], readers: int = 1, needs: Needs | None = None) -> None:
        self._chunks, self._readers = chunks, readers
        self._kept: deque[tuple[int, Chunk]] = deque()
        self._end = self._bytes = 0
        self._needs = Needs() if needs is None else needs
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def at(self, reader: Span, row: int) -> tuple[int, Chunk] | None:
        """The chunk that holds a row, with its first row; None at the end."""
        self._needs[reader] = row
        with self._lock:
            if row < (self._kept[0][0] if self._kept else self._end):
                raise _Gone
            while row >= self._end:
                if not self._advance():
                    return None
            return next(entry for entry in self._kept if row < entry[0] + entry[1].rows)

    def _advance(self) -> bool:
        if self._error:
            raise self._error
        needs = list(self._needs.values())
        needed = min(needs) if len(needs) >= self._readers else 0
        while self._kept and (self._kept[0][0] + self._kept[0][1].rows <= needed or self._bytes > TEE_BYTES):
            self._bytes -= self._kept.popleft()[1].bytes
        try:
            chunk = next(self._chunks, None)
        except Exception as error:
            self._error = error
            raise
        if chunk:
            self._kept.append((self._end, chunk))
            self._end, self._bytes = self._end + chunk.rows, self._bytes + chunk.bytes
        return chunk is not None


def strides(
    reading: Reading, row: int | None, chunks: Callable[[], Iterator[Chunk]]
) -> Iterator[tuple[Chunk, int, NDArray[np.intp]]]:
    """From ``row`` on: each chunk, the number of its first row, and the indices in it of the span's rows."""
    lane, span, part = reading.lane, reading.span, reading.part
    split = span.splits(1) and span.high - span.low < 1
    if not split and not span.cut(1):
        return
    tee = _Tee(chunks())
    if split and reading.deal:
        readers = reading.deal.readers(span.file, [lane.share(index) for index in lane.host.lanes])
        needs = Needs.of(lane, span.file)
        tee = lane.host.share((lane.source, lane.key, span.file), lambda: _Tee(chunks(), readers, needs))
    row, share = row or part.start, span.cut(2**64)
    while part.stop is None or row < part.stop:
        try:
            found = tee.at(span, row)
        except _Gone:
            tee = _Tee(chunks())
            continue
        if found is None:
            return
        first, chunk = found
        end = first + chunk.rows
        numbers = np.arange(row, end if part.stop is None else min(end, part.stop))
        if split:  # an even stride for any fraction, not only 1/n
            spots = numbers.astype(np.uint64) * GOLDEN
            numbers = numbers[(spots >= np.uint64(share.start)) & (spots <= np.uint64(share.stop - 1))]
        yield chunk, first, numbers - first
        row = end
