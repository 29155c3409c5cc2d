"""The base of the readers that take over from datasets in order 2.

The first release left their formats to datasets, and order 1 and the fingerprint stay with that.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats.reader import (
    FILE_START,
    FULL,
    Access,
    FilePiece,
    Offset,
    Reader,
    Reading,
    StreamFiles,
)
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, join, no_rows
from shardmark.pipeline.node import Blocks
from shardmark.storage.retry import is_network_error


class Stretch(NamedTuple):
    """Rows that are read together, and the bytes of the file that they take up."""

    start: int
    stop: int
    rows: int
    load: Callable[[NDArray[np.intp] | None], Block]  # as of a piece
    after: Offset = FILE_START


class Successor(Reader[int]):
    """A subclass gives ``stretches``. Files are dealt whole, unless it overrides ``profile`` and ``byte_range``."""

    def __init__(self, stream: StreamFiles) -> None:
        super().__init__(stream.listing, stream.policy)
        self.stream = stream

    def stretches(self, reading: Reading, start: int) -> Iterator[Stretch]:
        """From ``reading.offset`` on, or from any stretch that does not begin after the byte ``start``."""
        raise NotImplementedError

    def stretch_bytes(self) -> int:
        return SIZES.piece if self.is_small() else SIZES.piece // 2

    def byte_range(self, reading: Reading) -> range:
        return range(self.sizes()[reading.span.file])

    def describe_fault(self, error: Exception) -> str:
        return f"reading from here on failed: {summary(error)}"

    def access(self) -> Access:
        return "seeking"

    def read(self, reading: Reading, cursor: int | None) -> Blocks[int]:
        """Only for a look at the first rows."""
        return ((piece.load(None), piece.stop) for piece in self.pieces(reading, 0))

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        own = self.byte_range(reading)
        if not own or (len(own) == self.sizes()[reading.span.file] and not reading.span.cut(1)):
            return
        end, row = 0, reading.offset.row if self.profile(reading.span.file) else None
        try:
            for stretch in self.stretches(reading, own.start + start * len(own) // FULL):
                begin, end = ((byte - own.start) * FULL // len(own) for byte in (stretch.start, stretch.stop))
                end = max(begin + 1, end)
                nbytes = stretch.stop - stretch.start
                yield FilePiece(begin, end, stretch.rows, nbytes, stretch.load, after=stretch.after)
                row = None if row is None else row + stretch.rows
        except (DataError, ImportError, MemoryError):
            raise
        except Exception as error:
            if is_network_error(error):
                raise
            fault = DataError(self.describe_fault(error), self.name(reading.span.file), row)
            end = end or reading.offset.byte * FULL // len(own)
            yield FilePiece.of(no_rows(self.policy.reject(fault, reading.lane.branch, 0, 1)), end, end + 1)


def gathered(stretches: Iterator[Stretch], nbytes: int) -> Iterator[Stretch]:
    """Join consecutive ones, which have no bad rows, up to a size. A fault comes after the rows in front of it."""
    pending: list[Stretch] = []
    try:
        for stretch in stretches:
            pending.append(stretch)
            if stretch.stop - pending[0].start >= nbytes:
                joined, pending = _joined(pending), []
                yield joined
    except Exception as error:
        if pending and not isinstance(error, FetchError):
            yield _joined(pending)
        raise
    if pending:
        yield _joined(pending)


def _joined(stretches: list[Stretch]) -> Stretch:
    def load(indices: NDArray[np.intp] | None) -> Block:
        block = join([each.load(None) for each in stretches])
        return block if indices is None else block.pick(indices)

    rows = sum(each.rows for each in stretches)
    return Stretch(stretches[0].start, stretches[-1].stop, rows, load, stretches[-1].after)


def loader_of(data: Any, first_code: int) -> Callable[[NDArray[np.intp] | None], Block]:
    """For consecutive rows that are already parsed."""
    block = Block(data, list(range(first_code, first_code + len(data))))
    return lambda indices: block if indices is None else block.pick(indices)
