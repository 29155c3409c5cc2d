"""Plain text by line, by paragraph or by document.

The end of a line or a paragraph can be found from any byte, so a file can be cut among lanes.
"""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece
from shardmark.formats.reader import Bounds, FilePiece, Reading, StreamFiles, UnitSize
from shardmark.formats.row_counts import RowCounts
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.origins import Address
from shardmark.storage import compression
from shardmark.storage.compression import LineTooLong
from shardmark.storage.fetch import REQUEST_BYTES, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_EDGES = {  # a row may begin where one of these ends
    "line": re.compile(rb"\n|\r(?=[^\n])"),
    "paragraph": re.compile(rb"[^\r\n](?=(?:\r\n|\n|\r(?=[^\n])){2})"),
}
_LOOKAHEAD_BYTES = 6


def is_like_ascii(encoding: str) -> bool:
    """Whether an encoding writes line ends as ASCII does, so that they can be found without decoding."""
    return codecs.lookup(encoding).name.startswith(("utf-8", "ascii", "iso8859", "cp125", "latin", "koi8", "mac-"))


def encoding_at(encoding: str, byte: int) -> str:
    """The encoding with which to decode from a byte on. Only a file's start has a byte order mark."""
    return "utf-8" if byte and codecs.lookup(encoding).name == "utf-8-sig" else encoding


class TextReader(ByteRangeReader):
    kind = "text"

    def __init__(self, stream: StreamFiles) -> None:
        super().__init__(stream)
        self._edge = _EDGES.get(stream.config.sample_by)  # a document has none
        self._rows = RowCounts()

    @classmethod
    def create(cls, stream: StreamFiles) -> "TextReader | None":
        is_plain_text = stream.format == "Text" and stream.codecs == {""}
        return cls(stream) if is_plain_text and is_like_ascii(stream.config.encoding) else None

    def sizes(self) -> list[int]:
        """When a file is one document, an empty file still gives a row, and so must weigh something."""
        return [size or int(self._edge is None) for size in super().sizes()]

    def unit_size(self, file: int) -> UnitSize | None:
        return None if self._edge else super().unit_size(file)

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        return sum(weights) if self._edge else super().count_units(weights, bounds)

    def byte_range(self, reading: Reading) -> range:
        return reading.span.cut(self.files[reading.span.file].size) if self._edge else super().byte_range(reading)

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The span is cut into equal byte ranges, and a piece holds the rows that begin in one of them."""
        file, own = self.files[reading.span.file], self.byte_range(reading)
        step = self.piece_bytes() if self._edge else len(own)
        first = start - (start - own.start) % step
        begin = self._next_edge(file, first, reading.retrier)
        for low in range(first, own.stop, step):
            high = min(own.stop, low + step)
            end = self._next_edge(file, high, reading.retrier) if begin < high else begin
            rows = self._split(read_range(file, begin, end, reading.retrier), begin, "surrogateescape")
            yield byte_piece(low, high, len(rows), partial(self._load, reading, rows, reading.first_code(begin)))
            begin = end

    def row_number(self, address: Address, quickly: bool = False) -> int | None:
        file, retrier = self.files[address.file], self.retrier()

        def count(start: int, stop: int) -> tuple[int, int]:
            edge = min(address.anchor, self._next_edge(file, stop, retrier))
            return len(self._split(read_range(file, start, edge, retrier), start, "replace")), edge

        rows = self._rows.before(file, address.anchor, count, quickly)
        return None if rows is None else rows + address.row

    def _next_edge(self, file: File, byte: int, retrier: Retrier) -> int:
        """The first byte from this one on at which a row may begin."""
        start, step = byte - 1, 4096
        while byte and self._edge and start < file.size:
            if start - byte > compression.MAX_ROW_BYTES:
                raise LineTooLong
            found = self._edge.search(read_range(file, start, start + step + _LOOKAHEAD_BYTES, retrier))
            if found and found.start() < step:
                return start + found.end()
            start, step = start + step, min(2 * step, REQUEST_BYTES)
        return file.size if byte else 0

    def _split(self, data: bytes, begin: int, errors: str) -> list[str]:
        config = self.stream.config
        is_strict = config.encoding_errors in (None, "strict")
        encoding = encoding_at(config.encoding, begin)
        text = io.TextIOWrapper(io.BytesIO(data), encoding, errors if is_strict else config.encoding_errors)
        if config.sample_by == "line":
            return list(text) if config.keep_linebreaks else [line.removesuffix("\n") for line in text]
        return list(filter(None, text.read().split("\n\n"))) if self._edge else [text.read()]

    def _load(self, reading: Reading, rows: list[str], code: int, indices: NDArray[np.intp] | None) -> Block:
        picked = list(range(len(rows))) if indices is None else indices.tolist()
        try:
            return self._block([rows[index] for index in picked], [code + index for index in picked])
        except ValueError:  # some row has bytes that are no text, or does not fit the features
            return join([self._row_or_skip(reading, rows[index], code + index) for index in picked])

    def _block(self, texts: list[str], codes: list[int]) -> Block:
        names = list(self.stream.config.features or ["text"])
        return Block(self.stream.builder.cast(pa.table([pa.array(texts, pa.string())], names)), list(codes))

    def _row_or_skip(self, reading: Reading, text: str, code: int) -> Block:
        try:
            return self._block([text], [code])
        except ValueError as error:
            encoding = self.stream.config.encoding
            is_undecoded = isinstance(error, UnicodeError)
            reason = f"it is no {encoding} text; give load_dataset encoding=" if is_undecoded else summary(error)
            fault: DataError = reading.lane.error(reason, code)
            return Block([], [], (self.policy.reject(fault, reading.lane.branch),))
