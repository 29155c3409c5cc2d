"""Plain CSV, parsed by pandas in the same chunks as datasets does, since each chunk's types are inferred by itself.

Only pandas knows which line ends are quoted. So it is fed a line at a time, and a chunk ends where it stops asking.
"""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
from datasets.features.features import require_storage_cast

from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece, gathered, numbered
from shardmark.formats.csv_checks import OPTIONS_HINT, check_csv
from shardmark.formats.reader import FilePiece, Footprint, Offset, Reading, StreamFiles
from shardmark.formats.text import encoding_at, is_like_ascii
from shardmark.order.sizes import SIZES
from shardmark.storage import compression
from shardmark.storage.compression import LineTooLong, read_head

_LONE_RETURN = re.compile(rb"\r(?!\n)")
_HEAD_BYTES = 1 << 16


class _LineFeed(io.TextIOBase):
    """A text file that gives one line for each ``read``, and counts the bytes that it has given."""

    def __init__(self, raw: BinaryIO, encoding: str, errors: str) -> None:
        self.raw = raw
        self.byte = 0
        self.last_line = b""
        self._encodings = encoding, encoding_at(encoding, 1)
        self._errors = errors

    def read(self, size: int | None = -1) -> str:
        encoding = self._encodings[bool(self.byte)]
        self.last_line = line = self.raw.readline(compression.MAX_ROW_BYTES + 1)
        if len(line) > compression.MAX_ROW_BYTES:
            raise LineTooLong
        self.byte += len(line)
        return line.decode(encoding, self._errors)


class CsvReader(ByteRangeReader):
    """Options that count lines, or that need pandas' other parsers, are left to datasets."""

    kind = "csv"

    @classmethod
    def create(cls, stream: StreamFiles) -> "CsvReader | None":
        if stream.format != "Csv" or stream.codecs != {""}:
            return None
        config = stream.config
        counts_lines = config.nrows is not None or config.skipfooter or not isinstance(config.skiprows, int | None)
        is_usual = config.engine in (None, "c") and len(config.sep or "") == 1 and not isinstance(config.header, list)
        is_odd = config.lineterminator or config.dialect or config.memory_map or (config.chunksize or 0) < 2
        is_readable = is_usual and not counts_lines and not is_odd and is_like_ascii(config.encoding or "utf-8")
        return cls(stream) if is_readable else None

    def footprint(self, file: int) -> Footprint:
        head = read_head(self.files[file], self.retrier(), _HEAD_BYTES)
        chunk_bytes = min(self.files[file].size, self.stream.config.chunksize * len(head) // (1 + head.count(b"\n")))
        return Footprint(SIZES.piece + 3 * chunk_bytes, max(SIZES.piece, 3 * chunk_bytes))

    def describe_fault(self, error: Exception) -> str:
        return f"{super().describe_fault(error)}. {OPTIONS_HINT}"

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        return gathered(self._chunks(reading), self.piece_bytes())

    def _chunks(self, reading: Reading) -> Iterator[FilePiece]:
        config, after = self.stream.config, reading.offset
        begin, row = after
        with reading.open(self.files[reading.span.file]) as raw:
            feed = _LineFeed(raw, config.encoding or "utf-8", config.encoding_errors or "strict")
            options = config.pd_read_csv_kwargs | {"encoding": None, "iterator": True, "dtype": self._types()}
            chunks = pd.read_csv(feed, **options)
            can_move = not _LONE_RETURN.search(feed.last_line)
            if begin:  # pandas must read the header, and the first row with it, before we jump to the offset
                chunks.get_chunk(1)
                feed.byte = raw.seek(begin)
            for frame in chunks:
                table = self.stream.builder.cast(pa.Table.from_pandas(frame))
                check_csv(table, reading.retrier)
                load = numbered(table, reading.first_code() + row)
                row += len(table)
                # A lone carriage return ends a row too, so pandas may still hold further rows of such a line.
                if can_move and not _LONE_RETURN.search(feed.last_line):
                    after = Offset(feed.byte, row)
                stop = max(begin + 1, feed.byte)
                yield byte_piece(begin, stop, len(table), load, after)
                begin = stop

    def _types(self) -> dict[str, Any] | None:
        """Declared types go to pandas, so that a column of digits can stay text."""
        features = self.stream.config.features
        if not features:
            return None
        schema = features.arrow_schema
        return {
            name: object if require_storage_cast(feature) else schema.field(name).type.to_pandas_dtype()
            for name, feature in features.items()
        }
