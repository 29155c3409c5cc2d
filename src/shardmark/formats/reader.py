"""The protocol of file formats. A reader turns a span of one file into pieces of rows, and knows nothing of the order.

One reader serves all lanes and their threads. It may cache what it learns, if that never changes a row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.formats.compact import in_parts
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block, Row, Skip
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.tokens import Tokens
from shardmark.storage.files import File
from shardmark.storage.listing import Listing
from shardmark.storage.retry import Retrier

if TYPE_CHECKING:
    from shardmark.formats.fallback import FallbackReader

ROW_OVERHEAD_BYTES = 128
"""The memory that a row needs beside its values, for its origin and its time. It dominates for short rows."""

Access = Literal["seeking", "decompressing", "replaying"]
"""How a resume gets to its place in a file."""

RowNumber = Annotated[int, msgspec.Meta(ge=0, le=1 << 47)]
"""A row or a byte of a file, within the limits that a saved cursor must keep to."""


@dataclass(frozen=True)
class Bounds:
    """What ``skip`` and ``take`` leave of a file, in the reader's own offsets: rows, or bytes."""

    start: int = 0
    stop: int | None = None

    @property
    def is_empty(self) -> bool:
        return self.stop is not None and self.stop <= self.start


WHOLE_FILE = Bounds()


class Offset(NamedTuple):
    """The byte and the row at which a piece begins.

    CSV, tar and zip cannot be parsed from an arbitrary byte, so a cursor saves an offset for the resume to start from.
    """

    byte: RowNumber = 0
    row: RowNumber = 0


FILE_START = Offset()


@dataclass(frozen=True)
class Reading:
    """One span of a file as one lane reads it."""

    lane: Lane
    span: Span
    bounds: Bounds
    retrier: Retrier
    offset: Offset = FILE_START  # a known start of a piece, so that the reader need not go back to the top

    def first_code(self, anchor: int = 0) -> int:
        """The origin of the file's first row, or of the first one after the byte ``anchor``. Later rows count on."""
        return origins.encode(origins.Address(self.lane.source, self.lane.passes, self.span.file, anchor, 0))

    def open(self, file: File) -> BinaryIO:
        """Open a file with retries. It can seek, but is fetched ahead, and so is best read front to back."""
        return self.lane.context.streams.open(file, self.retrier)

    def warn_of_extra_fields(self, fields: Iterable[str]) -> None:
        if extra := sorted(filter(self.lane.wants, fields)):
            self.retrier.warn(
                f"Some rows have fields that your features lack, such as {extra[0][:80]!r}, "
                "and these are left out. Name them in load_dataset(features=...) to keep them."
            )


FULL = 1 << 40
"""Positions within a span run from 0 to this, whatever the span's size in bytes or rows."""

Load = Callable[[NDArray[np.intp] | None], Block]
"""Gives the rows of a piece that have these indices, in that order, or all its rows for None.

It may parse them only now. It then leaves out those that are blank or bad, and the block has a skip for each bad one.
"""


def loader_of(block: Block) -> Load:
    """The ``load`` of rows that are already parsed."""
    return lambda indices: block if indices is None else block.pick(indices)


class FilePiece(NamedTuple):
    """Rows that are read together. ``start`` and ``stop`` are the positions that they take up in their span.

    Where a reader must estimate the length of a file, the last pieces may lie beyond ``FULL``. A piece's rows and edges
    decide the order of a run. So they must depend on the file alone: not on where reading began, nor on the columns.
    """

    start: int
    stop: int
    rows: int
    nbytes: int  # roughly what it holds in memory
    load: Load
    skips: tuple[Skip, ...] = ()  # faults that were found before ``load``, such as a damaged row group
    after: Offset = FILE_START  # where a resume can begin once these rows are out: at the next piece, or before it

    @classmethod
    def of(cls, block: Block, start: int, stop: int, after: Offset = FILE_START) -> "FilePiece":
        """A piece of rows that are already parsed. The block's skips become the piece's."""
        return cls(start, stop, 0, block.nbytes, loader_of(block), (), after).with_rows(block)

    def with_rows(self, block: Block) -> "FilePiece":
        """The same part of the span, with the rows and the skips of a block in place of its own.

        It keeps ``nbytes``, since measuring rows that are dicts is slow.
        """
        load = loader_of(replace(block, skips=()) if block.skips else block)
        return FilePiece(self.start, self.stop, len(block), self.nbytes, load, block.skips, self.after)

    def load_with_skips(self) -> Block:
        """All its rows, in a block that also carries the piece's own skips."""
        block = self.load(None)
        return replace(block, skips=block.skips + self.skips) if self.skips else block

    def within(self, bounds: Bounds, first_row: int) -> "FilePiece":
        """The piece without its rows outside the bounds. ``first_row`` is the number of its first row in the file."""
        rows = range(first_row, first_row + self.rows)
        kept = range(max(rows.start, bounds.start), rows.stop if bounds.stop is None else min(rows.stop, bounds.stop))
        if kept == rows:
            return self
        indices = np.arange(kept.start - first_row, kept.stop - first_row)
        return self._replace(rows=len(kept), load=lambda at: self.load(indices if at is None else indices[at]))


