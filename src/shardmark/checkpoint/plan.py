"""The *plan*: all that a fresh start decides. It is saved with the state, and the engine only follows it.

Its tree has a record for each node that has a cursor. So saved cursors can be taken apart without the recipe that made
them, which is how a run goes on after a change. The order of the records' fields is part of the state format.
"""

import datetime
from collections.abc import Callable, Collection, Iterator
from enum import Enum
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from shardmark.checkpoint.cursor import Bookmark, Count, Positive
from shardmark.checkpoint.old_formats import OldBottom
from shardmark.order.draws import Schedule
from shardmark.order.layout import Shuffling
from shardmark.order.topology import short_turn

MAX_LANES = 1 << 20
Lanes = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]
Seed = Annotated[int, msgspec.Meta(ge=0)]
Key = tuple[int | str, ...]
"""What seeds are derived from: the names of the branches and the numbers of the passes above a node."""

_FileNumber = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
Ranges = tuple[tuple[_FileNumber, _FileNumber], ...]
"""A set of files, as the start and the stop of each stretch of their numbers."""


class Kind(Enum):
    """What a stage does to the rows of its input."""

    ONE_FOR_ONE = "one for one"  # each row gives one row, in the same order
    FILTERS = "filters"  # it leaves some rows out
    REORDERS = "reorders"  # every row comes once, in another order
    REGROUPS = "regroups"  # a row that it gives may be made of any number of rows, or of a part of one


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Consecutive(_Record, frozen=True):
    """A batched function lies above a source. So each place keeps its rows in file order, and marks them as its own."""

    rows: Positive  # of the function's batches; lanes that share a place take whole ones
    least_place: Count = 0  # in bytes, since each place ends in a short batch
    batches_to_mix: Positive = 1  # for a shuffle above the function to draw on enough places
    least_wait: Count = 0  # so many rows of a lane are too few for a delay to unbalance the epoch
    may_share: bool = True  # not under a filter, which could leave next to nothing of a lane's batch


class Batching(_Record, frozen=True):
    """How a batched function gets consecutive rows from a source that has several places."""

    most_rows_waiting: Count  # that may pass while a place fills its batch; 0 if places do not alternate
    batches_to_mix: Positive  # so many are mapped at a time, and their rows are given out in turns
    least_wait: Count = 0
    ends_rounds: bool = False  # with those go all rows that have waited for long, since a delay would show as drift


class SourcePlan(_Record, frozen=True, tag="source"):
    """How the files of a source are dealt to lanes and read."""

    branch: str  # its name in today's recipe
    data: tuple[str, ...]  # its lines of the fingerprint, without those of ``exclude=``
    files: _FileNumber
    exclusion: str
    shuffling: Shuffling | None  # of the nearest shuffle above it
    cuts: Positive = 1  # a lane's data is cut into at least so many places
    open_places: Positive = 1
    needs_equal_lanes: bool = False
    scatters: bool = False  # whether the rows of each piece are permuted
    window: Count = 0  # of a shuffle that takes the rows as they come
    is_fine: bool = False  # whether a shuffled concatenation needs small blocks of it
    extent: tuple[int, ...] = ()  # where ``skip`` and ``take`` begin and end, which it took reading to find
    held_out: Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)] = 0  # a digest of the rows that its holdouts pick
    added_since: Ranges = ()  # today's files that it was planned without
    reader: str = ""  # the ``kind`` of the reader that its cursors belong to; if empty, the source's own choice
    is_of_order_1: bool = False  # its cursors are of the first release's order, and can only become leftovers
    consecutive: Consecutive | None = None
    densities: tuple[Positive, ...] = ()  # of each file: its rows or tokens a byte, in proportion; empty if all alike
    shares_within_ranks: bool = False  # whether the lanes that share a place are, where possible, those of one rank
    row_bytes: Count = 0  # if the window of a shuffle above depends on it


class StagePlan(_Record, frozen=True, tag="stage"):
    """A stage's declarations, as ``Stage`` explains them."""

    input: "NodePlan"
    label: str
    kind: Kind
    cursor: str  # the name of its cursor's class
    most_rows_held: Count | None
    most_rows_in_one: Count | None
    calls_function: bool = False
    needs_file_order: bool = False
    precedes_formats: bool = False  # the block stages below it run only after the deal above it
    is_left_out: bool = False  # it does not run, and has no cursor
    skips_rows: bool = False
    takes_indices: bool = False
    is_of_first_epoch: bool = False  # its input has that epoch's random numbers in every epoch and pass
    batching: Batching | None = None
    window: Count = 0  # how many samples it holds at a time, if their size decides that; 0 means as its label says


