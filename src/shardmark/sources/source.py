"""What all sources share: a lane reads its places in turn, and each place its spans one after another."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from typing_extensions import Self

from shardmark import origins
from shardmark.blocks import join
from shardmark.host import Ahead
from shardmark.node import Blocks, Lane, Node, Policy, Tap
from shardmark.randomness import derive
from shardmark.sources import files
from shardmark.sources.deal import Deal, Span, default_spread
from shardmark.sources.retry import Patience
from shardmark.state import Fingerprint

PIECE_BYTES = 2 << 20
"""About how much a place reads at a time."""


@dataclass(frozen=True)
class Part:
    """What ``skip`` and ``take`` leave of a file, in the reader's own offsets."""

    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Reading:
    """One span as one lane reads it."""

    lane: Lane
    span: Span
    part: Part
    patience: Patience
    deal: Deal | None = None

    def leave_out(self, fields: Iterable[str]) -> None:
        """Warn of stored fields that the stream's features lack."""
        if extra := sorted(filter(self.lane.wants, fields)):
            self.patience.warn(
                f"Some rows have fields that the stream's features lack, such as {extra[0][:80]!r}, "
                "and these are left out. Name them in load_dataset(features=...) to keep them."
            )

    def code(self, anchor: int = 0) -> int:
        return origins.encode(origins.Address(self.lane.source, self.lane.passes, self.span.file, anchor, 0))


class Needs(dict[Span, int]):
    """For a stream that the lanes of a process share, the next row of each of its spans."""

    @classmethod
    def of(cls, lane: Lane, file: int) -> "Needs":
        return lane.host.share((cls, lane.source, lane.key, file), cls)


