"""Compares plans by what they do to the rows, whatever was decided about lanes and whatever changes led to them."""

from collections.abc import Hashable, Iterator

from shardmark.checkpoint.plan import (
    CombinationPlan,
    ContinuedPlan,
    DealPlan,
    Kind,
    LeftoversPlan,
    MixturePlan,
    NodePlan,
    OldLanesPlan,
    RepeatPlan,
    SourcePlan,
    StagePlan,
    UnreadPlan,
    find,
    inputs_of,
)
from shardmark.order.draws import drawn_from

RecipePlan = SourcePlan | StagePlan | RepeatPlan | CombinationPlan | MixturePlan | UnreadPlan
"""A record that stands for a node of the recipe."""


def of_recipe(node: NodePlan) -> RecipePlan:
    """The record of the recipe's node whose rows a record gives."""
    match node:
        case DealPlan():
            return of_recipe(node.input)
        case ContinuedPlan():
            return of_recipe(node.ordinary)
        case OldLanesPlan():
            return of_recipe(node.nodes[0])
        case LeftoversPlan():
            return node.reading
    return node


def shape_of(plan: NodePlan, with_main_mixture: bool = True) -> Hashable:
    """It is equal for two records if the cursors of one can go on under the recipe of the other."""
    match node := of_recipe(plan):
        case SourcePlan():
            return node.branch, node.data, node.exclusion, node.shuffling, node.is_fine, node.is_of_order_1
        case StagePlan():
            return node.label, node.kind, node.cursor, node.is_left_out, shape_of(node.input, with_main_mixture)
        case RepeatPlan():
            return "repeat", node.times, shape_of(node.input, with_main_mixture)
        case CombinationPlan():
            return node.label, node.merges_by_time, tuple((name, shape_of(each)) for name, each in node.inputs.items())
        case MixturePlan() if node.is_main and not with_main_mixture:
            return "mixture", node.by_tokens
        case MixturePlan():
            schedule = node.weights[-1].schedule
            inputs = tuple((name, shape_of(node.inputs[name])) for name in sorted(schedule[0][1]))
            return "mixture", node.by_tokens, str(schedule), inputs
    return "unread", node.branch


def never_ends(plan: NodePlan) -> bool:
    """False also where that is not certain."""
    match node := of_recipe(plan):
        case StagePlan():
            return not node.needs_file_order and never_ends(node.input)
        case RepeatPlan():
            return node.times is None or (node.times > 0 and never_ends(node.input))
        case MixturePlan():
            return any(never_ends(node.inputs[name]) for name in drawn_from(node.weights[-1].schedule))
    return False


def lanes_of_nodes(plan: NodePlan, lanes: int) -> Iterator[tuple[NodePlan, int]]:
    """The records of the recipe's nodes in a fresh plan, from the top down, each with the lanes that it runs as."""
    if isinstance(plan, DealPlan):
        yield from lanes_of_nodes(plan.input, plan.teams)
        return
    yield plan, lanes
    for each in inputs_of(plan):
        yield from lanes_of_nodes(each, lanes)


def may_give_other_rows(plan: NodePlan | None) -> bool:
    """Whether an edit of a function, which no fingerprint shows, could change which of its rows come out where."""
    stages = list(find(plan, StagePlan))
    moves_rows = any(stage.kind in (Kind.FILTERS, Kind.REGROUPS) or stage.skips_rows for stage in stages)
    return moves_rows and any(stage.calls_function for stage in stages)
