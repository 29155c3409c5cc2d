"""Plans a recipe so that neither its files nor its number of lanes decide what is learned.

It walks the recipe from the top, and tells each node what is needed of it. A node that has too little data for the
lanes runs as fewer, called teams, and its rows are dealt out to all. Only fresh runs depend on this file.
"""

from dataclasses import replace
from typing import Protocol

import msgspec

from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.plan import DealPlan, NodePlan, RepeatPlan, SourcePlan, StagePlan
from shardmark.order.layout import Spread
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.planning.builder import Builder
from shardmark.planning.look import MOST_OPEN_PLACES, DataLook
from shardmark.sources.source import ALL_ROWS, Source

_SPREAD = 10
_SEEKING_PLACES_IN_ALL = 640  # each costs requests at the start, and many lanes mix a step well among themselves
_STREAMS_IN_ALL = 10_240  # the same for whole files, each of which is a request to the Hub's resolver


class Decider(Protocol):
    """Takes the decisions that depend on the data."""

    def count_teams(self, node: AnyNode, needs: Needs) -> int: ...

    def count_affordable_places(self, source: Source, needs: Needs) -> int: ...


class _WithoutLooking:
    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        return needs.lanes

    def count_affordable_places(self, source: Source, needs: Needs) -> int:
        return 1


class Planner:
    def __init__(self, builder: Builder, lanes_are_pinned: bool) -> None:
        self.builder = builder
        self.look = DataLook(builder, self._open_alone, lanes_are_pinned)

    def plan(self, lanes: int, run: int) -> NodePlan:
        """The tree of a fresh start."""
        for branch, source in self.builder.sources:
            self.builder.prepare(branch, source)
        return plan_node(self.builder.root, Needs(lanes, lanes, run), self.look)

    def outline(self) -> NodePlan:
        """A tree of the same shape as that, for which nothing is read."""
        return plan_node(self.builder.root, Needs(1, 1), _WithoutLooking())

    def _open_alone(self, node: AnyNode, branch: str) -> Blocks[object]:
        plan = plan_node(node, Needs(1, 1, branch=branch), _WithoutLooking())
        return self.builder.build_branch(plan, node, branch, 1).open(replace(self.builder.lane, branch=branch), None)


def plan_node(node: AnyNode, needs: Needs, decider: Decider) -> NodePlan:
    """A deal comes after those stages on a node that run as a team, and before their block stages, which may decode.

    No decision may depend on block stages, since releases of datasets differ in them.
    """
    on_top: list[tuple[AnyNode, Needs]] = []
    at_bottom = needs
    while node.runs_as_team:
        if node.has_cursor:
            on_top.insert(0, (node, at_bottom))
        node, at_bottom = node.inputs()[""], _needs_of_input(node, "", at_bottom)
    teams = decider.count_teams(node, at_bottom)
    is_dealt = teams < needs.lanes

    plan = plan_with_inputs(node, replace(at_bottom, lanes=teams), decider)
    for stage, at_stage in on_top:
        plan = stage.plan({"": plan}, at_stage)
        assert isinstance(plan, StagePlan | RepeatPlan)
        plan = msgspec.structs.replace(plan, precedes_formats=is_dealt)
    return DealPlan(plan, teams, needs.run if needs.feeds_samples else None) if is_dealt else plan


def plan_with_inputs(node: AnyNode, needs: Needs, decider: Decider) -> NodePlan:
    """Of a node that runs as ``needs.lanes``."""
    if isinstance(node, Source):
        return _plan_source(node, needs, decider)
    inputs = {
        name: plan_node(each, _needs_of_input(node, name, needs), decider) for name, each in node.inputs().items()
    }
    return node.plan(inputs, needs)


def _needs_of_input(node: AnyNode, name: str, needs: Needs) -> Needs:
    if not node.has_cursor:
        return needs
    depth = 0 if name else needs.depth + 1
    return replace(node.input_needs(needs), branch=branch_name(needs.branch, name), depth=depth)


def _plan_source(source: Source, needs: Needs, decider: Decider) -> SourcePlan:
    is_spread = bool(needs.shuffling) and source.has_sizes
    spread = _spread(source, needs, decider.count_affordable_places(source, needs)) if is_spread else Spread()
    return SourcePlan(
        needs.branch,
        source.data_lines(),
        len(source.described.files),
        source.exclusion_line(),
        needs.shuffling,
        spread.cuts,
        spread.open,
        needs.needs_equal_lanes,
        scatters=is_spread and source.is_small,
        window=needs.shuffling.buffer_size if needs.shuffling and needs.feeds_shuffle else 0,
        is_fine=needs.needs_time,
        extent=() if source.rows == ALL_ROWS else tuple(source.extent),
        held_out=source.holdout_digest,
        reader=source.reader.kind,
    )


def _spread(source: Source, needs: Needs, affordable: int) -> Spread:
    """A team has the places of all its lanes. Of small data, all files are open at once."""
    given = needs.shuffling and needs.shuffling.spread
    if not source.is_small:
        in_all = _SEEKING_PLACES_IN_ALL if source.reader.access() == "seeking" else _STREAMS_IN_ALL
        places = given or max(1, min(_SPREAD, affordable, in_all // needs.all_lanes))
        return Spread(places, places)
    members = needs.all_lanes // needs.lanes
    cuts = min(MOST_OPEN_PLACES, (given or _SPREAD) * members)
    teams_in_a_process = min(needs.lanes, max(1, LANES_PER_RANK // members))
    return Spread(cuts, cuts if given else min(affordable, max(cuts, MOST_OPEN_PLACES // teams_in_a_process)))
