"""Makes a plan of what a state of format 2 saved in its place. Nothing else reads a label for its meaning.

The values here are those of the release that wrote such states, and must not follow later changes of the stages.
"""

import re
from dataclasses import dataclass
from dataclasses import replace as with_fields
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.fingerprint import branch_name, name_within
from shardmark.checkpoint.old_formats import Chain, Link, OldBottom, OldPlan
from shardmark.checkpoint.plan import (
    DealPlan,
    Kind,
    MixturePlan,
    NodePlan,
    OldLanesPlan,
    RepeatPlan,
    SourcePlan,
    StagePlan,
    UnreadPlan,
    WeightChange,
    main_mixture,
    rewritten,
)
from shardmark.checkpoint.state import Fingerprint, LastChange, State
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stage import SingleInput
from shardmark.planning import weights
from shardmark.planning.matching import find_added_files
from shardmark.planning.planner import Decider, Planner, plan_with_inputs
from shardmark.planning.reading import plain_plan
from shardmark.planning.spots import Level, Notes, levels_below, top_level, undealt
from shardmark.sources.source import Source
from shardmark.stages.transform import Transform

_STAGES = ("shuffle(", "map(", "filter(", "tokenize(", "pack(", "batch_by_length(", "repeat(", "exclude(", "seed=")
_COLUMNS = ("select_columns(", "remove_columns(", "rename_columns(")
_GROUP = 64  # of the documents that pack reads at a time


class Branch(NamedTuple):
    """The fingerprint of a branch."""

    bottom: Fingerprint  # its source or combination and the branches below, named as if it were the main line
    stages: list[str]

    @classmethod
    def of(cls, fingerprint: Fingerprint, name: str) -> "Branch":
        lines = fingerprint.get(name, [])
        require(lines, "its fingerprint lacks a source")
        is_of_bottom = [not line.startswith(_STAGES + _COLUMNS) for line in lines]
        fixed = 1 + max(index for index, is_fixed in enumerate(is_of_bottom) if is_fixed or not index)
        below = {inner: each for full, each in fingerprint.items() if (inner := name_within(full, name))}
        return cls({"": lines[:fixed]} | below, lines[fixed:])

    @property
    def exclusion(self) -> str:
        return next((line for line in self.stages if line.startswith("exclude(")), "")


def migrate(state: State, fresh: State, planner: Planner) -> list[Level] | None:
    """Give a state of format 2 its plan. If it cannot go on as it is, return the levels for a new plan to start on."""
    old, state.old_plan = state.old_plan, None
    assert old
    state.findings, findings = {}, state.findings
    if "" not in old.chains:  # it had not begun
        require(not state.cursors or not state.position, "it does not say how its recipe was arranged")
        return None
    tree = completed(_tree(state, old, findings), fresh, planner)
    state.plan = replace(state.plan, tree=_with_sources_not_begun(tree, state, planner))
    if len(old.eras) > 1:
        state.last_change = LastChange(old.eras[-1][0])
    if old.new_start is None:
        return None
    levels = bottom_levels(state, old)
    state.plan = replace(state.plan, tree=None)
    return levels


def completed(tree: NodePlan, fresh: State, planner: Planner) -> NodePlan:
    """Plan those bottoms of an old state that today's recipe has, as they were planned then."""

    def complete(node: NodePlan) -> NodePlan:
        return (isinstance(node, UnreadPlan) and _plan_bottom(node, fresh, planner)) or node

    return rewritten(tree, complete)


def complete_plan(state: State, fresh: State, planner: Planner) -> None:
    """The same for a state that was migrated earlier, while a source of its mixture was dropped."""
    tree = state.plan.tree and completed(state.plan.tree, fresh, planner)
    parked = {name: completed(each, fresh, planner) for name, each in state.plan.parked.items()}
    assert all(isinstance(each, OldLanesPlan) for each in parked.values())
    state.plan = replace(state.plan, tree=tree, parked=parked)


def stack_chain(bottom: NodePlan, chain: Chain, turn_length: int) -> NodePlan:
    node = stack_links(bottom, chain.links, turn_length)
    if chain.key is None:
        return node
    return StagePlan(node, "seeds as before", Kind.ONE_FOR_ONE, "StageCursor", None, None)


