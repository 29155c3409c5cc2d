"""JSON Lines. A plain file is cut at line starts; a compressed one is read from its top.

Each line is parsed and cast by itself, so no value depends on where reading began.
"""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import msgspec
import numpy as np
from datasets import Features
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats import lines
from shardmark.formats.reader import (
    FULL,
    Access,
    Bounds,
    FilePiece,
    Footprint,
    Reader,
    Reading,
    StreamFiles,
    UnitSize,
)
from shardmark.formats.row_counts import RowCounts
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, Row, Skip, no_rows
from shardmark.pipeline.features import Caster
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import Address
from shardmark.storage.compression import CODECS, SAMPLE_BYTES, LineTooLong, decompress_head, estimate_size, read_head
from shardmark.storage.fetch import read_range
from shardmark.storage.retry import Retrier

_LENIENT = json.JSONDecoder()
_LINES_THAT_PARSE_BY_CHANCE = 3  # a line that is cut after a colon takes the next one for its value
_SPACE = re.compile(r"\s*")
_LINE_BASED_NAME = re.compile(r"\.(jsonl|ndjson)\b")
_DECODER = msgspec.json.Decoder(dict)


class JsonLinesReader(Reader):
    """Files that turn out to hold a JSON array or indented objects are left to the fallback.

    ``Bounds`` are bytes in a plain file, and numbers of lines or rows in any other.
    """

    kind = "json"

    def __init__(self, stream: StreamFiles) -> None:
        super().__init__(stream.listing, stream.policy)
        self.local_threads = 1 if any(stream.codecs) else 0  # it decompresses while the lines are parsed
        self._features: Mapping[str, Any] | None = stream.features
        self._fallback = stream.fallback
        self._has_chosen_fields = stream.has_chosen_fields
        self._has_inferred = False
        self._piece_bytes = SIZES.piece  # of a plain file
        self._casters: dict[tuple[str, ...], Caster] = {}  # by the columns that are wanted
        self._line_based: dict[int, bool] = {}
        self._plain_sizes: dict[int, int | None] = {}  # of compressed files
        self._line_ends = RowCounts()

    @classmethod
    def create(cls, stream: StreamFiles) -> "JsonLinesReader | None":
        if stream.format != "Json" or not stream.codecs or not stream.codecs <= {"", *CODECS}:
            return None
        config = stream.config
        has_options = config.field is not None or config.encoding != "utf-8" or config.encoding_errors is not None
        holds_agent_traces = {"harness", "trace"} <= set(stream.features or ())  # datasets rewrites those
        return None if has_options or holds_agent_traces else cls(stream)

    def access(self) -> Access:
        sizes = self.sizes()
        largest = sizes.index(max(sizes))
        if not self._has_lines(largest, self.retrier()):
            return "replaying"
        return "decompressing" if self.files[largest].codec else "seeking"

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        return sum(weights) if self.access() == "seeking" else super().count_units(weights, bounds)

    def footprint(self, file: int) -> Footprint:
        return self._fallback.footprint(file) if self.access() == "replaying" else super().footprint(file)

    def prepare(self, lane: Lane) -> None:
        self._infer_features(lane)
        if self.access() == "seeking" and not self.is_small():  # short rows take up many times their text
            head = read_head(max(self.files, key=lambda file: file.size), self.retrier())
            line_bytes = len(head) // (1 + sum(bool(line.strip()) for line in head.split(b"\n")))
            self._piece_bytes = min(SIZES.piece, max(SIZES.least_piece, 2 * lines.CHUNK_LINES * line_bytes))

    def _infer_features(self, lane: Lane) -> None:
        """datasets 4 leaves the features unknown. Infer them once from the first rows, as its later releases do."""
        if self._features is not None or self._has_inferred or self.access() == "replaying":
            return
        first = next((number for number, file in enumerate(self.files) if file.size), 0)
        try:
            block = next(self._fallback.shard_blocks(self.reading(lane, Span(first))), None)
        except FetchError:
            raise
        except DataError:  # a bad line: the rows stay as they are parsed
            block = None
        if block and block.table is not None:
            self._features = Features.from_arrow_schema(block.table.schema)
        self._has_inferred = True

    def weigh(self, file: int, bounds: Bounds) -> int:
        size = self.files[file].size
        return max(0, min(size, bounds.stop or size) - bounds.start) if self._seeks(file) else size

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        if not self._has_lines(reading.span.file, reading.retrier):
            return self._fallback.find(reading, rows)
        return super().find(reading, rows)

    def offset_of(self, reading: Reading, address: Address) -> int:
        if not self._seeks(address.file):
            return address.row
        # The piece's first line follows the first line end from the byte in front of its anchor on.
        start = max(0, address.anchor - 1)
        lines_in_front = address.row + 1 if address.anchor else address.row
        data = read_range(self.files[address.file], start, address.anchor + self._piece_bytes, reading.retrier)
        return start + int(lines.split_lines(data).edges[: lines_in_front + 1][-1])

    def row_number(self, address: Address, quickly: bool = False) -> int | None:
        if not address.anchor:
            return address.row
        file = self.files[address.file]

        def count(start: int, stop: int) -> tuple[int, int]:
            return lines.count_line_ends(read_range(file, start, stop, self.retrier())), stop

        # The first line of a span follows the first line end from the byte in front of its anchor on.
        line_ends = self._line_ends.before(file, address.anchor - 1, count, quickly)
        return None if line_ends is None else line_ends + 1 + address.row

    def unit_size(self, file: int) -> UnitSize | None:
        return None if self.access() == "seeking" else super().unit_size(file)

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        number = reading.span.file
        if self._seeks(number, reading.retrier):
            yield from self._plain_pieces(reading, start)
        elif reading.span.cut(1):  # among plain files it may have been cut like them, and one span reads it whole
            whole = replace(reading, span=Span(number))
            is_compressed = self.files[number].codec
            yield from self._compressed_pieces(whole) if is_compressed else self._fallback.pieces(whole, start)

    def _plain_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The span is cut into equal byte ranges, and a piece holds the lines that begin in one of them."""
        file = self.files[reading.span.file]
        first, stop = self._byte_range(reading)
        count = -(-(stop - first) // self._piece_bytes)
        for index in range(start * count // FULL, count):
            anchor, end = (first + (stop - first) * edge // count for edge in (index, index + 1))
            code = reading.first_code(anchor)
            too_long = None
            try:
                first_byte, data = lines.read_plain(file, anchor, end, reading.retrier)
            except LineTooLong as error:
                too_long = str(error)
                first_byte, data = lines.read_plain(file, anchor, error.start, reading.retrier)
            found = lines.split_lines(data)
            skips: tuple[Skip, ...] = ()
            if too_long:
                skips = (self.policy.reject(reading.lane.error(too_long, code + len(found)), reading.lane.branch),)
            load = partial(self._load, reading, found, code, first_byte)
            yield FilePiece(index * FULL // count, (index + 1) * FULL // count, len(found), len(data), load, skips)

    def _compressed_pieces(self, reading: Reading) -> Iterator[FilePiece]:
        file, bounds = self.files[reading.span.file], reading.bounds
        raw = reading.open(file)
        size = self._plain_size(reading.span.file, raw)
        if size is None:
            yield from self._fallback.pieces(reading, 0)
            return
        chunks = lines.read_compressed(file, raw, is_fine=not self.is_small())
        done = begin = row = 0
        try:
            for found in chunks:
                nbytes = len(found.data)
                done += nbytes
                end = max(begin + 1, done * FULL // size)
                load = partial(self._load, reading, found, reading.first_code() + row, None)
                yield FilePiece(begin, end, len(found), nbytes, load).within(bounds, row)
                begin, row = end, row + len(found)
                if bounds.stop is not None and row >= bounds.stop:
                    return
        except FetchError:
            raise
        except DataError as error:
            yield FilePiece.of(no_rows(self.policy.reject(error, reading.lane.branch, 0, 1)), begin, begin + 1)

    def _plain_size(self, number: int, raw: BinaryIO) -> int | None:
        """About how large a file is once decompressed, or None if it has no lines. Finding out takes a megabyte."""
        if number not in self._plain_sizes:
            file, sample = self.files[number], raw.read(SAMPLE_BYTES)
            raw.seek(0)  # within the first request, which is still held
            has_lines = _looks_line_based(decompress_head(file, io.BytesIO(sample)))
            self._plain_sizes[number] = max(1, estimate_size(file, sample)) if has_lines else None
        return self._plain_sizes[number]

    def _load(
        self,
        reading: Reading,
        found: lines.Lines,
        first_code: int,
        first_byte: int | None,
        indices: NDArray[np.intp] | None,
    ) -> Block:
        """Some of these lines as rows. ``first_byte`` is where the lines begin, if the file is plain."""
        caster = self._caster(reading.lane.wants)
        cast = caster.rows if caster else list
        block = Block([], [], features=caster.features if caster else None)
        picked = np.arange(len(found)) if indices is None else indices
        try:
            if indices is None and (parsed := _parse_together(found)):
                block.data, block.tags = cast(parsed), list(range(first_code, first_code + len(found)))
            else:
                picked = found.without_empty(picked)  # of which a small file can have millions
                parsed = list(map(_DECODER.decode, found.pick(picked)))
                block.data, block.tags = cast(parsed), list(map(first_code.__add__, picked.tolist()))
        except Exception:  # some line is blank, odd or bad, so go through them one by one
            parsed = []
            for index, line in zip(picked.tolist(), found.pick(picked)):
                try:
                    if line := line.removeprefix(codecs.BOM_UTF8).strip():
                        rows = _parse_leniently(line)
                        parsed += rows
                        block.data += [cast([row])[0] for row in rows]
                        block.tags += [first_code + index] * len(rows)
                except Exception as error:
                    offset = None if first_byte is None else first_byte + int(found.edges[index])
                    bad_line = _bad_line(reading.lane, error, first_code + index, offset)
                    block.skips += (self.policy.reject(bad_line, reading.lane.branch),)
        if self._features and self._has_chosen_fields and block.data is not parsed:
            reading.warn_of_extra_fields(set().union(*parsed) - self._features.keys())
        return block

    def _caster(self, wants: Callable[[str], bool]) -> Caster | None:
        if not self._features:
            return None
        wanted = tuple(filter(wants, self._features))
        if wanted not in self._casters:
            self._casters[wanted] = Caster(self._features, wanted.__contains__)
        return self._casters[wanted] if self._has_chosen_fields else self._casters[wanted].keeping_others(wants)

    def _byte_range(self, reading: Reading) -> tuple[int, int]:
        bounds, size = reading.bounds, self.files[reading.span.file].size
        own = reading.span.cut((size if bounds.stop is None else bounds.stop) - bounds.start)
        return bounds.start + own.start, bounds.start + own.stop

    def _seeks(self, file: int, retrier: Retrier | None = None) -> bool:
        return not self.files[file].codec and self._has_lines(file, retrier or self.retrier())

    def _has_lines(self, number: int, retrier: Retrier) -> bool:
        if number not in self._line_based:
            file = self.files[number]
            # The name saves a request. A compressed file is looked at in any case, once it is read.
            is_believed = bool(file.protocol and file.codec and _LINE_BASED_NAME.search(file.name))
            self._line_based[number] = not file.size or is_believed or _looks_line_based(read_head(file, retrier))
        return self._line_based[number]


def _parse_together(found: lines.Lines) -> list[Row] | None:
    """A row for each line, in one call. None if the lines may hold more or less than an object each.

    The parser ignores line ends. But no object can go on over one that stands between a closing and an opening brace.
    """
    if not found.are_all_between("{", "}"):
        return None
    rows: list[Row] = _DECODER.decode_lines(found.data)
    return rows if len(rows) == len(found) else None


def _parse_leniently(line: bytes) -> list[Row]:
    """Python's own parser takes NaN and Infinity, which its writer emits. A line may hold several objects."""
    text, start = line.decode(), 0
    rows: list[Row] = []
    while start < len(text):
        value, stop = _LENIENT.raw_decode(text, start)
        is_array_of_rows = isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
        if not isinstance(value, dict) and not is_array_of_rows:
            raise ValueError(f"it holds a {type(value).__name__}, not an object")
        rows += value if is_array_of_rows else [value]
        start = stop + len(_SPACE.match(text, stop)[0])  # type: ignore[index]
    return rows


