"""Order 1's way through streams that cannot seek. Lanes that share one take its rows by stride."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import require
from shardmark.formats.reader import Reading
from shardmark.order.deal import Span
from shardmark.order.seeds import GOLDEN
from shardmark.pipeline.tee import Tee, TeeReader

T = TypeVar("T")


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

    def __init__(self, reading: Reading, row: int | None, open_stream: Callable[[], Iterator[Chunk[Any]]]) -> None:
        self._reading = reading
        self._row = row
        self._open_stream = open_stream
        self._is_shared = reading.span.splits_units(1) and reading.span.high - reading.span.low < 1
        self._chunks = self._join() if row else None

    @property
    def counts_faults(self) -> bool:
        """Of the lanes that share a stream, the one with its start counts a fault in it."""
        span = self._reading.span
        return not span.splits_units(1) or not span.low

    def pick(self) -> Iterator[Picked]:
        span, bounds = self._reading.span, self._reading.bounds
        if not self._is_shared and not span.cut(1):  # a neighbour reads it whole
            return
        chunks = self._chunks or self._join()
        if self._row:
            require(chunks.item_at(self._row - 1, self._open_stream), "a cursor lies beyond the end of its file")
        row = self._row or bounds.start
        while (bounds.stop is None or row < bounds.stop) and (chunk := chunks.item_at(row, self._open_stream)):
            numbers = np.arange(row, chunk.stop if bounds.stop is None else min(chunk.stop, bounds.stop))
            if self._is_shared:
                numbers = numbers[_in_span(numbers, span)]
            yield Picked(chunk, numbers - chunk.first)
            row = chunk.stop

    def _join(self) -> TeeReader[Chunk[Any]]:
        lane, deal, file = self._reading.lane, self._reading.deal, self._reading.span.file
        tee: Tee[Chunk[Any]] = Tee()
        if self._is_shared and deal:
            shares = (lane.share(index) for index in lane.neighbours())
            tee = lane.context.share((lane.source, lane.key, file), lambda: Tee(deal.count_readers(file, list(shares))))
        return TeeReader(tee, (self._row or 1) - 1, self._open_stream)


def _in_span(numbers: NDArray[np.intp], span: Span) -> NDArray[np.bool_]:
    """An even stride for any fraction of the rows, and not only for one in n."""
    share = span.cut(2**64)
    spots = numbers.astype(np.uint64) * GOLDEN
    return (spots >= np.uint64(share.start)) & (spots <= np.uint64(share.stop - 1))
