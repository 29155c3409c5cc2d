"""Where a run stands. The position is the truth, and cursors are shortcuts to it.

The fields' order and their names in JSON are part of the state format.
"""

import copy
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from shardmark.checkpoint.chain import Chain, NewStart
from shardmark.checkpoint.cursor import Count
from shardmark.order.sequence import samples_before

MAX_LANES = 1 << 20

Fingerprint = dict[str, list[str]]
"""One line for each source and stage, by the name of its branch. The main line of the recipe is named ""."""

Schedule = list[tuple[Count, dict[str, float]]]
"""Mixture weights, each from a number of samples on."""


class Totals(msgspec.Struct, array_like=True, gc=False):
    """What one lane has delivered from one source in this epoch."""

    rows: Count = 0
    tokens: Count = 0
    passes: Count = 0
    faults: Count = 0
    skipped_rows: Count = 0
    skipped_files: Count = 0
    dropped_tokens: Count = 0


class LaneCursor(msgspec.Struct, array_like=True, gc=False):
    """A shortcut into a lane: after ``count`` samples, its last stage stood at ``bookmark``."""

    count: Count = 0
    bookmark: object = None
    totals: dict[str, Totals] = {}
    first_draws: dict[int, Count] = {}  # by the position of a weight change, the mixture's first draw under it
    done: dict[str, float] = {}  # by branch, how much of all its data this lane has been through

    @property
    def dropped_tokens(self) -> int:
        return sum(totals.dropped_tokens for totals in self.totals.values())


class WeightChange(msgspec.Struct, array_like=True):
    """Mixture weights, and the position at which a resume brought them in."""

    position: Count
    schedule: Schedule


class Content(msgspec.Struct, array_like=True):
    """A digest of the ids that a store gives its files' contents, and the Hub commit that held them."""

    kind: str
    digest: str
    commit: str
    sample: str = ""  # a digest of the first and last bytes of a few files
    are_hashes: bool = True  # or else some ids are versions, which a new upload of the same bytes changes


class State(msgspec.Struct, kw_only=True):
    epoch: Annotated[int, msgspec.Meta(ge=0)] = 0
    position: Count = 0
    step: Count = 0
    known: Count = 0  # ``ends`` is complete up to here; behind the position only after a seek
    lanes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)] = 1
    run: Annotated[int, msgspec.Meta(ge=1)] = 1
    fingerprint: Fingerprint = {}
    contents: dict[str, Content] = {}
    # What was found out once, by reading: the bounds of skip and take, and how a foreign iterable splits itself.
    findings: dict[str, list[int]] = msgspec.field(default_factory=dict, name="facts")
    weight_changes: list[WeightChange] = msgspec.field(default_factory=list, name="eras")
    ends: dict[int, Count] = {}  # the number of samples of each lane that has run dry
    cursors: dict[int, LaneCursor] = {}
    # For each source that has some, the options that decide its rows. The first release did not save them.
    reader_options: dict[str, dict[str, str]] = {}
    # Format 2 adds the rest. These defaults are the migration from format 1.
    order: Literal[1, 2] = 1
    teams: dict[str, Annotated[int, msgspec.Meta(ge=1)]] = {}  # as how many lanes some nodes run
    spreads: dict[str, Annotated[int, msgspec.Meta(ge=1)]] = {}  # how many open places of a source fit in memory
    dropped: dict[int, Count] = {}  # the tokens that each dry lane has dropped, if any
    chains: dict[str, Chain] = {}  # of the main line, and of each source of a mixture on it
    changes: Count = 0  # loads with strict=False in this epoch
    new_start: NewStart | None = None

    def copy(self) -> "State":
        twin = copy.copy(self)
        twin.findings = dict(self.findings)
        twin.teams = dict(self.teams)
        twin.spreads = dict(self.spreads)
        twin.ends = dict(self.ends)
        twin.dropped = dict(self.dropped)
        twin.cursors = dict(self.cursors)
        return twin

    def at_start(self, epoch: int) -> "State":
        """The same run at the start of an epoch. Of a mixture's weights, the latest stay."""
        weights = [WeightChange(0, change.schedule) for change in self.weight_changes[-1:]]
        start = msgspec.structs.replace(
            self, epoch=epoch, position=0, step=0, known=0, ends={}, dropped={}, cursors={}, weight_changes=weights
        )
        if self.new_start:  # the arrangement served to go on from the old recipe, and is now made anew
            start.teams, start.spreads, start.chains = {}, {}, {}
        start.changes, start.new_start = 0, None
        return start

    def lane_counts(self) -> dict[int, int]:
        """How many samples of each lane are known to lie before the position."""
        return samples_before(self.known, range(self.lanes), self.run, self.ends)

    def learn(self, cursors: Mapping[int, LaneCursor], counts: Mapping[int, int] | None = None) -> None:
        """Keep the later cursor of each lane, unless it lies beyond ``counts``."""
        for lane, cursor in cursors.items():
            is_later = lane not in self.cursors or cursor.count > self.cursors[lane].count
            if is_later and (counts is None or cursor.count <= counts.get(lane, -1)):
                self.cursors[lane] = cursor

    def end_lane(self, lane: int, samples: int, dropped_tokens: int) -> None:
        self.ends[lane] = samples
        if dropped_tokens:
            self.dropped[lane] = dropped_tokens

    def count_dropped_tokens(self) -> int:
        """Every rank knows those of the dry lanes, while another rank's cursors may be old."""
        in_cursors = {lane: cursor.dropped_tokens for lane, cursor in self.cursors.items()}
        return sum((in_cursors | self.dropped).values())

    def progress(self) -> dict[str, float]:
        """By branch, the share of its data that is delivered. Lanes whose cursors are old are taken to keep pace."""
        counted = sum(cursor.count for cursor in self.cursors.values())
        done: dict[str, float] = {}
        for cursor in self.cursors.values():
            for branch, share in cursor.done.items():
                done[branch] = done.get(branch, 0) + share * self.position / max(1, counted)
        return done

    def totals(self) -> dict[str, Totals]:
        """Each source's totals over the lanes. ``passes`` counts those that every lane has finished."""
        by_source: dict[str, list[Totals]] = {}
        for cursor in self.cursors.values():
            for name, totals in cursor.totals.items():
                by_source.setdefault(name, []).append(totals)
        sums = {}
        for name, lanes in by_source.items():
            columns = zip(*map(msgspec.structs.astuple, lanes))
            sums[name] = Totals(*map(sum, columns))
            sums[name].passes = min(totals.passes for totals in lanes)
        return sums
