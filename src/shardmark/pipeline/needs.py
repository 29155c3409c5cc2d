"""What a node and the planner tell each other before a run starts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from shardmark.order.layout import Shuffling

if TYPE_CHECKING:
    from shardmark.pipeline.node import AnyNode, Blocks

_GUESSED_ROW_BYTES = 1000


@dataclass(frozen=True)
class Needs:
    """What the nodes above a node need of it."""

    lanes: int  # that it is to run as, unless it has too little data for so many
    all_lanes: int
    run: int = 1
    branch: str = ""
    depth: int = 0  # how many nodes with a cursor lie above it in its branch
    shuffling: Shuffling | None = None  # of the nearest shuffle above
    feeds_shuffle: bool = False  # that shuffle takes its rows as they come
    feeds_samples: bool = True  # each of its rows becomes one sample, in this order
    needs_equal_lanes: bool = False  # a longer lane would do more than end later, as before a repeat
    needs_time: bool = False  # a shuffled concatenation merges its rows with others by their time
    is_sliced: bool = False  # by take or skip, whose rows must not depend on anything above them

    @property
    def name(self) -> str:
        return f"{self.branch}/{self.depth}"


class Size(NamedTuple):
    rows: float
    nbytes: float  # as text

    @classmethod
    def guess(cls, nbytes: float) -> "Size":
        return cls(nbytes / _GUESSED_ROW_BYTES, nbytes)

    def times(self, factor: float) -> "Size":
        return Size(self.rows * factor, self.nbytes * factor) if factor else Size(0, 0)

    def at_most(self, rows: int) -> "Size":
        if math.isinf(self.rows):
            return Size.guess(_GUESSED_ROW_BYTES * rows)
        return self.times(min(1, rows / max(1, self.rows)))


class Look(Protocol):
    """A look at the data, with which a node decides as how many lanes it can run."""

    lanes_are_pinned: bool

    def size(self, node: "AnyNode") -> Size:
        """An estimate of all that a node gives."""

    def is_small(self, node: "AnyNode") -> bool:
        """Whether all sources below a node are so small that every process can read them."""

    def count_lanes_with(self, least: Size, node: "AnyNode", lanes: int) -> int:
        """The largest divisor of ``lanes`` that leaves each lane at least these rows, or else bytes, of a node."""

    def try_out(self, node: "AnyNode") -> "Blocks[object]":
        """A node's first blocks, as one lane would get them."""
