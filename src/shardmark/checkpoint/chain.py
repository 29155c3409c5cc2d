"""How each branch of a recipe was arranged when its cursors were made. With this, they can be read without the recipe.

The fields' order is part of the state format.
"""

from typing import Annotated, Literal, NamedTuple

import msgspec

from shardmark.checkpoint.cursor import Count

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Shuffling(NamedTuple):
    """The arguments of ``shuffle``."""

    seed: Annotated[int, msgspec.Meta(ge=0)]
    buffer_size: Positive
    spread: Positive | None


class Above(msgspec.Struct, frozen=True, array_like=True):
    """What a node must know of the nodes above it."""

    lanes: Positive  # that it is to run as, unless it needs fewer
    all_lanes: Positive
    branch: str = ""
    depth: Count = 0  # within the branch
    shuffling: Shuffling | None = None
    feeds_shuffle: bool = False  # that shuffle takes its rows as they come
    feeds_samples: bool = True  # each of its rows becomes one sample, in this order
    needs_equal_lanes: bool = False
    needs_progress: bool = False
    is_sliced: bool = False  # by take or skip, whose rows must not depend on anything above them

    @property
    def name(self) -> str:
        return f"{self.branch}/{self.depth}"


class Link(msgspec.Struct, frozen=True, array_like=True):
    """A node that has a cursor. A "stage" is the recipe's next one, and the others are made from the link alone."""

    kind: Literal["stage", "shuffle", "repeat", "deal"]
    label: str = ""  # of a stage or a shuffle
    count: Count | None = None  # a repeat's times, or a deal's teams
    flag: bool = False  # a repeat came in during its first pass; a deal deals whole runs


class Chain(msgspec.Struct, frozen=True, array_like=True):
    """The links from a source or a mixture upwards. ``bottom`` says how that is read."""

    bottom: Above
    links: tuple[Link, ...]
    key: tuple[int | str, ...] | None = None  # after a change: what follows the epoch in the seeds of its rows


class NewStart(msgspec.Struct, frozen=True, array_like=True):
    """Where a run went on under another recipe. No lane can be replayed from before it."""

    position: Count
    digest: str  # of the lanes' cursors there