class Source(Node):
    """A reader gives ``read``, ``units`` and ``weights``; docs/how-it-works.md has the picture."""

    kind: str
    pure = True  # runs none of the user's code, so a thread may read ahead

    def __init__(self, locations: Sequence[files.Location], policy: Policy) -> None:
        self.locations, self.policy = locations, policy
        self.rows: tuple[int, int | None] = (0, None)  # those that skip and take leave
        self.bounds: list[int] = []  # the same as file and offset, twice

    @abstractmethod
    def read(self, reading: Reading, cursor: Any) -> Blocks:
        """The rows of a span, under the protocol of ``Node.open``."""

    @abstractmethod
    def units(self) -> int:
        """About how many pieces there are that are best read whole."""

    @abstractmethod
    def access(self) -> str:
        """How a resume gets to its place: "seeking", "decompressing" or "replaying"."""

    @cached_property
    def files(self) -> list[files.File]:
        return files.list_files(self.locations, self.policy.retry_seconds)

    def sizes(self) -> list[int]:
        return [file.size for file in self.files]

    @cached_property
    def weights(self) -> list[int]:
        parts = enumerate(self.sizes())
        return [size if self.part(i) == Part() else self.weight(i, self.part(i)) for i, size in parts]

    def weight(self, file: int, part: Part) -> int:
        """The bytes of a part of a file."""
        return 0 if part.stop is not None and part.stop <= part.start else self.sizes()[file]

    def part(self, file: int) -> Part:
        first, start, last, stop = self.bounds or (0, 0, -1, 0)
        if file < first or 0 <= last < file:
            return Part(0, 0)
        return Part(start if file == first else 0, stop if file == last else None)

    def name(self, file: int) -> str:
        return self.files[file].name

    def row(self, address: origins.Address) -> int:
        return address.row

    def inputs(self) -> dict[str, Node]:
        return {}

    def fingerprint(self) -> Fingerprint:
        limits = [] if self.rows == (0, None) else [f"rows {self.rows[0]} to {self.rows[1]}"]
        return {"": [f"{self.kind}: {files.describe(self.files)}", *limits]}

    def limit(self, skip: int, take: int | None) -> Self:
        start, stop = self.rows[0] + skip, self.rows[1]
        if take is not None:
            stop = start + take if stop is None else min(stop, start + take)
        limited = copy.copy(self)
        limited.rows = (start if stop is None else min(start, stop), stop)
        return limited

    def prepare(self, lane: Lane, bounds: list[int] | None) -> list[int]:
        """Find out once, before any worker starts, what every lane needs. Returns the bounds, for the state."""
        if self.rows != (0, None) and not self.bounds:
            start, stop = self.rows
            self.bounds = bounds or [*self._find(lane, start), *((-1, 0) if stop is None else self._find(lane, stop))]
            vars(self).pop("weights", None)
        self.units()
        return self.bounds

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        """Count a file's rows up to ``rows``; give the offset of the next one, or None if there is none."""
        seen = 0
        for block, _ in self.read(reading, None):
            if seen + len(block) > rows:
                return rows, origins.decode(origins.trace(block.tags[rows - seen]).codes[0]).row
            seen += len(block)
        return seen, None

    def sample(self, lane: Lane) -> tuple[int, int]:
        """The bytes in memory of one piece and of one row, from the start of the largest file."""
        file = max(range(len(self.weights)), key=self.weights.__getitem__, default=0)
        reading = Reading(lane, Span(file), self.part(file), Patience(self.policy.retry_seconds, lane.host))
        for block, _ in self.read(reading, None) if any(self.weights) else ():
            return block.nbytes, block.nbytes // max(1, len(block))
        return 0, 0

    def deal(self, lane: Lane) -> Deal:
        seed, spread = None, 1
        if lane.shuffling:
            seed = derive(lane.shuffling.seed, lane.key)
            spread = lane.shuffling.spread or default_spread(lane.count, self.access() == "seeking")
        make = partial(Deal, self.weights, self.units(), lane.count, spread, seed)
        return lane.host.share((id(self), seed, spread), make)

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        deal = self.deal(lane)
        places = deal.places(lane.share(lane.index))
        marks = cursor or [None] * len(places)
        taps = [Tap(partial(self._ahead, deal, at), lane, mark, self.policy) for at, mark in zip(places, marks)]
        return self._turns(taps, max(1, lane.shuffling.buffer_size // len(taps)) if lane.shuffling else 1024)

    def _turns(self, taps: list[Tap], rows: int) -> Blocks:
        while True:
            alone = taps[0].load() if len(taps) == 1 else None  # needs no turns: pass on what is at hand
            block = join([tap.take(rows if alone is None else max(1, len(alone) - tap.mark()[1])) for tap in taps])
            if not block.tags and not block.skips:
                return
            yield block, [tap.mark() for tap in taps]

    def _ahead(self, deal: Deal, place: int, lane: Lane, cursor: Any) -> Blocks:
        first, inner = cursor or (0, None)
        needs = None
        if isinstance(inner, int) and inner > 0 and (span := next(deal.spans(place, first), None)):
            needs = Needs.of(lane, span.file)  # told now, so that no stream keeps the rows in front for this place
            needs[span] = inner
        pieces = self._place(deal, place, lane, first, inner, needs)
        remote = bool(self.locations and self.locations[0].protocol)
        return Ahead(pieces, lane.host, 32 if remote else 2) if self.pure else pieces

    def _place(self, deal: Deal, place: int, lane: Lane, first: int, inner: Any, needs: Needs | None) -> Blocks:
        """``needs`` is only held: the host shares it for as long as someone does."""
        patience = Patience(self.policy.retry_seconds, lane.host)
        for number, span in enumerate(deal.spans(place, first), first):
            if span.low < span.high:
                for block, after in self.read(Reading(lane, span, self.part(span.file), patience, deal), inner):
                    yield block, (number, after)
            inner = None

    def _find(self, lane: Lane, rows: int) -> tuple[int, int]:
        if not rows:
            return 0, 0
        patience = Patience(self.policy.retry_seconds, lane.host)
        for file, size in enumerate(self.sizes()):
            reading = Reading(replace(lane, wants=lambda column: True), Span(file), Part(), patience)
            seen, offset = self.find(reading, rows) if size else (0, None)
            if offset is not None:
                return file, offset
            rows -= seen
        return len(self.sizes()), 0
