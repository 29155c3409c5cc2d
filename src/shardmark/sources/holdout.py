"""``skip`` or ``take`` after other steps, as a set of rows of the files: the same on any lanes and in every epoch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from shardmark.formats.reader import Bounds, Reader
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block, codes_of
from shardmark.pipeline.lane import Lane
from shardmark.sources.numbering import plain_codes


class Holdout(Protocol):
    @property
    def counts_rows(self) -> bool:
        """Whether it needs the reader to count a file's rows from the top, which a seeking one cannot."""

    def select(self, reader: Reader, lane: Lane) -> "Selection": ...


@dataclass(frozen=True)
class CountedRows:
    """Of a chain. ``first_rows`` gives, for each file's URL, which rows are among the first ``n`` that datasets gives.

    ``keeps`` is true for ``take(n)``, which keeps only those, and false for ``skip(n)``, which leaves them out.
    """

    first_rows: Callable[[], Mapping[str, Sequence[int]]]
    keeps: bool
    counts_rows = True

    def select(self, reader: Reader, lane: Lane) -> "Selection":
        """Find those rows in the files. It reads each file that has some, up to the last of them."""
        selection = Selection(reader, self.keeps)
        by_url = self.first_rows()
        for file, location in enumerate(reader.listing.locations):
            if counted := by_url.get(location.url):  # numbered without blank lines and filtered rows
                reading = reader.reading(replace(lane, wants=lambda column: False), Span(file))
                codes: list[int] = []
                for piece in reader.pieces(reading, 0):
                    codes += codes_of(piece.load(None))
                    if len(codes) > max(counted):
                        break
                selection.add([codes[index] for index in counted])
                if self.keeps:
                    _, selection.stops[file] = reader.find(reading, max(counted) + 1)
        return selection


@dataclass(frozen=True)
class RowsLeftOut:
    """Of a recipe's ``skip``: the codes of the rows that a single lane has given first."""

    codes: Collection[int]
    counts_rows = False

    def select(self, reader: Reader, lane: Lane) -> "Selection":
        selection = Selection(reader, keeps=False)
        selection.add(list(self.codes))
        return selection


@dataclass
class Selection:
    """The rows of a holdout, in the terms of one reader. Each dict is keyed by the number of a file."""

    reader: Reader
    keeps: bool
    codes: set[int] = field(default_factory=set)  # as ``plain_codes`` gives them
    rows: dict[int, set[int]] = field(default_factory=dict)  # the same, as numbers within their files
    last_anchors: dict[int, int] = field(default_factory=dict)  # a piece after this byte has none of the rows
    stops: dict[int, int | None] = field(default_factory=dict)  # the reader's offset after the last of them

    def add(self, codes: list[int]) -> None:
        for code, plain in zip(codes, plain_codes(self.reader, codes)):
            _, _, file, anchor, _ = origins.decode(code)
            self.codes.add(plain)
            self.rows.setdefault(file, set()).add(plain % origins.WITHIN_FILE)
            self.last_anchors[file] = max(self.last_anchors.get(file, 0), anchor + 2 * SIZES.piece)

    def narrow(self, file: int, bounds: Bounds) -> Bounds:
        """Under ``take``, a file need not be read beyond its last row that is kept."""
        if not self.keeps:
            return bounds
        stops = [stop for stop in (bounds.stop, self.stops.get(file, 0)) if stop is not None]
        return Bounds(bounds.start, min(stops, default=None))

    def apply(self, block: Block) -> Block:
        """The rows of a block that the holdout leaves. The block must come from one piece."""
        if not block.tags:
            return block
        _, _, file, anchor, _ = origins.decode(codes_of(block)[0])
        is_beyond = anchor > self.last_anchors.get(file, 0)  # then its lines need not be counted
        codes = [] if is_beyond else plain_codes(self.reader, codes_of(block))
        if self.codes.isdisjoint(codes):
            return block.cut(0, 0) if self.keeps else block
        return block.pick(np.flatnonzero([(code in self.codes) == self.keeps for code in codes]))
