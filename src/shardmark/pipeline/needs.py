"""What a node and the planner tell each other before a run starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from shardmark.order.layout import Shuffling
from shardmark.order.topology import LANES_PER_RANK

if TYPE_CHECKING:
    from shardmark.pipeline.node import AnyNode
    from shardmark.pipeline.stream import RowStream

T = TypeVar("T")

_GUESSED_ROW_BYTES = 1000


@dataclass(frozen=True)
class Needs:
    """What the nodes above a node need of it."""

    lanes: int  # that it is to run as, unless it has too little data for so many
    all_lanes: int
    turn_length: int = 1
    branch: str = ""
    depth: int = 0  # how many nodes with a cursor lie above it in its branch
    shuffling: Shuffling | None = None  # of the nearest shuffle above
    feeds_shuffle: bool = False  # that shuffle takes its rows as they come
    least_places: int = 0  # that it wants a lane to read at once
    feeds_samples: bool = True  # each of its rows becomes one sample, in this order
    needs_equal_lanes: bool = False  # a longer lane would do more than end later, as before a repeat
    needs_time: bool = False  # a shuffled concatenation merges its rows with others by their time
    is_sliced: bool = False  # by a stage that counts rows, such as take; see ``in_one_piece``
    needs_file_order: bool = False  # nothing above changes the order, so users see whether it is that of the files
    batch_rows: int = 0  # a batched function above needs so many consecutive rows at a time
    filter: "AnyNode | None" = None  # the last one on the way to that function
    is_filtered: bool = False  # anywhere above
    counts_tokens: bool = False  # the samples are made of so many tokens, and not of one row each

    @property
    def name(self) -> str:
        return f"{self.branch}/{self.depth}"

    @property
    def lanes_it_stands_for(self) -> int:
        """Of a rank's lanes. A team, or one of very few lanes, may use the memory of so many and must mix as well."""
        return min(LANES_PER_RANK, max(self.all_lanes, LANES_PER_RANK) // self.lanes)

    def in_one_piece(self) -> "Needs":
        """For the input of a stage that counts rows. Nothing above it, nor the number of lanes, may change those."""
        return Needs(self.lanes, self.lanes, 1, self.branch, self.depth, feeds_samples=False, is_sliced=True)

    def regrouped(self) -> "Needs":
        """What is left of them below a node that neither keeps its input's rows nor their order."""
        return replace(
            self, feeds_shuffle=False, feeds_samples=False, needs_file_order=False, batch_rows=0, filter=None
        )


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

    def count_units(self, node: "AnyNode") -> int:
        """How many parts the sources below a node have that can be read apart, such as row groups."""

    def count_files(self, node: "AnyNode") -> int:
        """Those of the source below a node that has the fewest. A generator's shards count as files."""

    def count_teams(self, node: "AnyNode", needs: Needs) -> int:
        """The same as the node's own method, for a source too."""

    def try_out(self, node: "AnyNode", read: "Callable[[RowStream], T]") -> "T":
        """What ``read`` makes of a node's rows, as one lane would get them. No function of the user's notices it."""

    def measure_rows(self, node: "AnyNode", enough: float) -> float:
        """About how many rows a node gives, by a trial on some from all over the data. It may stop at ``enough``."""

    def share_kept(self, node: "AnyNode | None") -> float:
        """About how many rows a filter gives for each of its sources', by such a trial. It is 1 without a filter."""

    def count_bytes(self, node: "AnyNode") -> float:
        """What a node gives by the files' sizes alone, or 0 if they do not tell."""


class Counting(Protocol):
    """Counts rows once before a run, so that a stage which counts rows need not run in one piece."""

    seed: int  # on which random functions depend

    def hold_out(self, first_rows: "AnyNode") -> "dict[str, AnyNode] | None":
        """By branch, the node's sources without the rows that it gives. None if those cannot be told by origin."""

    def number_rows(self, source: "AnyNode") -> Callable[[list[int]], list[int]] | None:
        """A function from rows' codes to their numbers in file order. None if counting would take too long."""
