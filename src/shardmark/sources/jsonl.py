"""JSON Lines. A plain file is cut at line starts; a compressed one is dealt whole or by stride.

Each line is parsed and cast by itself, so no value depends on where reading began.
"""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from datasets import Features

from shardmark import origins
from shardmark.blocks import Block
from shardmark.errors import DataError, FetchError, summary
from shardmark.features import Caster
from shardmark.node import Blocks, Lane, Policy
from shardmark.sources import fetch, lines
from shardmark.sources.deal import Span
from shardmark.sources.files import Location
from shardmark.sources.retry import Patience
from shardmark.sources.sequential import strides
from shardmark.sources.source import Part, Reading, Source

_decode = msgspec.json.Decoder(dict).decode
_LINE_BASED = re.compile(r"\.(jsonl|ndjson)\b")


class JsonLines(Source):
    """``other`` reads those files that hold a JSON array or indented objects instead."""

    kind = "json"

    def __init__(
        self,
        locations: Sequence[Location],
        policy: Policy,
        features: Mapping[str, Any] | None,
        other: Source,
    ) -> None:
        super().__init__(locations, policy)
        self.features, self.other = features, other
        self._inferred = False
        self._line_based: dict[int, bool] = {}
        self._lines_before: dict[int, dict[int, int]] = {}

    def access(self) -> str:
        largest = max(range(len(self.files)), key=lambda i: self.files[i].size)
        if not self._has_lines(largest, Patience(self.policy.retry_seconds)):
            return "replaying"
        return "decompressing" if self.files[largest].codec else "seeking"

    def units(self) -> int:
        return sum(self.weights) if self.access() == "seeking" else sum(map(bool, self.weights))

    def prepare(self, lane: Lane, bounds: list[int] | None) -> list[int]:
        if self.features is None and not self._inferred and self.access() != "replaying":
            # datasets 4 leaves the features unknown. Infer them once, as later releases do, from its first rows.
            self._inferred, self.other.files = True, self.files
            first = next((number for number, file in enumerate(self.files) if file.size), 0)
            reading = Reading(lane, Span(first), Part(), Patience(self.policy.retry_seconds, lane.host))
            try:
                block, _ = next(self.other.read(reading, None), (None, None))
                self.features = Features.from_arrow_schema(block.data.schema) if block and block.columnar else None
            except FetchError:
                raise
            except DataError:  # a bad line: the rows stay as they are parsed
                pass
        return super().prepare(lane, bounds)

    def weight(self, file: int, part: Part) -> int:
        size = super().weight(file, part)
        return (part.stop or size) - part.start if size and self._seeks(file) else size

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        seen, row = super().find(reading, rows)
        if row is None or not self._seeks(reading.span.file):
            return seen, row
        file = self.files[reading.span.file]
        for data, after in lines.pieces(file, 0, file.size, reading.patience):
            if row < len(each := lines.Lines(data)):
                return seen, after - len(data) + each.starts[row]
            row -= len(each)
        raise AssertionError

    def row(self, address: origins.Address) -> int:
        """Lines in front of a seek are counted only when someone asks, and then once."""
        if not address.anchor:
            return address.row
        counted = self._lines_before.setdefault(address.file, {0: 0})
        offset = address.anchor - 1
        if offset not in counted:
            start, patience = max(at for at in counted if at < offset), Patience(self.policy.retry_seconds)
            for data in fetch.fetch(self.files[address.file], start, offset, patience, fetch.REQUEST_BYTES):
                counted[start + len(data)] = counted[start] + lines.count(data)
                start += len(data)
        return counted[offset] + 1 + address.row

    def read(self, reading: Reading, cursor: Any) -> Blocks:
        if cursor == -1:
            return
        file = self.files[reading.span.file]
        if not self._has_lines(reading.span.file, reading.patience):
            self.other.files = self.files
            yield from self.other.read(reading, cursor)
            return
        try:
            yield from (self._stream if file.codec else self._range)(reading, cursor)
        except _Unreadable as unreadable:
            skip = reading.lane.reject(self.policy, unreadable.args[0], 0, 1)
            yield Block([], [], (skip,) if unreadable.args[1] else ()), -1

    def _seeks(self, file: int) -> bool:
        return not self.files[file].codec and self._has_lines(file, Patience(self.policy.retry_seconds))

    def _has_lines(self, number: int, patience: Patience) -> bool:
        file = self.files[number]
        if number not in self._line_based:
            trusted = not file.size or (file.protocol and _LINE_BASED.search(file.name))  # saves a request
            self._line_based[number] = bool(trusted) or _looks_line_based(lines.head(file, patience))
        return self._line_based[number]

    def _range(self, reading: Reading, cursor: Any) -> Blocks:
        file, part = self.files[reading.span.file], reading.part
        cut = reading.span.cut((file.size if part.stop is None else part.stop) - part.start)
        anchor = part.start + cut.start
        (offset, row), code = cursor or (anchor, 0), reading.code(anchor)
        try:
            for data, after in lines.pieces(file, offset, part.start + cut.stop, reading.patience):
                each = lines.Lines(data)
                block = self._parse(
                    reading, each.pick(range(len(each))), list(range(code + row, code + row + len(each)))
                )
                row += len(each)
                yield block, (after, row)
        except lines.TooLong as error:
            raise _Unreadable(reading.lane.error(str(error), code + row), True) from None

    def _stream(self, reading: Reading, cursor: Any) -> Blocks:
        span = reading.span
        chunks = strides(reading, cursor, partial(lines.chunks, self.files[span.file], reading.patience))
        while True:
            try:
                chunk, first, indices = next(chunks)
            except StopIteration:
                return
            except FetchError:
                raise
            except DataError as error:
                raise _Unreadable(error, span.counts_faults()) from None
            code, picked = reading.code() + first, indices.tolist()
            yield self._parse(reading, chunk.payload.pick(picked), [code + i for i in picked]), first + chunk.rows

    def _parse(self, reading: Reading, each: list[bytes], tags: list[Any]) -> Block:
        wants, features = reading.lane.wants, self.features
        caster = features and Caster({name: kind for name, kind in features.items() if wants(name)})
        cast = caster.rows if caster else list
        block = Block([], [], features=caster.features if caster else None)
        try:
            rows = list(map(_decode, each))
            block.data, block.tags = cast(rows), tags
        except Exception:
            rows = []
            for raw, tag in zip(each, tags):
                try:
                    if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                        rows.append(_lenient(line))
                        block.data += cast(rows[-1:])
                        block.tags.append(tag)
                except Exception as error:
                    block.skips += (reading.lane.reject(self.policy, _bad_line(reading, error, tag)),)
        if features:
            reading.leave_out(set().union(*rows) - features.keys())
        return block


class _Unreadable(Exception):
    """The rest of a file is lost. Its arguments: the error, and whether this lane is the one to count it."""


def _lenient(line: bytes) -> dict[str, Any]:
    """Python's own parser takes NaN and Infinity, which its writer emits."""
    row = json.loads(line.decode())
    if not isinstance(row, dict):
        raise ValueError(f"it holds a {type(row).__name__}, not an object")
    return row


def _bad_line(reading: Reading, error: Exception, tag: int) -> DataError:
    _, file, row = reading.lane.host.locate(tag)
    if isinstance(error, RecursionError):
        return DataError(f"line {row + 1} is nested too deeply", file, row)
    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else summary(error)
    return DataError(f"line {row + 1} is no valid row of this stream: {cause}", file, row)


def _looks_line_based(head: bytes) -> bool:
    """False for an array, for indented objects and for old Mac line ends. Mere damage is left to the reader."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    first, newline, _ = text.partition(b"\n")
    if text.startswith(b"[") or b"}\r{" in first:
        return False
    return (
        not (newline and text.startswith(b"{"))
        or re.search(rb"^\s*\{.*\}\s*$", first) is not None
        or (re.search(rb"^\{.*\}\s*$", text, re.MULTILINE) is not None)
    )
