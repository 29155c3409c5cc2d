"""Streams that cannot seek. Lanes that share one take its rows by stride, and a process reads it once for them all."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import require
from shardmark.order.deal import Span
from shardmark.order.seeds import GOLDEN
from shardmark.readers.reader import Reading

T = TypeVar("T")

TEE_BYTES = 512 << 20
"""What is kept of one stream for lanes that are behind. One that falls further back reads it again by itself."""


class Chunk(Generic[T]):
    """Consecutive rows of a stream, from number ``first`` up to ``stop``, in whatever form the reader likes."""

    def __init__(self, first: int, rows: int, nbytes: int, payload: T) -> None:
        self.first = first
        self.stop = first + rows
        self.nbytes = nbytes
        self.payload = payload


class Picked(NamedTuple):
    chunk: Chunk[Any]
    indices: NDArray[np.intp]  # of a span's rows within the chunk


class Stride:
    """A span's rows of a stream, from ``row`` on.

    Make it when the span is opened. A shared stream then knows that it need not keep the rows in front for this one.
    """

    def __init__(self, reading: Reading, row: int | None) -> None:
        self._reading = reading
        self._row = row
        span = reading.span
        self._is_shared = span.splits_units(1) and span.high - span.low < 1
        self._needs = _Needs()
        if self._is_shared:
            self._needs = reading.lane.context.share((_Needs, *self._stream_key), _Needs)
            if row:
                self._needs[span] = row

    @property
    def counts_faults(self) -> bool:
        """Of the lanes that share a stream, the one with its start counts a fault in it."""
        span = self._reading.span
        return not span.splits_units(1) or not span.low

    def pick(self, open_stream: Callable[[], Iterator[Chunk[Any]]]) -> Iterator[Picked]:
        span, bounds = self._reading.span, self._reading.bounds
        if not self._is_shared and not span.cut(1):  # a neighbour reads it whole
            return
        tee = self._tee(open_stream)
        row = self._row or bounds.start
        while bounds.stop is None or row < bounds.stop:
            try:
                chunk = tee.chunk_at(span, row)
            except _FallenBehind:
                tee = _Tee(open_stream())
                continue
            if chunk is None:
                require(not self._row or self._row <= tee.end, "a cursor lies beyond the end of its file")
                return
            numbers = np.arange(row, chunk.stop if bounds.stop is None else min(chunk.stop, bounds.stop))
            if self._is_shared:
                numbers = numbers[_in_span(numbers, span)]
            yield Picked(chunk, numbers - chunk.first)
            row = chunk.stop

    @property
    def _stream_key(self) -> tuple[object, ...]:
        lane = self._reading.lane
        return lane.source, lane.key, self._reading.span.file

    def _tee(self, open_stream: Callable[[], Iterator[Chunk[Any]]]) -> "_Tee":
        lane, deal = self._reading.lane, self._reading.deal
        if not self._is_shared or deal is None:
            return _Tee(open_stream())
        readers = deal.count_readers(self._reading.span.file, [lane.share(index) for index in lane.context.lanes])
        return lane.context.share((_Tee, *self._stream_key), lambda: _Tee(open_stream(), readers, self._needs))


def _in_span(numbers: NDArray[np.intp], span: Span) -> NDArray[np.bool_]:
    """An even stride for any fraction of the rows, and not only for one in n."""
    share = span.cut(2**64)
    spots = numbers.astype(np.uint64) * GOLDEN
    return (spots >= np.uint64(share.start)) & (spots <= np.uint64(share.stop - 1))


class _Needs(dict[Span, int]):
    """The next row that each span of a shared stream will ask for."""


class _FallenBehind(Exception):
    """The row is no longer kept."""


class _Tee:
    """One stream for several readers. It keeps a chunk until all of them are past it."""

    def __init__(self, chunks: Iterator[Chunk[Any]], readers: int = 1, needs: _Needs | None = None) -> None:
        self.end = 0  # of the rows that have been read
        self._chunks = chunks
        self._readers = readers
        self._needs = _Needs() if needs is None else needs
        self._kept: deque[Chunk[Any]] = deque()
        self._kept_bytes = 0
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def chunk_at(self, reader: Span, row: int) -> Chunk[Any] | None:
        """The chunk that holds a row, or None at the end."""
        self._needs[reader] = row
        with self._lock:
            if row < (self._kept[0].first if self._kept else self.end):
                raise _FallenBehind
            while row >= self.end:
                if not self._read_chunk():
                    return None
            return next(chunk for chunk in self._kept if row < chunk.stop)

    def _read_chunk(self) -> bool:
        if self._error:
            raise self._error
        self._forget()
        try:
            chunk = next(self._chunks, None)
        except Exception as error:
            self._error = error  # the other readers get it too
            raise
        if chunk is None:
            return False
        self._kept.append(chunk)
        self._kept_bytes += chunk.nbytes
        self.end = chunk.stop
        return True

    def _forget(self) -> None:
        needs = list(self._needs.values())
        first_needed = min(needs) if len(needs) >= self._readers else 0
        while self._kept and (self._kept[0].stop <= first_needed or self._kept_bytes > TEE_BYTES):
            self._kept_bytes -= self._kept.popleft().nbytes
