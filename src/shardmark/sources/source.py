"""The node at the bottom of a recipe: some files, their reader, and what ``skip`` and ``take`` leave of them.

It is never opened itself. The plan puts a node on top that says how its files are dealt to lanes.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import Fingerprint
from shardmark.errors import StateMismatchError
from shardmark.formats.reader import WHOLE_FILE, Bounds, FilePiece, Footprint, Offset, Reader, Readers
from shardmark.order.deal import Span
from shardmark.order.seeds import derive_seed, digest
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane, all_columns
from shardmark.pipeline.needs import Counting
from shardmark.pipeline.node import Blocks, Node
from shardmark.pipeline.read_ahead import REMOTE_THREADS, Cost, ReadAhead
from shardmark.pipeline.tokens import Tokens
from shardmark.sources.holdout import Holdout, Selection
from shardmark.sources.numbering import RowNumbers
from shardmark.storage.files import describe_files

T = TypeVar("T")

_LONG_ROW_BYTES = 1024

ReadersOfFiles = Callable[[Sequence[int]], Readers]
"""Makes the readers of only some of a source's files, given their numbers."""


class RowRange(NamedTuple):
    """What ``skip`` and ``take`` leave of a source's rows."""

    start: int = 0
    stop: int | None = None


ALL_ROWS = RowRange()


class Extent(NamedTuple):
    """A ``RowRange`` as files and the reader's offsets in them. Finding it takes reading, so the plan saves it."""

    first_file: int = 0
    start: int = 0
    last_file: int = -1  # -1 if the range has no end
    stop: int = 0

    def bounds(self, file: int) -> Bounds:
        if file < self.first_file or 0 <= self.last_file < file:
            return Bounds(0, 0)
        return Bounds(self.start if file == self.first_file else 0, self.stop if file == self.last_file else None)


