"""The protocol of file formats. A reader knows how to read a part of one file, and nothing about the order.

One reader serves all lanes and their threads. It may cache what it learns, if that never changes a row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, BinaryIO, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.errors import DataError
from shardmark.order.deal import Deal, Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block, Row, Skip, content_bytes, join, no_rows
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.stream import RowStream
from shardmark.storage.compression import plain_size
from shardmark.storage.files import File
from shardmark.storage.listing import Listing
from shardmark.storage.retry import Retrier

C = TypeVar("C")

ROW_OVERHEAD_BYTES = 128
"""For a row's origin and its time. Short rows are mostly this."""
_MEASURED_ROWS = 1024

Access = Literal["seeking", "decompressing", "replaying"]
"""How a resume gets to its place in a file."""

RowNumber = Annotated[int, msgspec.Meta(ge=0, le=1 << 47)]
"""The usual cursor of a reader: the next row of the file."""

LOST = -1
"""In place of a reader's cursor: the rest of the span could not be read."""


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
    """Where a piece begins, in a format that cannot be entered just anywhere. Cursors keep it."""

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
    deal: Deal | None  # that the span is from, if a ``Source`` deals for itself as in order 1
    offset: Offset = FILE_START  # from which ``pieces`` may begin

    def first_code(self, anchor: int = 0) -> int:
        """The origin of the file's first row, or of the first one after the byte ``anchor``. Later rows count on."""
        return origins.encode(origins.Address(self.lane.source, self.lane.passes, self.span.file, anchor, 0))

    def open(self, file: File) -> BinaryIO:
        """For reading front to back, from wherever it is moved to."""
        return self.lane.context.streams.open(file, self.retrier)

    def warn_of_extra_fields(self, fields: Iterable[str]) -> None:
        if extra := sorted(filter(self.lane.wants, fields)):
            self.retrier.warn(
                f"Some rows have fields that the stream's features lack, such as {extra[0][:80]!r}, "
                "and these are left out. Name them in load_dataset(features=...) to keep them."
            )


FULL = 1 << 40
"""All of a span, in the units of a piece's ``start`` and ``stop``."""


class FilePiece(NamedTuple):
    """Rows that are read together, and the part of their span that they take up. An estimate may pass ``FULL``.

    A piece's rows and edges must depend on the file alone: not on where reading began, nor on the columns wanted.
    """

    start: int
    stop: int
    rows: int
    nbytes: int
    load: Callable[[NDArray[np.intp] | None], Block]  # these rows in this order, or all; it may leave bad ones out
    skips: tuple[Skip, ...] = ()  # of the piece as a whole
    after: Offset = FILE_START  # of the next piece, or of an earlier one

    @classmethod
    def of(cls, block: Block, start: int, stop: int) -> "FilePiece":
        rows = replace(block, skips=())
        return cls(start, stop, len(rows), rows.nbytes, lambda at: rows if at is None else rows.pick(at), block.skips)

    def within(self, bounds: Bounds, first_row: int) -> "FilePiece":
        """Only those of its rows that are within bounds, given the number of its first."""
        rows = range(first_row, first_row + self.rows)
        kept = range(max(rows.start, bounds.start), rows.stop if bounds.stop is None else min(rows.stop, bounds.stop))
        if kept == rows:
            return self
        indices = np.arange(kept.start - first_row, kept.stop - first_row)
        return self._replace(rows=len(kept), load=lambda at: self.load(indices if at is None else indices[at]))


class Profile(NamedTuple):
    """What a look at a file tells of its units."""

    unit_bytes: float
    unit_rows: float | None  # if that is known


class Footprint(NamedTuple):
    """What reading a source takes up in memory. It steers order 2, so it must depend on the files alone."""

    place_bytes: int  # for each open place
    piece_bytes: int  # for a piece that is read ahead
    expansion: float = 4  # bytes of rows for each byte on disk
    row_bytes: float | None = None  # if that is known without reading rows


class UnreadableFile(Exception):
    """The rest of a file is lost. Of the lanes that share the file, one must say that it ``counts`` the fault."""

    def __init__(self, error: DataError, counts: bool) -> None:
        self.error = error
        self.counts = counts


class Builder(Protocol):
    """What a reader may leave to datasets, so that the values are the same."""

    def cast(self, table: pa.Table) -> pa.Table: ...

    def sample_of(self, file: int, members: list[tuple[str, bytes]]) -> Row:
        """The row that some members of a WebDataset shard make."""

    def read_url(self, file: int, url: str) -> Iterator[pa.Table]:
        """The rows at a URL, read with the options that a file has."""


@dataclass(frozen=True)
class StreamFiles:
    """What ``load_dataset`` was asked to read."""

    format: str  # the name of datasets' builder: "Parquet", "Json", "Csv", "Text" and so on
    listing: Listing
    features: Mapping[str, Any] | None
    config: Any  # the builder's, which has the options of ``load_dataset`` as attributes
    arguments: Mapping[str, Any]  # the builder's lists, with an entry for each location
    policy: FaultPolicy
    fallback: "AnyReader"  # reads the same files through datasets
    builder: "Builder"

    @property
    def codecs(self) -> set[str]:
        return {location.codec for location in self.listing.locations}