def _bad_line(lane: Lane, error: Exception, code: int, offset: int | None) -> DataError:
    place = lane.error("", code)
    line = f"the line at byte {offset}" if place.row is None else f"line {place.row + 1}"
    if isinstance(error, RecursionError):
        return DataError(f"{line} is nested too deeply", place.file, place.row)
    cause = summary(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    if place.row is not None and offset is not None:
        cause += f"; the line begins at byte {offset}"
    return DataError(f"{line} is no valid row of this stream: {cause}", place.file, place.row)


def _looks_line_based(head: bytes) -> bool:
    """False for an array, for indented objects and for old Mac line ends. Mere damage is left to the reader."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    first_line, newline, _ = text.partition(b"\n")
    if text.startswith(b"[") or b"}\r{" in first_line:
        return False
    if not newline or not text.startswith(b"{"):
        return True
    has_whole_line = re.search(rb"^\{.*\}\s*$", text, re.MULTILINE) is not None  # an indented object has none
    return has_whole_line and not _first_object_spans_lines(text.decode(errors="replace"))


def _first_object_spans_lines(text: str) -> bool:
    """``text`` is the start of a file. A first line that is merely cut short fails to parse well before the end."""
    try:
        return "\n" in text[: _LENIENT.raw_decode(text)[1]]
    except json.JSONDecodeError as error:
        is_at_the_end = "\n" not in text[error.pos :].rstrip()
        return is_at_the_end and error.lineno > _LINES_THAT_PARSE_BY_CHANCE
    except RecursionError:
        return False