class UnitSize(NamedTuple):
    """The mean size of a file's units: the parts that are best read whole, such as row groups."""

    unit_bytes: float
    unit_rows: float | None  # if that is known


class Footprint(NamedTuple):
    """What reading a source takes up in memory.

    It decides how many places a lane keeps open, and so the order. It must therefore depend on the files alone.
    """

    place_bytes: int  # for each open place
    piece_bytes: int  # for a piece that is read ahead
    expansion: float = 4  # bytes of rows for each byte on disk
    row_bytes: float | None = None  # if that is known without reading rows


class Builder(Protocol):
    """The steps that a reader leaves to datasets' own builder, so that its values are those that datasets gives."""

    def cast(self, table: pa.Table) -> pa.Table: ...

    def samples_of(self, file: int, members: list[tuple[str, bytes]]) -> list[Row]:
        """The rows that some members of a WebDataset shard make."""

    def decoder_of(self, ending: str) -> Callable[[bytes], Any] | None:
        """The function that makes a value of such a member, if there is one."""

    def read_url(self, file: int, url: str) -> Iterator[pa.Table]:
        """The rows at a URL, parsed with the same options as the file of this number."""


@dataclass(frozen=True)
class StreamFiles:
    """What ``load_dataset`` was asked to read."""

    format: str  # the name of datasets' builder: "Parquet", "Json", "Csv", "Text" and so on
    listing: Listing
    features: Mapping[str, Any] | None
    config: Any  # the builder's, which has the options of ``load_dataset`` as attributes
    arguments: Mapping[str, Any]  # the builder's lists, with an entry for each location
    policy: FaultPolicy
    fallback: "FallbackReader"  # reads the same files through datasets
    builder: "Builder"

    @property
    def has_chosen_fields(self) -> bool:
        """Whether the user has named the fields. Otherwise a later file may have more than the features tell."""
        return self.config.features is not None or getattr(self.config, "columns", None) is not None

    @property
    def codecs(self) -> set[str]:
        return {location.codec for location in self.listing.locations}


