"""What states of formats 1 and 2 hold in place of a plan. planning/migration.py makes a plan of it.

That takes the recipe, so a state carries these records from when it is parsed until a loader takes it.
"""

from typing import Literal

import msgspec

from shardmark.checkpoint.cursor import Count, Positive
from shardmark.order.draws import Schedule
from shardmark.order.layout import Shuffling


class OldNeeds(msgspec.Struct, frozen=True, array_like=True):
    """The fields of ``Needs`` that format 2 saved."""

    lanes: Positive
    all_lanes: Positive
    branch: str = ""
    depth: Count = 0
    shuffling: Shuffling | None = None
    feeds_shuffle: bool = False
    feeds_samples: bool = True
    needs_equal_lanes: bool = False
    needs_time: bool = False
    is_sliced: bool = False


class Link(msgspec.Struct, frozen=True, array_like=True):
    """A node that has a cursor. A "shuffle" is one that a change had removed from the recipe, and that still ran."""

    kind: Literal["stage", "shuffle", "repeat", "deal"]
    label: str = ""
    count: Count | None = None  # a repeat's times, or a deal's teams
    flag: bool = False  # a repeat came in during its first pass; a deal deals whole turns


class Chain(msgspec.Struct, frozen=True, array_like=True):
    """The links from a source or a combination upwards."""

    bottom: OldNeeds
    links: tuple[Link, ...]
    key: tuple[int | str, ...] | None = None  # after a change: what follows the epoch in the seeds of its rows


class OldBottom(msgspec.Struct, frozen=True):
    """All that a state says of the source or the combination at the bottom of a chain."""

    needs: OldNeeds
    turn_length: Positive = msgspec.field(name="run")
    lines: dict[str, list[str]]  # of the fingerprint, with branches named as if this were the main line
    exclusion: str
    teams: dict[str, Positive]
    spreads: dict[str, Positive]
    findings: dict[str, list[int]]


class OldPlan(msgspec.Struct, frozen=True):
    """These fields lie at the top of an old state. Their defaults are the values that format 1 had."""

    lanes: Positive = 1
    turn_length: Positive = msgspec.field(default=1, name="run")
    order: Literal[1, 2] = 1
    eras: list[tuple[Count, Schedule]] = []  # a mixture's weights, each from a position on
    teams: dict[str, Positive] = {}  # as how many lanes some nodes run
    spreads: dict[str, Positive] = {}  # how many open places of a source fit in memory
    chains: dict[str, Chain] = {}  # of the main line, and of each source of a mixture on it
    new_start: tuple[Count, str] | None = None  # the position of a change of recipe, and a digest of its cursors