class RepeatPlan(_Record, frozen=True, tag="repeat"):
    input: "NodePlan"
    times: Count | None
    precedes_formats: bool = False
    first_pass: Count = 0  # the one that was under way at a change


class DealPlan(_Record, frozen=True, tag="deal"):
    """Its input runs as fewer lanes, called teams. It deals single rows, or whole turns of this length."""

    input: "NodePlan"
    teams: Lanes
    turn_length: Positive | None = None


class CombinationPlan(_Record, frozen=True, tag="combination"):
    """An interleave or a concatenation."""

    inputs: "dict[str, NodePlan]"
    label: str
    turn_length: Positive
    is_shuffled: bool = False
    merges_by_time: bool = False
    restarts_inputs: bool = False
    seed: Seed = 0  # of its draws


class WeightChange(_Record, frozen=True):
    """Weights, and where they came in. Each lane of the mixture takes them up with its first draw that is not buffered.

    Finding that draw may take reading. Until it is in ``first_draws``, each lane notes its own in its cursor.
    """

    position: Count
    schedule: Schedule
    first_draws: tuple[Count, ...] = ()
    samples: tuple[int, ...] = ()  # of each lane at the position, for as long as ``first_draws`` is empty


class MixturePlan(_Record, frozen=True, tag="mixture"):
    """A ``mix``. A source that has been dropped stays among its inputs, and so keeps its place."""

    inputs: "dict[str, NodePlan]"
    weights: Annotated[tuple[WeightChange, ...], msgspec.Meta(min_length=1)]
    lanes: Lanes
    turn_length: Positive
    by_tokens: bool
    can_retire: bool  # whether some input ends
    is_main: bool  # only the mixture on a recipe's main line can get new weights
    drawn_before: Count = 0  # the samples or tokens of earlier recipes, from which a schedule counts on
    seed: Seed = 0  # of its draws


class OldLane(_Record, frozen=True):
    """A lane of an earlier plan, and where it stood in the rows of one of that plan's nodes."""

    node: Count  # which of the saved nodes that is
    number: Count
    lanes: Lanes
    key: Key
    passes: Count
    bookmark: Bookmark
    rows_after: Count  # further rows that were delivered, and that no check covers
    is_continued: bool  # as in ``Lane``
    is_of_earlier_pass: bool  # than some other lane had begun
    epoch: Count | None = None  # of its seeds, if that is not the one under way


class OldLanesPlan(_Record, frozen=True, tag="old lanes"):
    """The lanes of an earlier plan go on through the same stages, to their ends."""

    nodes: "Annotated[tuple[NodePlan, ...], msgspec.Meta(min_length=1)]"
    by_lane: tuple[tuple[OldLane, ...], ...]  # for each new lane, those that it reads one after another

    @property
    def lanes(self) -> list[OldLane]:
        return [old for own in self.by_lane for old in own]


class LeftoversPlan(_Record, frozen=True, tag="leftovers"):
    """The places of a source that the lanes of an earlier plan had not finished, dealt anew with any new files."""

    nodes: "tuple[NodePlan, ...]"
    lanes: tuple[OldLane, ...]
    reading: SourcePlan
    new_files: Ranges  # among the files of ``reading``


class ContinuedPlan(_Record, frozen=True, tag="continued"):
    """After a change, ``rest`` gives the rest of the pass that was under way. Later passes are ordinary ones."""

    rest: "NodePlan"
    ordinary: "NodePlan"


class UnreadPlan(_Record, frozen=True, tag="unread"):
    """A source of an old format's state that no recipe has had since. A migration completes it when it comes back."""

    branch: str
    saved: OldBottom


NodePlan: TypeAlias = (
    SourcePlan
    | StagePlan
    | RepeatPlan
    | DealPlan
    | CombinationPlan
    | MixturePlan
    | OldLanesPlan
    | LeftoversPlan
    | ContinuedPlan
    | UnreadPlan
)


class Seeds(msgspec.Struct, frozen=True, omit_defaults=True):
    """What steers a run. All three are the loader's, unless the program seeds something else as well."""

    loader: Seed = 0
    sampler: Seed = 0  # of a sampler's or an iterable's own generator
    functions: Seed = 0  # of the global generators, while the user's code runs
    are_settled: bool = True  # they are from the first loop on, which hears from the first rank and from a worker
    are_guessed: bool = False  # before that, on any other rank
    are_of_old_format: bool = False  # then they do not steer mixtures or bare shuffles