def stack_links(node: NodePlan, links: tuple[Link, ...], turn_length: int) -> NodePlan:
    for number, link in enumerate(links):
        above = (each for each in links[number:] if each.kind != "repeat" and not each.label.startswith("shuffle("))
        precedes_formats = next(above, link).kind == "deal"
        if link.kind == "deal":
            node = DealPlan(node, link.count or 1, turn_length if link.flag else None)
        elif link.kind == "repeat":
            node = RepeatPlan(node, link.count, precedes_formats)
        else:
            node = replace(_stage(node, link.label), precedes_formats=precedes_formats)
    return node


def _stage(node: NodePlan, label: str) -> StagePlan:
    name = label.partition("(")[0]
    size = _number(label, r"^\w+\(") or _number(label, r"(?:batch|buffer)_size=")
    window = _number(label, "window=")
    match name:
        case "shuffle":
            return StagePlan(node, label, Kind.REORDERS, "PartCursor", size, None)
        case "map" | "filter":
            kind = Kind.FILTERS if name == "filter" else Kind.ONE_FOR_ONE if label == "map()" else Kind.REGROUPS
            return StagePlan(node, label, kind, "TransformCursor", size, size, calls_function=True)
        case "tokenize":
            return StagePlan(node, label, Kind.ONE_FOR_ONE, "StageCursor", None, None)
        case "pack" if size and window:
            return StagePlan(node, label, Kind.REGROUPS, "WindowCursor", window * size + _GROUP, size + 1)
        case "pack" if size:
            return StagePlan(node, label, Kind.REGROUPS, "ConcatCursor", size + 1 + 2 * _GROUP, size + 1)
    require(name == "batch_by_length", "it has a stage that no release had")
    return StagePlan(node, label, Kind.REGROUPS, "WindowCursor", window, window)


def _number(label: str, after: str) -> int | None:
    found = re.search(after + r"([1-9]\d{0,13})\b", label)
    return int(found[1]) if found else None


def _tree(state: State, old: OldPlan, findings: dict[str, list[int]]) -> NodePlan:
    def of_chain(name: str, bottom: NodePlan | None = None) -> NodePlan:
        chain = old.chains[name]
        return stack_chain(bottom or unread_bottom(state, old, name, chain, findings), chain, old.turn_length)

    if not old.eras:
        return of_chain("")
    return of_chain("", mixture_of(state, old, {name: of_chain(name) for name in old.chains if name}, old.chains[""]))


def unread_bottom(state: State, old: OldPlan, name: str, chain: Chain, findings: dict[str, list[int]]) -> UnreadPlan:
    branch = Branch.of(state.fingerprint, name)

    def within(by_node: dict[str, int]) -> dict[str, int]:
        return {key: each for key, each in by_node.items() if key.startswith(chain.bottom.branch)}

    own = {inner: each for key, each in findings.items() if (inner := name_within(key, name)) is not None}
    saved = OldBottom(
        chain.bottom, old.turn_length, branch.bottom, branch.exclusion, within(old.teams), within(old.spreads), own
    )
    return UnreadPlan(name, saved)


def mixture_of(state: State, old: OldPlan, inputs: dict[str, NodePlan], chain: Chain) -> MixturePlan:
    changes = [WeightChange(*old.eras[0])]
    for position, schedule in old.eras[1:]:
        samples = tuple(state.lane_counts_at(position).values())
        is_last = not chain.links  # then its draws are the samples
        changes.append(WeightChange(position, schedule, samples if is_last else (), () if is_last else samples))
    can_retire = any("repeat(None)" not in state.fingerprint[name] for name in inputs)
    by_tokens = state.fingerprint[""][0] != "mix"
    return MixturePlan(inputs, tuple(changes), chain.bottom.lanes, old.turn_length, by_tokens, can_retire, is_main=True)


def _with_sources_not_begun(tree: NodePlan, state: State, planner: Planner) -> NodePlan:
    """A source that joined a mixture was planned only at the next batch."""
    mixture = main_mixture(tree)
    if mixture is None or not (missing := mixture.weights[-1].schedule[0][1].keys() - mixture.inputs.keys()):
        return tree
    todays = main_mixture(planner.plan(state.lanes, state.turn_length))
    require(todays and missing <= todays.inputs.keys(), "it does not say how a source was arranged")
    assert todays
    return weights.with_main_mixture(tree, inputs=mixture.inputs | {name: todays.inputs[name] for name in missing})


