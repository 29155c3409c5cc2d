"""Finds out whether a state of format 2 is in an order in which the lanes decided the rows. Then it must migrate."""

from collections.abc import Hashable, Iterator
from dataclasses import replace as with_fields

from msgspec.structs import replace

from shardmark.checkpoint.plan import DealPlan, NodePlan, RepeatPlan, SourcePlan, StagePlan, find, main_mixture
from shardmark.checkpoint.state import State
from shardmark.errors import warn
from shardmark.planning import weights
from shardmark.planning.order1.alone import own_top_level
from shardmark.planning.planner import Planner
from shardmark.planning.shapes import lanes_of_nodes
from shardmark.planning.spots import Level, Notes, levels_below, undealt
from shardmark.sources.in_order import InOrder

_ENDLESS = "repeat(None)"
_LEAST_SEQUENCES = 50  # a lane that has fewer drops over 1% on average, of which that release warned
_MOST_UNEVEN = 2


def with_retiring_sources(saved: State, fresh: State) -> State:
    """A mixture used to put an endless repeat on a source that had its own. This is the state as if it had not."""
    lines = dict(saved.fingerprint)
    for name, todays in fresh.fingerprint.items():
        has_own_passes = any(line.startswith("repeat(") for line in todays)
        if saved.old_plan and name and has_own_passes and lines.get(name) == [*todays, _ENDLESS]:
            lines[name] = todays
    return replace(saved, fingerprint=lines)


def warn_of_marked_padding(saved: State) -> None:
    packs = (line for lines in saved.fingerprint.values() for line in lines if line.startswith("pack("))
    if any(", whole" in line and "labels" not in line and "shift" not in line for line in packs):
        warn('pack(mode="whole") now marks its padding, so its batches have labels from here on. Their order stays.')


class Faults:
    """Compares the plan of a state that has just been read from format 2 with today's for the same lanes."""

    def __init__(self, state: State, planner: Planner) -> None:
        assert state.plan.tree
        self._state, self._tree = state, state.plan.tree
        self._without_skip = {branch for branch, source in planner.builder.sources if source.before_skips}
        # The rules that only guess were the same then, so they are left out, as they are if the lanes are pinned.
        self._planner = Planner(planner.builder, planner.cluster._replace(lanes_are_pinned=True))
        todays = self._planner.plan(state.lanes, state.turn_length, keeps_file_order=False)
        self._todays = {_identity(node): (node, lanes) for node, lanes in lanes_of_nodes(todays, state.lanes)}
        self._in_teams = {_identity(_cause_of(deal)) for deal in find(todays, DealPlan)}
        self._faulty = [node for node, lanes in lanes_of_nodes(self._tree, state.lanes) if self._is_faulty(node, lanes)]

    def __bool__(self) -> bool:
        return bool(self._faulty)

    @property
    def moves_a_holdout(self) -> bool:
        return any(_is_slice(stage) and self._has_fault(stage) for stage in find(self._tree, StagePlan))

    def levels(self) -> list[Level]:
        """Those from which a new plan can go on: of the sources, and of stages that counted rows rightly."""
        mixture = main_mixture(self._tree)
        passes = {name: totals.passes for name, totals in self._state.totals().items()}
        notes = Notes(weights.noted_first_draws(self._state, mixture), passes)
        return list(self._bottoms(own_top_level(self._state, self._tree), notes))

    def _is_faulty(self, node: NodePlan, lanes: int) -> bool:
        today, todays_lanes = self._todays.get(_identity(node), (None, lanes))
        if _is_slice(node):
            return lanes > 1 or (today is None and bool(self._without_skip.intersection(_branches(node))))
        if isinstance(node, SourcePlan) and isinstance(today, SourcePlan):
            parted_neighbours = today.consecutive and (lanes > 1 or node.shuffling)
            was_mixed_too_early = node.shuffling and not today.shuffling and node.data == today.data
            return bool(parted_neighbours or was_mixed_too_early) or self._has_uneven_lanes(node, today, lanes)
        if isinstance(today, StagePlan) and today.takes_indices and not today.needs_file_order:
            return lanes > 1 or any(source.shuffling for source in find(node, SourcePlan))
        if isinstance(today, StagePlan) and today.needs_file_order:
            return lanes > 1
        if todays_lanes >= lanes or _identity(node) not in self._in_teams:
            return False
        if isinstance(today, StagePlan) and today.label.startswith("pack("):
            return self._count_sequences(today.label) < _LEAST_SEQUENCES * lanes
        return True

    def _has_uneven_lanes(self, old: SourcePlan, today: SourcePlan, lanes: int) -> bool:
        """Whether the files' weights, which it lacked, show that some lanes had far more samples than others."""
        if not today.densities or lanes == 1 or old.data != today.data:
            return False
        source = dict(reversed(self._planner.builder.sources))[today.branch]
        reading = InOrder(source, old, 0)
        layout = reading.layout(with_fields(self._planner.builder.lane, count=lanes))
        loads = [
            sum(reading.weigh(place) * today.densities[place.span.file] for place in layout.places(lane))
            for lane in range(lanes)
        ]
        return max(loads) > _MOST_UNEVEN * min(loads)

    def _count_sequences(self, label: str) -> float:
        nodes = (node for _, node in self._planner.builder.root.nodes() if node.label == label)
        enough = _LEAST_SEQUENCES * self._state.lanes
        return min(self._planner.look.measure_rows(node, enough) for node in nodes if not node.endless)

    def _has_fault(self, node: NodePlan) -> bool:
        return any(each is faulty for each, _ in lanes_of_nodes(node, 1) for faulty in self._faulty)

    def _bottoms(self, level: Level, notes: Notes) -> Iterator[Level]:
        level = undealt(level)
        node = level.node
        if isinstance(node, StagePlan) and node.needs_file_order and self._has_fault(node):
            stage = replace(node, needs_file_order=False)
            spots = [with_fields(spot, node=stage) for spot in level.spots]
            if node.is_of_first_epoch:
                spots = [with_fields(spot, key=(), passes=0, epoch=0) for spot in spots]
            level = Level(stage, spots, level.passes)
        below = levels_below(level, notes)
        if not below:
            yield level
        for each in below.values():
            yield from self._bottoms(each, notes)


def _is_slice(node: NodePlan) -> bool:
    return isinstance(node, StagePlan) and node.label.startswith(("take(", "skip("))


def _cause_of(deal: DealPlan) -> NodePlan:
    """The node that asked for teams. Shuffles and repeats above it only run along."""
    node = deal.input
    while isinstance(node, StagePlan | RepeatPlan) and node.precedes_formats:
        node = node.input
    return node


def _branches(node: NodePlan) -> tuple[str, ...]:
    return tuple(source.branch for source in find(node, SourcePlan))


def _identity(node: NodePlan) -> Hashable:
    """It is equal for the records of one node in two plans, even if one has lost a ``skip`` below it."""
    stages_below = sum(not _is_slice(stage) for stage in find(node, StagePlan))
    return type(node), getattr(node, "label", ""), _branches(node), stages_below


def has_read_other_members(saved: State, planner: Planner) -> bool:
    """Format 2 read all of a zip archive for each member that was asked for. No cursor of that is of any use."""
    assert saved.old_plan
    locations = (each for _, source in planner.builder.sources for each in source.described.listing.locations)
    if not any(each.codec == "part" and each.chain.startswith("zip://") for each in locations):
        return False
    if saved.position:
        warn(
            "The state was saved by a release that could read other members of an archive than those that you named, "
            f"a test split among them. The epoch starts again, and up to {saved.position:,} samples come twice."
        )
    return True
