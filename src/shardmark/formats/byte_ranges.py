"""The base of the readers that divide a file by its bytes: CSV, text, Arrow, tar and zip."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats.reader import (
    FILE_START,
    FULL,
    Access,
    FilePiece,
    Load,
    Offset,
    Reader,
    Reading,
    StreamFiles,
    loader_of,
)
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, Data, join, no_rows
from shardmark.storage.retry import is_network_error


class ByteRangeReader(Reader):
    """A subclass gives pieces whose edges are bytes. This class scales them to the span, and handles faults.

    Each file is read whole by one span, unless the subclass overrides ``unit_size`` and ``byte_range``. These readers
    ignore ``Reading.bounds``, so a source with ``skip`` or ``take`` is read by datasets instead.
    """

    def __init__(self, stream: StreamFiles) -> None:
        super().__init__(stream.listing, stream.policy)
        self.stream = stream

    @abstractmethod
    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """As ``pieces``, but ``start`` and the edges of each piece are bytes of the file.

        It may begin at ``reading.offset``. Any exception that it raises makes the rest of the span a fault.
        """

    def piece_bytes(self) -> int:
        """About how many bytes of a file make a piece."""
        return SIZES.piece if self.is_small() else SIZES.piece // 2

    def byte_range(self, reading: Reading) -> range:
        """The bytes in which the span's rows begin."""
        return range(self.sizes()[reading.span.file])

    def describe_fault(self, error: Exception) -> str:
        return f"reading from here on failed: {summary(error)}"

    def access(self) -> Access:
        return "seeking"

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        own = self.byte_range(reading)
        is_whole_file = len(own) == self.sizes()[reading.span.file]
        if not own or (is_whole_file and not reading.span.cut(1)):  # of the spans of an uncut file, only one reads it
            return
        end = 0
        row = reading.offset.row if self.unit_size(reading.span.file) else None  # for the message of a fault
        try:
            for piece in self.byte_pieces(reading, own.start + start * len(own) // FULL):
                begin, end = ((byte - own.start) * FULL // len(own) for byte in (piece.start, piece.stop))
                end = max(begin + 1, end)
                yield piece._replace(start=begin, stop=end)
                row = None if row is None else row + piece.rows
        except (DataError, ImportError, MemoryError):
            raise
        except Exception as error:
            if is_network_error(error):
                raise
            fault = DataError(self.describe_fault(error), self.name(reading.span.file), row)
            end = end or reading.offset.byte * FULL // len(own)
            yield FilePiece.of(no_rows(self.policy.reject(fault, reading.lane.branch, 0, 1)), end, end + 1)


def byte_piece(start: int, stop: int, rows: int, load: Load, after: Offset = FILE_START) -> FilePiece:
    """A piece between two bytes of a file."""
    return FilePiece(start, stop, rows, stop - start, load, after=after)


def numbered(data: Data, first_code: int) -> Load:
    """The ``load`` of consecutive rows that are already parsed. ``first_code`` is the origin of the first."""
    return loader_of(Block(data, list(range(first_code, first_code + len(data)))))


def gathered(pieces: Iterator[FilePiece], nbytes: int) -> Iterator[FilePiece]:
    """Join consecutive pieces until each covers so many bytes. They must have no bad rows.

    If reading fails, the rows in front of the fault come first, and then the error.
    """
    pending: list[FilePiece] = []
    try:
        for piece in pieces:
            pending.append(piece)
            if piece.stop - pending[0].start >= nbytes:
                joined, pending = _joined(pending), []
                yield joined
    except Exception as error:
        if pending and not isinstance(error, FetchError):
            yield _joined(pending)
        raise
    if pending:
        yield _joined(pending)


def _joined(pieces: list[FilePiece]) -> FilePiece:
    def load(indices: NDArray[np.intp] | None) -> Block:
        block = join([each.load(None) for each in pieces])
        return block if indices is None else block.pick(indices)

    rows = sum(each.rows for each in pieces)
    return byte_piece(pieces[0].start, pieces[-1].stop, rows, load, pieces[-1].after)