class Reader(ABC, Generic[C]):
    """A format, whose cursors are of type ``C``."""

    kind: str  # for the fingerprint
    cursor_type: Any = RowNumber  # ``C`` again, for validation
    pure = True  # it runs none of the user's code, so a thread may read ahead
    reads_file_by_file = True  # and not a generator's shards, or a whole chain that datasets runs

    successor: "AnyReader | None" = None  # reads the same files in order 2, where order 1 must go on as released

    def __init__(self, listing: Listing, policy: FaultPolicy) -> None:
        self.listing = listing
        self.policy = policy
        self._is_small: bool | None = None

    @classmethod
    def create(cls, stream: StreamFiles) -> "AnyReader | None":
        """A reader for these files, or None if they are not of this format or have options that it lacks."""
        return None

    @abstractmethod
    def read(self, reading: Reading, cursor: C | None) -> Blocks[C]:
        """The rows of a span, under the protocol of ``Node.open``. Nothing may be fetched until they are asked for."""

    @abstractmethod
    def access(self) -> Access: ...

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """A span in pieces, from any one that does not begin after ``start``. A format that can seek overrides this.

        By default a span is a whole file, which is replayed, and progress is estimated from the first rows.
        """
        whole_file = replace(reading, bounds=Bounds(0, reading.bounds.stop))
        rows = RowStream(self.read_or_skip(whole_file, None), self.policy)
        block = rows.take(1)
        while len(block) < _MEASURED_ROWS and content_bytes(block) < SIZES.piece and rows.load():
            block = join([block, rows.take(len(block) or 1)])
        row_bytes = max(1.0, content_bytes(block) / max(1, len(block)))
        piece_rows = max(len(block), int(SIZES.piece / row_bytes))
        block = join([block, rows.take(piece_rows - len(block))])
        all_rows = len(block)
        if rows.load():
            all_rows = max(all_rows, int(plain_size(self.files[reading.span.file], reading.retrier) / row_bytes))
        first_row = begin = 0
        while block.tags or block.skips:
            end = max(begin + 1, (first_row + len(block)) * FULL // max(1, all_rows))
            yield FilePiece.of(block, begin, end).within(reading.bounds, first_row)
            first_row, begin = first_row + len(block), end
            block = rows.take(piece_rows)

    def is_small(self) -> bool:
        """Little data is read in larger pieces, since a shuffle scatters the rows of each and memory is no concern."""
        if self._is_small is None:
            self._is_small = sum(self.sizes()) <= SIZES.small_source
        return self._is_small

    def can_seek(self) -> bool:
        """Asked of a successor before it takes over. It may look at the files."""
        return True

    def profile(self, file: int) -> Profile | None:
        """None if it can be cut anywhere."""
        return Profile(self.sizes()[file], None)

    def footprint(self, file: int) -> Footprint:
        """From a file that stands for all."""
        return Footprint(3 * SIZES.piece // 2, SIZES.piece)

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
        """Further lines of the fingerprint."""
        return []

    def options(self) -> dict[str, str]:
        """The arguments of ``load_dataset`` that decide the rows, unless they are among the settings."""
        return {}

    def prepare(self, lane: Lane) -> None:
        """Find out once, before any worker starts, what every lane needs."""

    def weigh(self, file: int, bounds: Bounds) -> int:
        """About how many bytes of a file lie within bounds that cut it."""
        return self.sizes()[file]

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        """Count a file's rows up to ``rows``. Also give the offset of the next one, or None if there is none."""
        seen = 0
        for block, _ in self.read_or_skip(reading, None):
            if seen + len(block) > rows:
                code = origins.trace(block.tags[rows - seen]).codes[0]
                return rows, origins.decode(code).row
            seen += len(block)
        return seen, None

    def row_number(self, address: origins.Address, quickly: bool = False) -> int | None:
        """A row's number within its file. ``quickly`` allows None where that takes long to find out."""
        return address.row

    def read_or_skip(self, reading: Reading, cursor: C | None) -> Blocks[object]:
        """As ``read``, with the fault policy applied to a file that turns out to be unreadable."""
        return _up_to_fault(self.read(reading, cursor), self.policy, reading.lane)

    def reading(self, lane: Lane, span: Span, bounds: Bounds = WHOLE_FILE, deal: Deal | None = None) -> Reading:
        return Reading(lane, span, bounds, lane.context.retrier(self.policy.retry_seconds), deal)

    def retrier(self) -> Retrier:
        """For reading that belongs to no lane."""
        return Retrier(self.policy.retry_seconds)


AnyReader = Reader[Any]


def _up_to_fault(blocks: Blocks[object], policy: FaultPolicy, lane: Lane) -> Blocks[object]:
    try:
        yield from blocks
        return
    except UnreadableFile as caught:
        fault = caught
    skip = policy.reject(fault.error, lane.branch, rows=0, files=1)
    yield (no_rows(skip) if fault.counts else no_rows()), LOST
