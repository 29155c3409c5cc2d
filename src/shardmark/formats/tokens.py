"""Files of tokens. A span is a range of tokens, and its rows are the documents that begin there.

An index tells where those are. Without one they are found by their separators, as lines are by their ends.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError
from shardmark.formats.reader import FULL, Access, Bounds, FilePiece, Footprint, Reader, Reading, UnitSize
from shardmark.formats.row_counts import RowCounts
from shardmark.formats.token_indexes import DocumentIndex, Edges, EqualLengths, read_array
from shardmark.formats.token_layouts import Layout, TokenFile, UnknownType, layout_of
from shardmark.order.seeds import digest
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, no_rows
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.origins import Address
from shardmark.pipeline.tokens import IGNORED, Tokens
from shardmark.storage import compression
from shardmark.storage.files import Location
from shardmark.storage.listing import Listing
from shardmark.storage.retry import Retrier

STRETCH = 4096
"""The tokens of a row, where nothing tells the documents."""

_TEXT_BYTES_A_TOKEN = 4
_SPARE_TOKENS = 8192  # are read beyond a range, in which its last document mostly ends
_MOST_LAYOUTS = 128
_TRIED_FILES = 4  # for one that is not damaged, which stands for all
_TRIED_TOKENS = 1 << 20


class TokenOptions(NamedTuple):
    """The arguments of ``load_tokens``."""

    format: str | None
    dtype: "np.dtype[Any] | None"
    eos_token_id: int | None


class _Documents(NamedTuple):
    """Consecutive ones. ``edges`` counts from the start of the file, and ``ids`` begins with the first."""

    edges: Edges
    ids: NDArray[Any]
    first_code: int


class TokenReader(Reader):
    """``beside`` has, for each file, those that belong to it by their endings. ``Bounds`` are tokens."""

    kind = "tokens"
    local_threads = 0
    tokens: Tokens

    def __init__(
        self, listing: Listing, beside: Sequence[Mapping[str, Location]], options: TokenOptions, policy: FaultPolicy
    ) -> None:
        super().__init__(listing, policy)
        self._beside = beside
        self._companions = listing.of([location for own in beside for location in own.values()])
        self._first_companions = np.cumsum([0, *map(len, beside)]).tolist()
        self._options = options
        self._layouts: dict[int, Layout] = {}
        self._documents = RowCounts()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}}

    def find_tokens(self) -> Tokens:
        """Look at one file, for what ``pack`` must know when it is added to a recipe."""
        eos, has_index = self._options.eos_token_id, False
        for file in [file for file, size in enumerate(self.sizes()) if size][:_TRIED_FILES]:
            try:
                layout = self._read_layout(file, self.retrier())
            except (FetchError, UnknownType):
                raise
            except DataError:  # the run itself will say so
                has_index = True
                continue
            has_index = layout.documents is not None
            eos = self._usual_separator(file, layout) if eos is None else eos
            break
        has_labels = any(".ds.loss" in own for own in self._beside)
        return Tokens(eos, has_labels=has_labels, are_from_files=True, are_documents=has_index or eos is not None)

    def _usual_separator(self, file: int, layout: Layout) -> int | None:
        """A header names no tokenizer, and people write it with others than llm.c's."""
        if layout.separator is None:
            return None
        first_ids = self._read(file, layout, 0, min(layout.tokens, _TRIED_TOKENS), self.retrier())
        return layout.separator if layout.separator in first_ids else None

    def settings(self) -> list[str]:
        companions = digest([(posixpath.basename(file.name), file.size) for file in self._companions.files])
        _, dtype, _ = self._options
        has_index = all({".idx", ".ds.index", ".csv.gz"} & own.keys() for own in self._beside)
        separator = None if has_index else self.tokens.eos_token_id
        says_type = all(".idx" in own for own in self._beside)
        return [
            f"type {None if says_type or dtype is None else dtype.name}, separator {separator}, indexes {companions}"
        ]

    def access(self) -> Access:
        return "seeking"

    def unit_size(self, file: int) -> UnitSize | None:
        return None

    def footprint(self, file: int) -> Footprint:
        return Footprint(2 * self._piece_bytes, self._piece_bytes, expansion=1)

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        return sum(weights)

    def count_text_bytes(self, file: int) -> float:
        return _TEXT_BYTES_A_TOKEN * self._layout(file, self.retrier()).tokens

    def weigh(self, file: int, bounds: Bounds) -> int:
        layout = self._layout(file, self.retrier())
        return len(_within(bounds, layout)) * layout.dtype.itemsize

    def offset_of(self, reading: Reading, address: Address) -> int:
        layout = self._layout(address.file, reading.retrier)
        if layout.documents:
            return int(layout.documents.edges(address.row, address.row, reading.retrier)[0])
        low = address.anchor // layout.dtype.itemsize
        high = min(layout.tokens, low + self._count_piece_tokens(layout))
        return int(self._starts_in(address.file, layout, range(low, high), reading.retrier)[address.row])

    def row_number(self, address: Address, quickly: bool = False) -> int | None:
        if not address.anchor:  # as with an index
            return address.row
        retrier = self.retrier()
        layout = self._layout(address.file, retrier)

        def count(start: int, stop: int) -> tuple[int, int]:
            tokens = range(start // layout.dtype.itemsize, stop // layout.dtype.itemsize)
            return len(self._starts_in(address.file, layout, tokens, retrier)), stop

        documents = self._documents.before(self.files[address.file], address.anchor, count, quickly)
        return None if documents is None else documents + address.row

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        if not self.files[reading.span.file].size and not self._beside[reading.span.file]:
            return
        position = 0
        try:
            for piece in self._pieces(reading, start):
                position = piece.stop
                yield piece
        except (FetchError, UnknownType):
            raise
        except DataError as error:
            skip = self.policy.reject(error, reading.lane.branch, rows=0, files=1)
            is_counted_by_first_span = reading.span.low and reading.span.file not in self._layouts
            position = max(position, start)
            yield FilePiece.of(no_rows() if is_counted_by_first_span else no_rows(skip), position, position + 1)

    def _pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        layout = self._layout(reading.span.file, reading.retrier)
        kept = _within(reading.bounds, layout)
        own = reading.span.cut(len(kept))
        count = -(-len(own) // self._count_piece_tokens(layout))
        document = None  # the next one, once it is known
        for number in range(start * count // FULL, count):
            tokens = range(*(kept.start + own.start + len(own) * edge // count for edge in (number, number + 1)))
            if layout.documents:
                document = layout.documents.first_from(tokens.start, reading.retrier) if document is None else document
                found = self._listed_in(reading, layout, layout.documents, tokens, document)
                document += len(found.edges) - 1
            else:
                found = self._separated_in(reading, layout, tokens)
            yield FilePiece.of(
                self._block(reading, layout, found), number * FULL // count, (number + 1) * FULL // count
            )

    def _listed_in(
        self, reading: Reading, layout: Layout, index: DocumentIndex, tokens: range, first: int
    ) -> _Documents:
        """The documents from ``first`` on that begin within some tokens. Empty ones at the file's end count too."""
        wanted = 16 + 3 * len(tokens) * index.documents // (2 * index.tokens)
        while True:
            stop = min(index.documents, first + wanted)
            edges = index.edges(first, stop, reading.retrier)
            if edges[-1] >= tokens.stop + (tokens.stop == layout.tokens) or stop == index.documents:
                break
            wanted *= 4
        edges = edges if tokens.stop == layout.tokens else edges[: np.searchsorted(edges, tokens.stop) + 1]
        if (edges[-1] - edges[-2:][0]) * layout.dtype.itemsize > compression.MAX_ROW_BYTES:
            raise self._too_long(reading)
        ids = self._read(reading.span.file, layout, int(edges[0]), int(edges[-1]), reading.retrier)
        return _Documents(edges, ids, reading.first_code() + first)

    def _separated_in(self, reading: Reading, layout: Layout, tokens: range) -> _Documents:
        file, code = reading.span.file, reading.first_code(tokens.start * layout.dtype.itemsize)
        first = max(0, tokens.start - 1)
        ids = self._read(file, layout, first, min(layout.tokens, tokens.stop + _SPARE_TOKENS), reading.retrier)
        while True:
            starts = self._starts_among(ids, first, layout)
            starts = starts[starts >= tokens.start]
            count, stop = int(np.searchsorted(starts, tokens.stop)), first + len(ids)
            if not count or count < len(starts) or stop == layout.tokens:
                break
            if (stop - starts[-1]) * layout.dtype.itemsize > compression.MAX_ROW_BYTES:
                raise self._too_long(reading)
            ids = np.append(ids, self._read(file, layout, stop, min(layout.tokens, stop + len(ids)), reading.retrier))
        edges = np.append(starts, stop)[: count + 1]
        return _Documents(edges, ids[edges[0] - first : edges[-1] - first], code)

    def _starts_in(self, file: int, layout: Layout, tokens: range, retrier: Retrier) -> Edges:
        first = max(0, tokens.start - 1)
        starts = self._starts_among(self._read(file, layout, first, tokens.stop, retrier), first, layout)
        return starts[starts >= tokens.start]

    def _starts_among(self, ids: NDArray[Any], first: int, layout: Layout) -> Edges:
        """Where documents begin among the tokens from ``first`` on. A file begins with one, whatever it holds."""
        ids = ids[1:] if layout.separator_leads else ids[:-1]
        starts = np.flatnonzero(ids == self.tokens.eos_token_id) + first + 1
        return starts if first else np.append(0, starts)

    def _block(self, reading: Reading, layout: Layout, found: _Documents) -> Block:
        offsets = found.edges - found.edges[0]
        columns = {"input_ids": found.ids.astype(layout.dtype.newbyteorder("="), copy=False)}
        if layout.loss and reading.lane.wants("labels"):
            has_label = read_array(layout.loss, int(found.edges[0]), len(found.ids), bool, reading.retrier)
            columns["labels"] = np.where(has_label, found.ids.astype(np.int32), np.int32(IGNORED))
        table = pa.table({name: pa.LargeListArray.from_arrays(offsets, values) for name, values in columns.items()})
        return Block(table, list(range(found.first_code, found.first_code + len(table))))

    def _too_long(self, reading: Reading) -> DataError:
        limit = compression.MAX_ROW_BYTES >> 20
        reason = f"a document is longer than the limit of {limit} MB; check eos_token_id= and dtype="
        return DataError(reason, self.name(reading.span.file))

    @property
    def _piece_bytes(self) -> int:
        return SIZES.piece // 2

    def _count_piece_tokens(self, layout: Layout) -> int:
        return max(1, self._piece_bytes // layout.dtype.itemsize)

    def _read(self, file: int, layout: Layout, start: int, stop: int, retrier: Retrier) -> NDArray[Any]:
        first_byte = layout.start + start * layout.dtype.itemsize
        return read_array(self.files[file], first_byte, stop - start, layout.dtype, retrier)

    def _layout(self, file: int, retrier: Retrier) -> Layout:
        with suppress(KeyError):
            return self._layouts[file]
        layout = self._read_layout(file, retrier)
        if layout.documents is None and self.tokens.eos_token_id is None:
            if self.tokens.are_documents:
                raise UnknownType("has no index, as the first file has. Pass eos_token_id=", self.name(file))
            layout = layout._replace(documents=EqualLengths(self.name(file), layout.tokens, STRETCH))
        self._layouts = dict([*self._layouts.items(), (file, layout)][-_MOST_LAYOUTS:])
        return layout

    def _read_layout(self, file: int, retrier: Retrier) -> Layout:
        first = self._first_companions[file]
        beside = dict(zip(self._beside[file], self._companions.files[first : first + len(self._beside[file])]))
        return layout_of(TokenFile(self.files[file], beside, self._options.dtype, retrier), self._options.format)


def _within(bounds: Bounds, layout: Layout) -> range:
    return range(layout.tokens)[bounds.start : bounds.stop]