@dataclass
class _SavedDecisions(Decider):
    saved: OldBottom

    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        teams = self.saved.teams.get(needs.name, needs.lanes)
        require(needs.lanes % teams == 0, "its teams do not divide its lanes")
        return teams

    def plan_source(self, source: Source, needs: Needs) -> SourcePlan:
        return plain_plan(source, needs, self.saved.spreads.get(needs.name, 1))

    def input_needs(self, node: AnyNode, needs: Needs) -> Needs:
        """No function asked for its rows in file order then."""
        return SingleInput.input_needs(node, needs) if isinstance(node, Transform) else node.input_needs(needs)


def find_bottom(unread: UnreadPlan, fresh: State, root: AnyNode) -> tuple[str, AnyNode] | None:
    """The branch of today's recipe that has the same data as an old one, and the node that takes its bottom's place."""
    *_, last = root.main_line()
    branches = last.inputs() if fresh.weights else {"": root}
    lines = unread.saved.lines
    for name in sorted(branches, key=lambda name: name != unread.branch):
        node = next(each for each in branches[name].main_line() if _was_a_bottom(each))
        if Branch.of(fresh.fingerprint, name).bottom == lines:
            return name, node
        files = isinstance(node, Source) and len(lines) == 1 and _number(lines[""][0], ": ")
        if files and isinstance(node, Source) and (added := find_added_files(node, lines[""], files)):
            return name, node.without_files(added)
    return None


def _was_a_bottom(node: AnyNode) -> bool:
    return (node.needs_file_order and not isinstance(node, Transform)) or "" not in node.inputs()


def _plan_bottom(unread: UnreadPlan, fresh: State, planner: Planner) -> NodePlan | None:
    found = find_bottom(unread, fresh, planner.described)
    if found is None:
        return None
    (todays_name, node), saved = found, unread.saved
    for inner, source in node.nodes():
        if isinstance(source, Source):
            if extent := saved.findings.get(inner, []):
                source.check_extent(extent)
            source.prepare(planner.builder.lane_for(branch_name(todays_name, inner), source), extent)
    needs = Needs(turn_length=saved.turn_length, **msgspec.structs.asdict(saved.needs))

    def as_saved(plan: NodePlan) -> NodePlan:
        if not isinstance(plan, SourcePlan):
            return replace(plan, window=0) if isinstance(plan, StagePlan) else plan
        inner = name_within(plan.branch, saved.needs.branch) or ""
        [held_out, *_] = saved.findings.get(branch_name(inner, "held out")) or [plan.held_out]
        exclusion = plan.exclusion if inner or not isinstance(node, Source) else saved.exclusion
        return replace(plan, branch=branch_name(unread.branch, inner), held_out=held_out, exclusion=exclusion)

    return rewritten(plan_with_inputs(node, needs, _SavedDecisions(saved)), as_saved)


def bottom_levels(state: State, old: OldPlan) -> list[Level]:
    """Of a state that was saved after a change, whose seeds and repeats no plan can describe."""
    assert state.plan.tree
    mixture = main_mixture(state.plan.tree)
    notes = Notes(weights.noted_first_draws(state, mixture), {})

    def bottom_of(chain: Chain, level: Level) -> Level:
        if chain.key is not None:
            level = levels_below(level, notes)[""]
            level = level._replace(spots=[with_fields(spot, key=chain.key, passes=0) for spot in level.spots])
        for link in (link for link in reversed(chain.links) if link.kind != "deal"):
            level = levels_below(undealt(level), notes)[""]
            if link.kind == "repeat" and link.flag:  # its first pass had begun without it, and is not in the seeds
                spots = [spot if spot.key[-1] else with_fields(spot, key=spot.key[:-1]) for spot in level.spots]
                level = level._replace(spots=spots)
        return undealt(level)

    main = bottom_of(old.chains[""], top_level(state, state.plan.tree))
    if mixture is None:
        return [main]
    inputs = levels_below(main, notes)
    return [bottom_of(old.chains[name], level) if name in old.chains else level for name, level in inputs.items()]
