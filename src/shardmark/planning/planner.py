"""Plans a recipe so that neither its files nor its number of lanes decide what is learned.

It walks the recipe from the top, and tells each node what is needed of it. A node that has too little data for the
lanes runs as fewer, called teams, and its rows are dealt out to all. Only fresh runs depend on this file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.plan import Consecutive, DealPlan, NodePlan, Plan, RepeatPlan, SourcePlan, StagePlan
from shardmark.order.layout import Shuffling
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream
from shardmark.planning.builder import Builder
from shardmark.planning.look import DataLook
from shardmark.planning.reading import count_lanes_in_batch, fair_plan, plain_plan
from shardmark.planning.shapes import lanes_of_nodes
from shardmark.planning.trials import read_on_trial
from shardmark.sources.source import Source

T = TypeVar("T")

_ALL_OVER = Shuffling(seed=0, buffer_size=1, spread=None)


class Cluster(NamedTuple):
    """What the planner may know of where the run starts."""

    lanes_are_pinned: bool = False
    has_one_process: bool = False  # that reads


class Decider(Protocol):
    """Takes the decisions that depend on the data."""

    def count_teams(self, node: AnyNode, needs: Needs) -> int: ...

    def plan_source(self, source: Source, needs: Needs) -> SourcePlan: ...

    def input_needs(self, node: AnyNode, needs: Needs) -> Needs:
        return node.input_needs(needs)


@dataclass
class Looking(Decider):
    """Decides by a look at the data. Unless it ``forms_teams``, every node runs as all lanes."""

    look: DataLook
    forms_teams: bool = True

    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        if not self.forms_teams:
            return needs.lanes
        keeps_file_order = needs.needs_file_order and not node.passes_order_on and self.look.fits_one_piece(node)
        return 1 if keeps_file_order else self.look.count_teams(node, needs)

    def plan_source(self, source: Source, needs: Needs) -> SourcePlan:
        return fair_plan(source, needs, self.look)


class _WithoutLooking(Decider):
    def count_teams(self, node: AnyNode, needs: Needs) -> int:
        return needs.lanes

    def plan_source(self, source: Source, needs: Needs) -> SourcePlan:
        plan = plain_plan(source, needs, affordable_places=1)
        return msgspec.structs.replace(plan, consecutive=Consecutive(needs.batch_rows) if needs.batch_rows else None)


class Planner:
    """``described`` is the builder's root before any rows were counted, which is what old formats describe."""

    def __init__(self, builder: Builder, cluster: Cluster, described: AnyNode | None = None) -> None:
        self.builder = builder
        self.cluster = cluster
        self.described = described or builder.root
        self.look = DataLook(builder, self._read_alone, *cluster)
        self.decider = Looking(self.look)

    def completed(self, plan: Plan) -> Plan:
        """A plan that has lanes and a batch size, with the tree and the turn length of a fresh start."""
        extents = {each.branch: each.extent for each in plan.earlier_holdouts if isinstance(each, SourcePlan)}
        for branch, source in self.builder.sources:
            if extent := extents.get(branch):
                source.check_extent(extent)
                source.prepare(self.builder.lane_for(branch, source), extent)
        plan = plan.with_batch_size(plan.batch_size, lanes_in_batch=1)
        tree = self.plan(plan.lanes, plan.turn_length)
        sources = dict(reversed(self.builder.sources))
        records = lanes_of_nodes(tree, plan.lanes)
        uses = [(each, sources[each.branch], lanes) for each, lanes in records if isinstance(each, SourcePlan)]
        if (lanes_in_batch := count_lanes_in_batch(uses, plan.lanes)) > 1:
            plan = plan.with_batch_size(plan.batch_size, lanes_in_batch)
            tree = self.plan(plan.lanes, plan.turn_length)
        return msgspec.structs.replace(plan, tree=tree, earlier_holdouts=())

    def plan(self, lanes: int, turn_length: int, keeps_file_order: bool = True) -> NodePlan:
        """The tree of a fresh start."""
        root = self.builder.root
        for branch, source in self.builder.sources:
            self.builder.prepare(branch, source)
        needs_file_order = keeps_file_order and is_unshuffled(root)
        return plan_node(root, Needs(lanes, lanes, turn_length, needs_file_order=needs_file_order), self.decider)

    def outline(self) -> NodePlan:
        """A tree of the same shape as that, for which nothing is read."""
        return plan_node(self.builder.root, Needs(1, 1), _WithoutLooking())

    def _read_alone(self, node: AnyNode, branch: str, all_over: bool, read: Callable[[RowStream], T]) -> T:
        needs = Needs(1, 1, branch=branch, shuffling=_ALL_OVER if all_over else None)
        plan = plan_node(node, needs, Looking(self.look, forms_teams=False))
        built = self.builder.build_branch(plan, node, branch, 1)
        return read_on_trial(built, replace(self.builder.lane, branch=branch), read)


def is_unshuffled(root: AnyNode) -> bool:
    return not any(node.mixes_rows for _, node in root.nodes())


def plan_node(node: AnyNode, needs: Needs, decider: Decider) -> NodePlan:
    """A deal comes after those stages on a node that run as a team, and before their block stages, which may decode.

    No decision may depend on block stages, since releases of datasets differ in them.
    """
    on_top: list[tuple[AnyNode, Needs]] = []
    at_bottom = needs
    while node.runs_as_team:
        if node.has_cursor:
            on_top.insert(0, (node, at_bottom))
        node, at_bottom = node.inputs()[""], _needs_of_input(node, "", at_bottom, decider)
    # Dealing would part the neighbours that a batched function above needs. That function has made the teams.
    teams = needs.lanes if needs.batch_rows else decider.count_teams(node, at_bottom)
    is_dealt = teams < needs.lanes

    plan = plan_with_inputs(node, replace(at_bottom, lanes=teams), decider)
    for stage, at_stage in on_top:
        plan = stage.plan({"": plan}, at_stage)
        assert isinstance(plan, StagePlan | RepeatPlan)
        plan = msgspec.structs.replace(plan, precedes_formats=is_dealt)
    return DealPlan(plan, teams, needs.turn_length if needs.feeds_samples else None) if is_dealt else plan


def plan_with_inputs(node: AnyNode, needs: Needs, decider: Decider) -> NodePlan:
    """Of a node that runs as ``needs.lanes``."""
    if isinstance(node, Source):
        return decider.plan_source(node, needs)
    inputs = {}
    for name, each in node.inputs().items():
        inputs[name] = plan_node(each, _needs_of_input(node, name, needs, decider), decider)
    return node.plan(inputs, needs)


def _needs_of_input(node: AnyNode, name: str, needs: Needs, decider: Decider) -> Needs:
    if not node.has_cursor:
        return needs
    depth = 0 if name else needs.depth + 1
    return replace(decider.input_needs(node, needs), branch=branch_name(needs.branch, name), depth=depth)
