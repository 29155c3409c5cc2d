"""``skip`` or ``take`` after a shuffle or a concatenation, as a set of rows of the files.

The set is the one that datasets itself takes, so it is the same on any lanes and in every epoch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardmark.formats.reader import Bounds, Reader
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane


@dataclass(frozen=True)
class Holdout:
    """``first_rows`` gives, for each file's URL, which of its rows are among the first ``n`` of the stream.

    ``keeps`` is true for ``take(n)``, which keeps only those, and false for ``skip(n)``, which leaves them out.
    """

    first_rows: Callable[[], Mapping[str, Sequence[int]]]
    keeps: bool

    def select(self, reader: Reader, lane: Lane) -> "Selection":
        """Find those rows in the files. It reads each file that has some, up to the last of them."""
        selection = Selection(reader, self.keeps)
        by_url = self.first_rows()
        for file, location in enumerate(reader.listing.locations):
            if location.url in by_url:
                selection.add(replace(lane, wants=lambda column: False), file, by_url[location.url])
        return selection


@dataclass
class Selection:
    """The rows of a holdout, in the terms of one reader. Each dict is keyed by the number of a file."""

    reader: Reader
    keeps: bool
    rows: dict[int, set[int]] = field(default_factory=dict)  # numbered as in origins
    last_anchors: dict[int, int] = field(default_factory=dict)  # a piece after this byte has none of the rows
    stops: dict[int, int | None] = field(default_factory=dict)  # the reader's offset after the last of them

    def add(self, lane: Lane, file: int, counted: Sequence[int]) -> None:
        """Note a file's rows. ``counted`` numbers them as datasets does: without blank lines and filtered rows."""
        reading = self.reader.reading(lane, Span(file))
        codes: list[int] = []
        for piece in self.reader.pieces(reading, 0):
            codes += [origins.trace(tag).codes[0] for tag in piece.load(None).tags]
            if len(codes) > max(counted):
                break
        self.rows[file] = {self._number(codes[index]) for index in counted}
        self.last_anchors[file] = origins.decode(codes[-1]).anchor + SIZES.piece
        if self.keeps:
            _, self.stops[file] = self.reader.find(reading, max(counted) + 1)

    def narrow(self, file: int, bounds: Bounds) -> Bounds:
        """Under ``take``, a file need not be read beyond its last row that is kept."""
        if not self.keeps:
            return bounds
        stops = [stop for stop in (bounds.stop, self.stops.get(file, 0)) if stop is not None]
        return Bounds(bounds.start, min(stops, default=None))

    def apply(self, file: int, block: Block) -> Block:
        """The rows of a block that the holdout leaves. The block must come from one piece."""
        codes = [origins.trace(tag).codes[0] for tag in block.tags] if file in self.rows else []
        if not codes or origins.decode(codes[0]).anchor > self.last_anchors[file]:
            return block.cut(0, 0) if self.keeps else block
        code_of_row_0 = codes[0] - self._number(codes[0])  # the rows of a piece share their anchor
        is_first = np.array([code - code_of_row_0 in self.rows[file] for code in codes])
        return block.pick(np.flatnonzero(is_first == self.keeps))

    def _number(self, code: int) -> int:
        row = self.reader.row_number(origins.decode(code))
        assert row is not None
        return row