class Plan(msgspec.Struct, frozen=True):
    lanes: Lanes = 1
    turn_length: Positive = msgspec.field(default=1, name="run")
    seeds: Seeds = Seeds()
    tree: NodePlan | None = None  # of a recipe, from its first batch on
    began_at: Count = 0  # the position of the change that made the tree
    parked: dict[str, OldLanesPlan] = {}  # where the sources stood that such a change dropped from a mixture
    began_in_order_1: bool = False  # this epoch did, so some sources are read as then: see planning/order1/recipe.py
    # More than one if a single lane's samples would make a poorly mixed batch.
    turns_in_batch: Positive = msgspec.field(default=1, name="runs_in_batch")
    earlier_holdouts: tuple[NodePlan, ...] = ()  # the ``holdouts`` of an earlier tree, until the next one is made
    date: datetime.date | None = None  # on which the run began, if some stage writes today's date into its rows

    @property
    def batch_size(self) -> int:
        """The one that the turn length was chosen for."""
        return self.turn_length * self.turns_in_batch

    def with_batch_size(self, batch_size: int, lanes_in_batch: int) -> "Plan":
        turn_length = short_turn(batch_size, min(self.lanes, lanes_in_batch))
        return replace(self, turn_length=turn_length, turns_in_batch=batch_size // turn_length)

    @property
    def holdouts(self) -> tuple[NodePlan, ...]:
        """The records that say which rows ``take``, ``skip`` and ``train_test_split`` pick."""
        if self.tree is None:
            return self.earlier_holdouts
        tree = ordinary(self.tree)
        sources = (each for each in find(tree, SourcePlan) if each.extent or each.held_out)
        return (*sources, *(each for each in find(tree, StagePlan) if each.needs_file_order))

    def without_tree(self) -> "Plan":
        """For a fresh start of the same run, which holds out the same rows."""
        return Plan(self.lanes, self.batch_size, self.seeds, earlier_holdouts=self.holdouts, date=self.date)


P = TypeVar("P")


class Decisions(NamedTuple):
    """What the planner decided by looking at the data. All ranks must have the same."""

    teams: list[int]
    open_places: list[int]


def inputs_of(node: NodePlan) -> list[NodePlan]:
    match node:
        case StagePlan() | RepeatPlan() | DealPlan():
            return [node.input]
        case CombinationPlan() | MixturePlan():
            return list(node.inputs.values())
        case OldLanesPlan():
            return list(node.nodes)
        case LeftoversPlan():
            return [node.reading, *node.nodes]
        case ContinuedPlan():
            return [node.rest, node.ordinary]
    return []


def find(node: NodePlan | None, kind: type[P], ordinary: bool = False) -> Iterator[P]:
    """The records of a kind, from the top down. ``ordinary`` leaves out what only serves to go on after a change."""
    if isinstance(node, kind):
        yield node
    if ordinary and isinstance(node, ContinuedPlan):
        yield from find(node.ordinary, kind, ordinary)
    elif node is not None:
        for each in inputs_of(node):
            yield from find(each, kind, ordinary)


def rewritten(node: NodePlan, rewrite: Callable[[NodePlan], NodePlan]) -> NodePlan:
    """A tree in which each record has gone through a function, from the bottom up."""
    return rewrite(with_inputs(node, [rewritten(each, rewrite) for each in inputs_of(node)]))


def ordinary(tree: NodePlan) -> NodePlan:
    """The tree without the rest of any pass that was under way at a change."""
    return rewritten(tree, lambda node: node.ordinary if isinstance(node, ContinuedPlan) else node)


def with_inputs(node: NodePlan, inputs: list[NodePlan]) -> NodePlan:
    """A copy with other records in the places of those that ``inputs_of`` gives."""
    match node:
        case StagePlan() | RepeatPlan() | DealPlan():
            return replace(node, input=inputs[0])
        case CombinationPlan() | MixturePlan():
            return replace(node, inputs=dict(zip(node.inputs, inputs)))
        case OldLanesPlan():
            return replace(node, nodes=tuple(inputs))
        case LeftoversPlan():
            return replace(node, reading=inputs[0], nodes=tuple(inputs[1:]))
        case ContinuedPlan():
            return ContinuedPlan(*inputs)
    return node


def main_mixture(tree: NodePlan | None) -> MixturePlan | None:
    return next((each for each in find(tree, MixturePlan) if each.is_main), None)


def decisions(tree: NodePlan | None) -> Decisions:
    teams = [deal.teams for deal in find(tree, DealPlan, ordinary=True)]
    return Decisions(teams, [source.open_places for source in find(tree, SourcePlan, ordinary=True)])


def as_ranges(numbers: Collection[int]) -> Ranges:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    stops = sorted(number + 1 for number in numbers if number + 1 not in numbers)
    return tuple(zip(starts, stops))


def numbers_in(ranges: Ranges) -> frozenset[int]:
    return frozenset(number for start, stop in ranges for number in range(start, stop))