class Source(Node[object]):
    """``prepare`` must have been called before its files are read."""

    keeps_neighbours = True
    done_before = 0.0  # as ``Files`` in places.py asks: no earlier plan has read any of it

    def __init__(
        self,
        readers: Readers,
        readers_of_files: ReadersOfFiles | None = None,
        rows: RowRange = ALL_ROWS,
        holdouts: Sequence[Holdout] = (),
    ) -> None:
        self.described = readers.described  # the reader that the fingerprint names; another one may do the reading
        self.policy = self.described.policy
        self.rows = rows
        self.holdouts = holdouts
        self.excluded: frozenset[int] = frozenset()  # files that keep their places, and are not read
        self.added: Sequence[frozenset[int]] = ()  # for each pattern of ``added=``, the files that it names
        self.before_skips: Source | None = None  # the same without the rows that a recipe's ``skip`` leaves out
        self._readers = readers
        self._reader: Reader | None = None
        self._readers_of_files = readers_of_files
        self._with_other_reader: Source | None = None
        self._with_fewer_files: dict[tuple[int, ...], Source] = {}

        # ``prepare`` finds the rest.
        self.extent = Extent()
        self._selections: list[Selection] = []
        self.weights: list[int] = []  # the bytes that there are to read in each file
        self.nbytes = 0  # their sum
        self.included_bytes = 1  # the same without the excluded files, and at least 1
        self.units: int | None = None  # how many parts are best read whole, such as row groups
        self.unit_bytes: float | None = None  # their mean size, if the reader can seek to them
        self.footprint = Footprint(0, 0)
        self.row_numbers: RowNumbers | None = None  # once they have been counted

    def open(self, lane: Lane, cursor: object) -> Blocks[object]:
        raise NotImplementedError  # the node that the plan puts on top reads it

    @property
    def reader(self) -> Reader:
        """The one that reads it. The choice is made when it is first needed, since it may take a look at the files."""
        if self._reader is None:
            self._reader = self._usable_seeking_reader() or self.described
        return self._reader

    @property
    def has_sizes(self) -> bool:
        """Whether it reads files, and not a generator or a chain that datasets runs."""
        return self.reader.reads_file_by_file

    @property
    def tells_time(self) -> bool:  # type: ignore[override]
        return self.has_sizes

    @property
    def gives_rows_once(self) -> bool:  # type: ignore[override]
        return self.has_sizes

    @property
    def tokens(self) -> Tokens | None:
        return self.described.tokens

    @property
    def lets_code_pick_rows(self) -> bool:
        return not self.reader.pure

    def runs_user_code(self) -> bool:
        return not self.described.pure

    @property
    def is_small(self) -> bool:
        return self.nbytes <= SIZES.small_source

    @property
    def can_have_more_files(self) -> bool:
        return self.has_sizes and self._readers_of_files is not None

    def limited(self, skip: int, take: int | None) -> "Source | None":
        if self.holdouts:
            return None
        start, stop = self.rows.start + skip, self.rows.stop
        if take is not None:
            stop = start + take if stop is None else min(stop, start + take)
        rows = RowRange(start if stop is None else min(start, stop), stop)
        return self._with(rows, ())

    def with_holdout(self, holdout: Holdout) -> "Source":
        source = self._with(self.rows, (*self.holdouts, holdout))
        if not holdout.counts_rows:  # its rows are named in the terms of this reader
            source._reader, source.row_numbers = self.reader, self.row_numbers
            source.before_skips = self.before_skips or self
        return source

    def _with(self, rows: RowRange, holdouts: Sequence[Holdout]) -> "Source":
        source = Source(self._readers, self._readers_of_files, rows, holdouts)
        source.excluded, source.added, source.declared_features = self.excluded, self.added, self.declared_features
        return source

    def simplified(self) -> "Source":
        """Itself and no copy, so that what ``prepare`` has found is kept."""
        return self

    def without_counting(self, counting: Counting) -> "Source":
        return self

    def read_by(self, kind: str) -> "Source":
        """The source with the reader that a plan names. A cursor means nothing to any other reader."""
        if kind == self.reader.kind:
            return self
        other = self.described if kind == self.described.kind else self._usable_seeking_reader()
        if other is None or other.kind != kind:
            raise StateMismatchError(
                f"The state was saved while the {kind!r:.40} reader read a source, and now only the "
                f"{self.reader.kind!r} reader can. Use the release and the files that the run began with."
            )
        if self._with_other_reader is None:
            self._with_other_reader = self._with(self.rows, self.holdouts)
            self._with_other_reader._reader = other
        return self._with_other_reader

    def _usable_seeking_reader(self) -> Reader | None:
        """A seeking reader cannot count the rows in front of a seek, which ``skip``, ``take`` and holdouts need."""
        seeking = self._readers.seeking
        is_whole = self.rows == ALL_ROWS and not any(each.counts_rows for each in self.holdouts)
        return seeking if seeking and is_whole and seeking.can_seek() else None

    def without_files(self, added: Collection[int]) -> "Source":
        """The source as it was before these files were added."""
        if not added:
            return self
        files = tuple(file for file in range(len(self.described.files)) if file not in added)
        require(self._readers_of_files and files, "it has added files that do not fit the data")
        assert self._readers_of_files
        if files not in self._with_fewer_files:
            source = Source(self._readers_of_files(files), None, self.rows, self.holdouts)
            source.excluded = frozenset(number for number, file in enumerate(files) if file in self.excluded)
            self._with_fewer_files[files] = source
        return self._with_fewer_files[files]

    def fingerprint(self) -> Fingerprint:
        return {"": [*self.data_lines(), *filter(None, [self.exclusion_line()])]}

    def data_lines(self) -> tuple[str, ...]:
        lines = [f"{self.described.kind}: {describe_files(self.described.files)}"]
        if self.rows != ALL_ROWS:
            lines.append(f"rows {self.rows.start} to {self.rows.stop}")
        return (*lines, *self.described.settings())

    def describe(self) -> list[str]:
        files = len(self.described.listing.locations)
        steps = [f"{files:,} file{'s' * (files > 1)}" if files else "rows of a generator or a Dataset"]
        return steps + [f"rows {self.rows.start} to {self.rows.stop or 'the end'}"] * (self.rows != ALL_ROWS)

    def exclusion_line(self) -> str:
        return f"exclude({len(self.excluded)} files, {digest(sorted(self.excluded))})" if self.excluded else ""

    def check_extent(self, saved: Sequence[int]) -> None:
        require(self.rows != ALL_ROWS and len(saved) == len(Extent._fields), "it has bounds that fit no skip or take")
        extent, files = Extent(*saved), len(self.reader.sizes())
        files_exist = 0 <= extent.first_file <= files and -1 <= extent.last_file <= files
        require(files_exist and min(extent.start, extent.stop) >= 0, "the bounds of skip or take lie outside the data")

    def prepare(self, lane: Lane, saved_extent: Sequence[int] = ()) -> None:
        """Find out once, before any worker starts, what every lane needs."""
        if self.units is not None and tuple(saved_extent) in ((), self.extent):
            return
        self.row_numbers = self.row_numbers if self.units is None else None
        self.reader.prepare(lane)
        if self.rows != ALL_ROWS:
            self.extent = Extent(*saved_extent) if saved_extent else self._find_extent(lane)
        sizes = self.reader.sizes()
        self._selections = [holdout.select(self.reader, lane) for holdout in self.holdouts]
        bounds = [self.bounds(file) for file in range(len(sizes))]
        self.weights = [self._weigh(file, size, bounds[file]) for file, size in enumerate(sizes)]
        self.nbytes = sum(self.weights)
        self.included_bytes = max(1, self.nbytes - sum(self.weights[file] for file in self.excluded))
        self.units = self.reader.count_units(self.weights, bounds)
        if self.nbytes:
            self.footprint = self.reader.footprint(self.largest_file)
        if self.nbytes and self.units and self.reader.access() == "seeking":
            self.unit_bytes = self.nbytes / self.units

    @property
    def included_files(self) -> list[int]:
        """Those that have something to read, and are not excluded."""
        return [file for file, weight in enumerate(self.weights) if weight and file not in self.excluded]

    @property
    def largest_file(self) -> int:
        return self.weights.index(max(self.weights))

    @property
    def holdout_digest(self) -> int:
        """A digest of the rows that its holdouts pick, or 0 if it has no holdouts."""
        if not self.holdouts:
            return 0
        rows = [sorted((file, sorted(rows)) for file, rows in each.rows.items()) for each in self._selections]
        return derive_seed(rows) >> 16

    def bounds(self, file: int) -> Bounds:
        bounds = self.extent.bounds(file)
        for selection in self._selections:
            bounds = selection.narrow(file, bounds)
        return bounds

    def picked(self, file: int) -> object:
        """All that decides which rows of a file ``skip`` and ``take`` leave."""
        return self.bounds(file), [selection.rows.get(file) for selection in self._selections]

    def is_excluded(self, file: int) -> bool:
        return file in self.excluded

    def file_in_source(self, file: int) -> int:
        return file

    def pieces(self, lane: Lane, span: Span, offset: Offset, start: int) -> Iterator[FilePiece]:
        return self.reader.pieces(self.reader.reading(lane, span, self.bounds(span.file), offset), start)

    def select(self, file: int, block: Block) -> Block:
        """What the holdouts leave of a block of a file."""
        for selection in self._selections:
            block = selection.apply(block)
        return block

    def measure_row(self, lane: Lane) -> float:
        """The bytes of a row in memory, from the start of the largest file."""
        if not self.nbytes or self.largest_file in self.excluded:
            return 0
        reading = self.reader.reading(lane, Span(self.largest_file), self.bounds(self.largest_file))
        return self.reader.measure_row(reading)

    def read_ahead(self, lane: Lane, items: Iterator[T]) -> ReadAhead[T]:
        return ReadAhead(items, lane.context.pool, Cost(self._count_threads(), self.footprint.piece_bytes))

    def _count_threads(self) -> int:
        """On a local disk, small sources and short rows take so little decoding that threads only slow them down."""
        if self.reader.listing.is_remote:
            return REMOTE_THREADS
        has_short_rows = (self.footprint.row_bytes or math.inf) < SIZES.scaled(_LONG_ROW_BYTES)
        return 0 if self.is_small or has_short_rows else self.reader.local_threads

    def _weigh(self, file: int, size: int, bounds: Bounds) -> int:
        if bounds == WHOLE_FILE:
            return size
        return 0 if bounds.is_empty or not size else self.reader.weigh(file, bounds)

    def _find_extent(self, lane: Lane) -> Extent:
        lane = replace(lane, wants=all_columns)
        first = self._find_row(lane, self.rows.start)
        return Extent(*first) if self.rows.stop is None else Extent(*first, *self._find_row(lane, self.rows.stop))

    def _find_row(self, lane: Lane, row: int) -> tuple[int, int]:
        """The file that holds a row of the source, and the reader's offset of it. Excluded files have no rows."""
        if not row:
            return 0, 0
        sizes = self.reader.sizes()
        for file, size in enumerate(sizes):
            if not size or file in self.excluded:
                continue
            seen, offset = self.reader.find(self.reader.reading(lane, Span(file)), row)
            if offset is not None:
                return file, offset
            row -= seen
        return len(sizes), 0
