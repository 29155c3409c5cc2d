"""The one protocol of sources and stages. A recipe is a tree of such nodes, and each lane opens that tree anew.

``node.open(lane, cursor)`` yields blocks, each with the cursor after it. Opened at that cursor, the node yields the
rows that follow. None is the start. Nodes do not change while they run, so all lanes can share them.

A node also declares what it is. Planning, changing, ``with_length`` and ``explain`` ask only these declarations, and
never for a node's class or its label.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.plan import Kind, NodePlan
from shardmark.checkpoint.state import Fingerprint, State
from shardmark.order.draws import Schedule
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import FaultPolicy, Gauge, Lane
from shardmark.pipeline.needs import Counting, Look, Needs, Size
from shardmark.pipeline.stream import TICKS, RowStream
from shardmark.pipeline.tokens import Tokens
from shardmark.timing import Timed

C = TypeVar("C")
Blocks = Iterator[tuple[Block, C]]


class Node(ABC, Generic[C]):
    """A source or a stage, whose cursors are of type ``C``."""

    cursor_type: Any  # ``C`` again, for validation
    policy: FaultPolicy
    label = ""
    declared_features: Mapping[str, Any] | None = None  # those of the stream of datasets that ends with this node
    endless = False

    kind = Kind.REORDERS
    """What it does to the rows of its inputs."""
    skips_rows = False
    """Whether it may leave out bad rows, beyond what its kind says."""
    needs_file_order = False
    """Whether it counts its input's rows from the first, as ``take`` does. Nothing below it can then change."""
    holds_rows_out = False
    """Whether the rows that it leaves out may be a validation set, so that no later change may pick others."""
    has_cursor = True
    """Whether it has a cursor of its own, and so a record in the plan."""
    runs_as_team = False
    """Whether it does better on the rows of a team as a whole, and so comes before they are dealt to lanes."""
    tells_time = False
    """Whether ``time_of`` says how far it is. A shuffled concatenation needs that of all nodes below it."""
    has_long_blocks = False
    """Whether one of its blocks can take up so much of a pass that the time of a row within it matters."""
    passes: int | None = None
    """The number of passes that it makes over its input, if it repeats that."""
    makes_batches = False
    """Whether its rows are tensors that are ready for a model, which a trainer must not prepare again."""
    tokens_a_row: int | None = None
    """The length of its rows, if it makes them all of one length."""
    restarts_positions = False
    """Whether its rows have ``position_ids`` that begin at 0 with each document."""
    marks_boundaries = False
    """Whether a batch of its rows is to get all else that keeps those documents apart in a model."""
    mixes_rows = False
    """Whether its order is meant to be a random one, and not that of the files."""
    keeps_neighbours = False
    """Whether rows that follow each other in an input still do so in its output, but for those that it leaves out."""
    gives_rows_once = False
    """Whether an input row comes out at most once, whichever others there are. ``skip`` can then go by origin."""
    touches_values = True
    """Whether it may work on the values in its input's columns, or show those to a function or a formatter."""
    repeats_rows = False
    """Whether it reads an input more than once. A validation set cannot be split off after that."""
    remedy = ""
    """What users can do if it makes several processes read the same large data."""

    # Running

    @abstractmethod
    def open(self, lane: Lane, cursor: C | None) -> Blocks[C]:
        """Open the inputs at once, so that they start to read ahead, and return the lazy blocks."""

    def resume(self, lane: Lane, saved: object) -> Blocks[object]:
        """As ``open``, for a cursor that may have come through JSON."""
        blocks = self.open(lane, parse_cursor(self.cursor_type, saved))
        return Timed(blocks, name) if (name := self.name_in_profile) else blocks

    def stream(self, lane: Lane, bookmark: Bookmark = START) -> RowStream:
        lane = replace(lane, gauge=Gauge())
        rows = RowStream(self.resume(lane, bookmark.cursor), self.policy, bookmark, self.calls_functions(), lane.gauge)
        if lane.needs_time and any(node.has_long_blocks for _, node in self.nodes()):
            rows.time_of = self.time_of
        return rows

    def input_cursors(self, cursor: C) -> list[tuple["AnyNode", object]]:
        """The inputs' cursors within this node's."""
        return []

    def validate(self, saved: object) -> None:
        """Raise unless a saved cursor, and all those within it, are well formed."""
        cursor: C | None = parse_cursor(self.cursor_type, saved)
        for node, inner in [] if cursor is None else self.input_cursors(cursor):
            node.validate(inner)

    def time_of(self, saved: object) -> float:
        """A shuffled source gives each row a time from 0 to 1. This is the time that a cursor has reached."""
        cursor: C | None = parse_cursor(self.cursor_type, saved)
        inner = [] if cursor is None else self.input_cursors(cursor)
        return max((node.time_of(each) for node, each in inner), default=0.0)

    def time_at(self, bookmark: Bookmark) -> float:
        return bookmark.time / TICKS or self.time_of(bookmark.cursor)

    # The tree

    def inputs(self) -> dict[str, "AnyNode"]:
        """By the name of their branch; a stage's one input is named ""."""
        return {}

    def with_inputs(self, inputs: dict[str, "AnyNode"]) -> "AnyNode":
        """A copy that reads from other nodes."""
        return copy.copy(self)

    def with_seed(self, seed: int) -> "AnyNode":
        """A copy in which the loader's seed steers every random order that has no seed of its own."""
        inputs = {name: node.with_seed(seed) for name, node in self.inputs().items()}
        return self.with_inputs(inputs) if inputs else self

    def nodes(self, name: str = "") -> Iterator[tuple[str, "AnyNode"]]:
        """This node and all below it, each with the name of its branch."""
        yield name, self
        for label, node in self.inputs().items():
            yield from node.nodes(branch_name(name, label))

    def main_line(self) -> Iterator["AnyNode"]:
        """This node and those below it, down to a source or to a node with several inputs."""
        yield self
        if parent := self.inputs().get(""):
            yield from parent.main_line()

    def find(self, kind: type["N"]) -> list["N"]:
        """The nodes of a class, from this one down."""
        return [node for _, node in self.nodes() if isinstance(node, kind)]

    # Declarations

    def fingerprint(self) -> Fingerprint:
        """Everything about this node and those below it that decides the order."""
        raise NotImplementedError  # only the nodes of a recipe have a fingerprint, and not those that a plan adds

    @property
    def keeps_count(self) -> bool:
        """Whether it gives as many rows as its inputs do."""
        return False

    @property
    def passes_order_on(self) -> bool:
        """Whether it gives each row for one, and so keeps the order even if its input's rows are dealt to lanes."""
        return False

    def count_rows(self, input_rows: int) -> int | None:
        """Given those of all its inputs. None if only a pass over the data can tell."""
        return input_rows if self.keeps_count else None

    def calls_functions(self) -> bool:
        """Whether its rows depend on a function of the user's, which may have been edited since a state was saved."""
        return any(node.calls_functions() for node in self.inputs().values())

    @property
    def lets_code_pick_rows(self) -> bool:
        """Whether code of the user's decides which rows this node gives, so that it could split the data by rank."""
        return False

    @property
    def reads_date(self) -> bool:
        """Whether its rows hold today's date. The plan then fixes a day, which it gets as ``Lane.date``."""
        return False

    def reshuffles(self) -> bool:
        """Whether its order is meant to be another in each epoch."""
        return any(node.reshuffles() for node in self.inputs().values())

    def runs_user_code(self) -> bool:
        """Whether opening it runs a function or a generator of the user's, which may remember what it has seen."""
        return self.calls_functions() or any(node.runs_user_code() for node in self.inputs().values())

    @property
    def tokens(self) -> Tokens | None:
        """What it knows of the ``input_ids`` of its rows, if it makes those itself."""
        return None

    def all_tokens(self) -> list[Tokens]:
        """The same of this node and all below it."""
        return [node.tokens for _, node in self.nodes() if node.tokens]

    @property
    def features(self) -> Mapping[str, Any] | None:
        """The types of its columns, or None if only running it would tell."""
        return self.declared_features or self.derive_features()

    def derive_features(self) -> Mapping[str, Any] | None:
        """The same, from those of its inputs."""
        return None

    def mixture_weights(self) -> Schedule | None:
        """Those of the mixture on its main line, which a resume may change."""
        return None

    def limited(self, skip: int, take: int | None) -> "AnyNode | None":
        """A node that gives only these of its rows, by moving the limit down to the files. None if it cannot."""
        return None

    # Planning

    def simplified(self) -> "AnyNode":
        """The tree that is planned in place of this one. No look at the data may change its shape."""
        return self.with_inputs({name: node.simplified() for name, node in self.inputs().items()})

    def without_counting(self, counting: Counting) -> "AnyNode":
        """The simplified tree, in which the stages that count rows go by the rows' origins wherever they can."""
        return self.with_inputs({name: node.without_counting(counting) for name, node in self.inputs().items()})

    def with_sources(self, sources: Mapping[str, "AnyNode"], name: str = "") -> "AnyNode":
        """A copy that reads from other sources, which are given by branch."""
        inputs = {label: node.with_sources(sources, branch_name(name, label)) for label, node in self.inputs().items()}
        return self.with_inputs(inputs) if inputs else sources[name]

    def is_needless(self, needs: Needs) -> bool:
        """Whether it can be left out, given what is needed of it."""
        return False

    def input_needs(self, needs: Needs) -> Needs:
        """What it needs of its inputs, given what is needed of it."""
        return needs.regrouped()

    def estimate(self, inputs: Size) -> Size:
        """About how much it gives, from how much its inputs do. It had better err on the low side."""
        return inputs

    def count_teams(self, look: Look, needs: Needs) -> int:
        """As how many lanes it can run and still be fair, and lose next to nothing: a divisor of ``needs.lanes``."""
        return needs.lanes

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> NodePlan:
        """Its record in the plan, given those of its inputs."""
        raise NotImplementedError  # only the nodes of a recipe are planned

    def fits(self, plan: NodePlan) -> bool:
        """Whether a saved record is of the kind that ``plan`` makes."""
        return False

    def following(self, plan: Any, inputs: dict[str, "AnyNode"]) -> "AnyNode":
        """The node that runs, given the record that ``plan`` made and the inputs that run."""
        return self.with_inputs(inputs)

    # Reports

    def describe(self) -> list[str]:
        """For a ``repr``: the steps up to this one. It looks at no file."""
        return [self.label]

    @property
    def name_in_profile(self) -> str:
        """What ``profile`` calls the time that it takes. Without a name, that counts for the node above."""
        return self.label.partition("(")[0]

    def explained(self) -> Mapping[str, str]:
        """What ``explain`` says of it beyond its label, by heading."""
        return {}

    def shared_memory(self) -> Mapping[object, int]:
        """The bytes of each large object that it needs once on a rank."""
        return {}

    def count_input_lanes(self, lanes: int) -> int:
        """As how many lanes its inputs run, if it runs as so many."""
        return lanes

    def row_bytes(self, input_row_bytes: float) -> float:
        """About the size of its rows in memory, given that of its input's."""
        return input_row_bytes

    def held_bytes(self, input_row_bytes: float) -> float:
        """About how much one lane of it holds while others run, given the size of its input's rows."""
        return 0

    def warning_at_start(self) -> str | None:
        return None

    def warning_if_repeated(self, processes: int, is_endless: bool) -> str | None:
        """Given the number of processes that read the lanes of all ranks, and whether the whole recipe is endless."""
        return None

    def warning_at_end(self, state: State) -> str | None:
        """Given the state at the end of an epoch."""
        return None


AnyNode = Node[Any]
N = TypeVar("N", bound=AnyNode)
