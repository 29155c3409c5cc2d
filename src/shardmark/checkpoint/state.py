"""Where a run stands. The position is the truth, and cursors are shortcuts to it.

The fields' order and names in JSON are part of the state format.
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from shardmark.checkpoint.cursor import START, Bookmark, Count, parse_cursor
from shardmark.checkpoint.old_formats import OldPlan
from shardmark.checkpoint.plan import Plan
from shardmark.order.draws import Schedule
from shardmark.order.sequence import samples_before

SignedCount = Annotated[int, msgspec.Meta(ge=-1 << 47, le=1 << 47)]

Fingerprint = dict[str, list[str]]
"""One line for each source and stage, by the name of its branch. The main line of the recipe is named ""."""


class Totals(msgspec.Struct, array_like=True, gc=False):
    """What one lane has delivered from one source in this epoch."""

    rows: Count = 0
    tokens: Count = 0
    passes: Count = 0
    faults: Count = 0
    skipped_rows: Count = 0
    skipped_files: Count = 0
    dropped_tokens: Count = 0
    labelled_tokens: Count = 0
    overlong_rows: Count = 0

    def plus(self, other: "Totals") -> "Totals":
        """Of two lanes that become one."""
        both = Totals(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other))))
        both.passes = max(self.passes, other.passes)
        return both


class LaneCursor(msgspec.Struct, array_like=True, gc=False):
    """A shortcut into a lane: after ``count`` samples, its last stage stood at ``bookmark``.

    Some changes number the lanes' samples anew. A cursor that was behind then has a count below 0.
    """

    count: SignedCount = 0
    bookmark: object = None
    totals: dict[str, Totals] = {}
    first_draws: dict[int, Count] = {}  # by the position of a weight change, the mixture's first draw under it
    done: dict[str, float] = {}  # by branch, how much of all its data this lane has been through
    beyond: tuple[Count, Count] = (0, 0)  # the samples of an unfinished turn that are delivered, and their check

    def parse_bookmark(self) -> Bookmark:
        """Its bookmark as a typed one, since it may have come through JSON."""
        return parse_cursor(Bookmark, self.bookmark) or START

    @property
    def dropped_tokens(self) -> int:
        return sum(totals.dropped_tokens for totals in self.totals.values())


class Content(msgspec.Struct, array_like=True):
    """A digest of the ids that a store gives its files' contents, and the Hub commit that held them."""

    kind: str
    digest: str
    commit: str
    sample: str = ""  # a digest of the first and last bytes of a few files
    are_hashes: bool = True  # or else some ids are versions, which a new upload of the same bytes changes
    times: tuple[str, str] | None = None  # if only some local files are sampled: of their last writes, and of all


class LastChange(msgspec.Struct, frozen=True):
    """The latest change of weights, recipe or batch size in this epoch."""

    position: Count
    shift: SignedCount = 0  # by which the position is ahead of the sequence that the lanes now make
    needs_cursors: bool = False  # whether the lanes can no longer be replayed from the start of the epoch
    digest: str = ""  # of the old cursors that the plan holds, on which all ranks must agree


class UlyssesStep(msgspec.Struct, frozen=True):
    """The step at the position, if DeepSpeed's sequence parallelism has trained on only some of its batches."""

    done: Count  # batches of each group of processes
    group_size: Annotated[int, msgspec.Meta(ge=1)]
    world_size: Count
    batch_size: Count


class State(msgspec.Struct, kw_only=True):
    epoch: Annotated[int, msgspec.Meta(ge=0)] = 0
    position: Count = 0
    step: Count = 0
    known: Count = 0  # ``ends`` is complete up to here; behind the position only after a seek
    plan: Plan = Plan()
    fingerprint: Fingerprint = {}
    contents: dict[str, Content] = {}
    reader_options: dict[str, dict[str, str]] = {}  # for each source that has some, those that decide its rows
    weights: Schedule | None = None  # of the mixture on the recipe's main line
    findings: dict[str, list[int]] = msgspec.field(default_factory=dict, name="facts")  # how the data is split
    ends: dict[int, Count] = {}  # the number of samples of each lane that has run dry
    dropped: dict[int, Count] = {}  # the tokens that each dry lane has dropped, if any
    cursors: dict[int, LaneCursor] = {}
    last_change: LastChange | None = None
    ulysses_step: UlyssesStep | None = None
    old_plan: OldPlan | None = None  # of a state of an old format, until a loader has taken it

    @property
    def lanes(self) -> int:
        return self.plan.lanes

    @property
    def turn_length(self) -> int:
        return self.plan.turn_length

    @property
    def shift(self) -> int:
        """A position less this is a place in the sequence that the lanes make."""
        return self.last_change.shift if self.last_change else 0

    def copy(self) -> "State":
        twin = msgspec.structs.replace(self)
        twin.findings = dict(self.findings)
        twin.ends = dict(self.ends)
        twin.dropped = dict(self.dropped)
        twin.cursors = dict(self.cursors)
        return twin

    def at_start(self, epoch: int) -> "State":
        """The same run at the start of an epoch. A plan that served to go on after a change is made anew."""
        plan = self.plan.without_tree() if self.last_change else self.plan
        start = msgspec.structs.replace(self, epoch=epoch, position=0, step=0, known=0, plan=plan)
        return msgspec.structs.replace(start, ends={}, dropped={}, cursors={}, last_change=None, ulysses_step=None)

    def lane_counts(self) -> dict[int, int]:
        """How many samples of each lane are known to lie before the position."""
        return self.lane_counts_at(self.known)

    def lane_counts_at(self, position: int) -> dict[int, int]:
        return samples_before(position - self.shift, range(self.lanes), self.turn_length, self.ends)

    def learn(self, cursors: Mapping[int, LaneCursor], counts: Mapping[int, int] | None = None) -> None:
        """Keep the later cursor of each lane, unless it lies beyond ``counts``."""
        for lane, cursor in cursors.items():
            known = self.cursors.get(lane)
            is_later = known is None or (cursor.count, cursor.beyond) > (known.count, known.beyond)
            if is_later and (counts is None or cursor.count <= counts.get(lane, -1)):
                self.cursors[lane] = cursor

    def end_lane(self, lane: int, samples: int, dropped_tokens: int) -> None:
        if dropped_tokens:
            self.dropped[lane] = dropped_tokens
        self.ends[lane] = samples

    def count_dropped_tokens(self) -> int:
        """Every rank knows those of the dry lanes, while another rank's cursors may be old."""
        in_cursors = {lane: cursor.dropped_tokens for lane, cursor in self.cursors.items()}
        return sum((in_cursors | self.dropped).values())

    def progress(self) -> dict[str, float]:
        """By branch, the share of its data that is delivered. Lanes whose cursors are old are taken to keep pace."""
        counted = self.shift + sum(cursor.count for cursor in self.cursors.values())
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
