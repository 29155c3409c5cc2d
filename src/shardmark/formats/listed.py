"""Rows that can be fetched by number: those of a ``Dataset``, or the files of an image or audio folder."""

from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardmark.formats.reader import FULL, Access, Bounds, FilePiece, Reader, Reading, UnitSize
from shardmark.order.seeds import digest
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block, Data, content_bytes

_MEASURED_ROWS = 64
_MOST_PIECE_ROWS = 4096


class RowList(Protocol):
    kind: str

    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Data: ...

    def file_of(self, row: int) -> str | None:
        """The file that a row stands for, if it does."""

    def identity(self) -> object:
        """Plain values that tell it from another list, wherever it is kept."""


def identify(rows: RowList) -> dict[str, str]:
    """What a state keeps, to notice that it is loaded with another list."""
    return {"rows": str(len(rows)), "contents": digest(rows.identity())}


class ListReader(Reader):
    """The list is dealt to lanes as one file that can be cut anywhere.

    In an origin, though, a row's number takes the place of the file's, so that an image can be named by its own path.
    """

    def __init__(self, rows: RowList, fallback: Reader) -> None:
        super().__init__(fallback.listing, fallback.policy)
        self.kind = rows.kind
        self._rows = rows
        self._row_bytes = 0

    def access(self) -> Access:
        return "seeking"

    def sizes(self) -> list[int]:
        if not self._row_bytes:  # a folder's rows are not measured, or moving it would change the order
            first = self._rows.rows(0, _MEASURED_ROWS)
            is_folder = len(first) and self._rows.file_of(0)
            self._row_bytes = 1024 if is_folder else 1 + content_bytes(Block(first, [])) // max(1, len(first))
        return [len(self._rows) * self._row_bytes]

    def name(self, file: int) -> str:
        return self._rows.file_of(file) or self.kind

    def row_number(self, address: origins.Address, quickly: bool = False) -> int | None:
        return 0 if self._rows.file_of(address.file) else address.file

    def spots_in_file(self, codes: list[int]) -> list[int]:
        return [code % origins.WITHIN_PASS // origins.WITHIN_FILE for code in codes]

    def unit_size(self, file: int) -> UnitSize | None:
        return None

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        return len(self._rows)

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        own = reading.span.cut(len(self._rows))
        step = max(1, min(_MOST_PIECE_ROWS, SIZES.piece // self._row_bytes))
        for low in range(start * len(own) // FULL // step * step, len(own), step):
            rows = own[low : low + step]
            begin, end = low * FULL // len(own), (low + len(rows)) * FULL // len(own)
            yield FilePiece(begin, end, len(rows), len(rows) * self._row_bytes, partial(self._load, reading, rows))

    def _load(self, reading: Reading, rows: range, indices: NDArray[np.intp] | None) -> Block:
        lane = reading.lane
        first = origins.encode(origins.Address(lane.source, lane.passes, 0, 0, 0))
        block = Block(self._rows.rows(rows.start, rows.stop), [first + (row << 2 * origins.FIELD_BITS) for row in rows])
        return block if indices is None else block.pick(indices)