class Reader(ABC):
    """A file format. It must implement ``pieces`` and ``access``. The defaults of the rest treat a file as one unit."""

    kind: str  # its name in plans, fingerprints and ``explain()``
    pure = True  # it runs none of the user's code, so a thread may read ahead
    runs_generator = False  # it has no files, so only its rows tell what its data is
    reads_file_by_file = True  # false for a generator's shards, and for a whole chain that datasets runs
    local_threads = 2  # that read local files ahead. They gain only what is decoded outside the interpreter's lock.
    tokens: Tokens | None = None  # if its files hold tokens

    def __init__(self, listing: Listing, policy: FaultPolicy) -> None:
        self.listing = listing
        self.policy = policy
        self._nbytes: int | None = None

    @classmethod
    def create(cls, stream: StreamFiles) -> "Reader | None":
        """A reader for these files, or None if they are not of this format or have options that it lacks."""
        return None

    @abstractmethod
    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The pieces of a span, in order. Nothing may be fetched until the first one is asked for.

        The caller needs those that end after the position ``start``, and drops any earlier ones. A damaged file goes to
        ``policy.reject``, which either raises or returns a skip for a piece to carry.
        """

    @abstractmethod
    def access(self) -> Access: ...

    def is_small(self) -> bool:
        """A small source is read in larger pieces: memory is no concern, and a shuffle permutes each piece's rows."""
        return self._count_bytes() <= SIZES.small_source

    def _count_bytes(self) -> int:
        if self._nbytes is None:
            self._nbytes = sum(self.sizes())
        return self._nbytes

    def can_seek(self) -> bool:
        """Whether it can read these files after all, which may take a look at them. If not, datasets reads them."""
        return True

    def unit_size(self, file: int) -> UnitSize | None:
        """The size of a file's units, or None if the file can be cut anywhere."""
        return UnitSize(self.sizes()[file], None)

    def footprint(self, file: int) -> Footprint:
        """The memory that reading needs, judged by this one file."""
        return Footprint(3 * SIZES.piece // 2, SIZES.piece)

    def count_text_bytes(self, file: int) -> float | None:
        """About the size of all of a file's rows as text, if that needs no look at them."""
        return None

    def count_units(self, weights: list[int], bounds: list[Bounds]) -> int:
        """About how many parts the files have that are best read whole. By default, each file is one."""
        return sum(map(bool, weights))

    @property
    def files(self) -> list[File]:
        return self.listing.files

    def sizes(self) -> list[int]:
        return [file.size for file in self.files]

    def name(self, file: int) -> str:
        return self.files[file].name

    def settings(self) -> list[str]:
        """The lines that it adds to the fingerprint, after the one that describes the files."""
        return []

    def options(self) -> dict[str, str]:
        """The arguments of ``load_dataset`` that decide the rows, unless they are among the settings."""
        return {}

    def prepare(self, lane: Lane) -> None:  # noqa: B027
        """Find out once, before any worker starts, what every lane needs."""

    def weigh(self, file: int, bounds: Bounds) -> int:
        """About how many bytes of a file lie within the bounds. It is asked only if they leave out a part."""
        return self.sizes()[file]

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        """Pass over so many rows of a file, for ``skip`` and ``take``.

        Returns how many rows were passed, and the offset of the next one for ``Bounds``, or None at the file's end.
        """
        seen = 0
        for piece in self.pieces(reading, 0):
            for block in _load_in_two(piece, rows - seen + 1):
                if seen + len(block) > rows:
                    code = origins.trace(block.tags[rows - seen]).codes[0]
                    return rows, self.offset_of(reading, origins.decode(code))
                seen += len(block)
        return seen, None

    def offset_of(self, reading: Reading, address: origins.Address) -> int:
        """A row's place in the units of this reader's ``Bounds``. By default those are rows."""
        return address.row

    def measure_row(self, reading: Reading) -> float:
        """The mean bytes of a row in memory, judged by the first rows within the bounds."""
        for piece in self.pieces(reading, 0):
            is_skipped = reading.bounds.start and not piece.rows
            if not is_skipped:
                block, _ = next(in_parts(piece.load(None)))
                return block.nbytes / max(1, len(block))
        return 0

    def row_number(self, address: origins.Address, quickly: bool = False) -> int | None:
        """A row's number within its file. ``quickly`` allows None where that takes long to find out."""
        return address.row

    def spots_in_file(self, codes: list[int]) -> list[int]:
        """For the rows of a piece, numbers that count on by one from row to row, whichever lane reads them."""
        return [code % origins.WITHIN_FILE for code in codes]

    def reading(self, lane: Lane, span: Span, bounds: Bounds = WHOLE_FILE, offset: Offset = FILE_START) -> Reading:
        retrier = lane.context.retrier(self.policy.retry_seconds)
        if lane.is_repeated and self._count_bytes() <= SIZES.piece:
            retrier.kept = lane.context.tiny_files
        return Reading(lane, span, bounds, retrier, offset)

    def retrier(self) -> Retrier:
        """A retrier for reading that belongs to no lane, such as a look at a footer while planning."""
        return Retrier(self.policy.retry_seconds)


class Readers(NamedTuple):
    """The readers that a source chooses its one from."""

    described: Reader  # the one that the fingerprint names; it can always read the source
    seeking: Reader | None = None  # resumes the same rows without a replay, but cannot do ``skip`` or ``take``


def _load_in_two(piece: FilePiece, first_rows: int) -> Iterator[Block]:
    """So many rows, and the rest only if it is asked for. A bad row beyond the end of ``take`` is then no error."""
    if piece.rows <= first_rows:
        yield piece.load(None)
    else:
        yield piece.load(np.arange(first_rows))
        yield piece.load(np.arange(first_rows, piece.rows))
