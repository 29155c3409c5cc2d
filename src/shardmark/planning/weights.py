"""New weights for the main mixture, under stages that go on with all that they have buffered.

The mixture's plan lists each change. A lane of the mixture takes a change up with its first draw that no later stage
has taken, and all earlier draws stay as they were. So no row is lost or repeated, from whichever cursor it resumes.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace as with_fields
from functools import partial

from msgspec.structs import replace

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.plan import (
    Kind,
    MixturePlan,
    NodePlan,
    RepeatPlan,
    StagePlan,
    WeightChange,
    main_mixture,
    rewritten,
)
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.order.draws import drawn_from
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import Lane, LaneWeights
from shardmark.pipeline.node import AnyNode
from shardmark.planning.in_use import cursors_in_use
from shardmark.planning.shapes import RecipePlan, never_ends, of_recipe, shape_of
from shardmark.planning.spots import Level, draw_cursor
from shardmark.planning.trials import unnoticed

FirstDraws = dict[int, int]
"""Of one lane of the mixture, by the position of the change."""


def with_main_mixture(tree: NodePlan, **fields: object) -> NodePlan:
    """After an earlier change, a tree may hold the mixture twice."""
    return rewritten(
        tree, lambda node: replace(node, **fields) if isinstance(node, MixturePlan) and node.is_main else node
    )


def noted_first_draws(state: State, mixture: MixturePlan | None) -> dict[int, FirstDraws]:
    """By the lane of the mixture, which is a team if its rows are dealt out."""
    if mixture is None:
        return {}
    noted: dict[int, FirstDraws] = {}
    for lane, cursor in sorted(state.cursors.items()):
        noted[lane % mixture.lanes] = cursor.first_draws | noted.get(lane % mixture.lanes, {})
    return noted


def with_noted_draws(state: State, tree: NodePlan) -> NodePlan:
    """The tree, with the first draws of each change that all lanes have noted."""
    mixture = main_mixture(tree)
    if mixture is None:
        return tree
    noted, changes = noted_first_draws(state, mixture), list(mixture.weights)
    for number, change in enumerate(changes):
        draws = [noted.get(lane, {}).get(change.position, -1) for lane in range(mixture.lanes)]
        if change.samples and -1 not in draws:
            changes[number] = replace(change, first_draws=tuple(draws), samples=())
    return with_main_mixture(tree, weights=tuple(changes))


def stages_above(tree: NodePlan) -> list[RecipePlan]:
    """Those above the main mixture."""
    stages: list[RecipePlan] = []
    while isinstance(node := of_recipe(tree), StagePlan | RepeatPlan):
        stages.append(node)
        tree = node.input
    return stages


def buffers_draws(tree: NodePlan) -> bool:
    """Whether the stages above the main mixture hold rows, so that its draws cannot be told from the samples."""
    return any(isinstance(node, StagePlan) and node.kind is not Kind.ONE_FOR_ONE for node in stages_above(tree))


class Reweighting:
    """From a saved ``tree`` to the weights and sources of the mixture in ``outline``, which is of today's recipe.

    ``level`` is the mixture's if the lanes' spots in it are exact, and otherwise None.
    """

    def __init__(self, state: State, tree: NodePlan, outline: NodePlan, level: Level | None) -> None:
        old, new = main_mixture(tree), main_mixture(outline)
        assert old and new
        self._state = state
        self._tree = tree
        self._old = old
        self._new = new
        self._level = level
        self._history = _weights_in_use(state, tree, old)
        self.added = new.inputs.keys() - old.inputs.keys()
        self.dropped = {name for change in self._history for name in drawn_from(change.schedule)} - new.inputs.keys()

    def is_possible(self) -> bool:
        old, new = self._old, self._new
        shared = old.inputs.keys() & new.inputs.keys()
        if any(shape_of(old.inputs[name]) != shape_of(new.inputs[name]) for name in shared):
            return False
        if self.added & self._state.plan.parked.keys():
            return False
        can_retire = old.can_retire or new.can_retire
        if can_retire and any(isinstance(node, RepeatPlan) for node in stages_above(self._tree)):
            return False  # it counts its draws anew in each pass
        if drawn_from(new.weights[0].schedule) - drawn_from(old.weights[-1].schedule) and not never_ends(old):
            return False  # a lane that has ended would never read its share of the new source
        return not self.dropped or not (self._level is None or old.by_tokens or can_retire)

    def apply(self, added_inputs: Mapping[str, NodePlan]) -> NodePlan:
        position, schedule = self._state.position, self._new.weights[0].schedule
        if self._level:
            first_draws = {spot.number: draw_cursor(spot).draws + spot.rows for spot in self._level.spots}
            change = WeightChange(position, schedule, tuple(draws for _, draws in sorted(first_draws.items())))
        else:
            change = WeightChange(position, schedule, samples=tuple(self._state.lane_counts().values()))
        first, *later = self._history
        weights = (first, *(each for each in later if each.position < position), change)
        can_retire = self._old.can_retire or self._new.can_retire

        def update(node: NodePlan) -> NodePlan:
            if not isinstance(node, MixturePlan) or not node.is_main:
                return node
            return replace(node, inputs={**node.inputs, **added_inputs}, weights=weights, can_retire=can_retire)

        return rewritten(self._tree, update)


def _weights_in_use(state: State, tree: NodePlan, mixture: MixturePlan) -> list[WeightChange]:
    """Without those that all cursors have passed, and those that the next weights replace before any draw."""
    if len(mixture.weights) == 1:
        return list(mixture.weights)
    in_mixture = (spot for spot in cursors_in_use(state, tree) if isinstance(spot.node, MixturePlan))
    draws = [(spot.number, draw_cursor(spot).draws) for spot in in_mixture if main_mixture(spot.node) is spot.node]
    kept = [mixture.weights[0]]
    for change in mixture.weights[1:]:
        if change.first_draws and all(count >= change.first_draws[lane] for lane, count in draws):
            kept = []
        elif change.first_draws and len(kept) > 1 and change.first_draws == kept[-1].first_draws:
            kept.pop()
        kept.append(change)
    return kept


def needs_cursors_of_teams(state: State) -> bool:
    """Whether ``find_first_draws`` needs the cursors of other lanes than those that it is asked about."""
    mixture = main_mixture(state.plan.tree)
    return bool(mixture and mixture.lanes < state.lanes and any(change.samples for change in mixture.weights))


def check_can_replay(state: State) -> None:
    """Refuse a position from which the state no longer knows how to go on."""
    change, mixture = state.last_change, main_mixture(state.plan.tree)
    needs_cursors = bool(change and change.needs_cursors) or bool(mixture and mixture.weights[0].position)
    if needs_cursors and len(state.cursors) < state.lanes:
        raise ValueError("The run has changed in this epoch, so it cannot be replayed: load an earlier checkpoint.")


def find_first_draws(state: State, root: AnyNode, lanes: Iterable[Lane]) -> dict[int, FirstDraws]:
    """For each of these lanes, the first draws that the plan lacks. Those that no cursor has are found by reading."""
    mixture = main_mixture(state.plan.tree)
    pending = [change for change in mixture.weights[1:] if not change.first_draws] if mixture else []
    if not mixture or not pending:
        return {}
    noted, found = noted_first_draws(state, mixture), {}
    for lane in lanes:
        team = lane.index % mixture.lanes
        draws = noted.setdefault(team, {})
        for change in (each for each in pending if each.position not in draws):
            members = range(team, state.lanes, mixture.lanes)
            probe = with_fields(lane, neighbours=members, scope=(change.position,), weights=LaneWeights(dict(draws)))
            draws[change.position] = unnoticed(root, partial(_count_draws_on_trial, state, probe, change), root)
        found[lane.index] = {change.position: draws[change.position] for change in pending}
    return found


def _count_draws_on_trial(state: State, probe: Lane, change: WeightChange, root: AnyNode) -> int:
    with closing(ProcessContext(probe.neighbours, probe.context.origins)) as context:
        return _count_draws_taken(state, root, with_fields(probe, context=context), change)


def _count_draws_taken(state: State, root: AnyNode, probe: Lane, change: WeightChange) -> int:
    """Run the lanes that share the mixture's draws up to their next samples after the change, under the old weights."""
    require(len(change.samples) == state.lanes, "its weights do not fit its lanes")
    streams = []
    for member in probe.neighbours:
        cursor = state.cursors.get(member) or LaneCursor()
        behind = change.samples[member] - cursor.count
        require(behind >= 0, "a cursor has passed a change of weights without noting it")
        if behind or cursor.bookmark is not None or state.plan.began_at:  # or else it has drawn nothing
            bookmark = cursor.parse_bookmark()
            streams.append((root.stream(with_fields(probe, index=member, done={}), bookmark), behind))
    for stream, behind in streams:
        stream.pass_over(behind)
        stream.take_skips()
    return probe.weights.draws
