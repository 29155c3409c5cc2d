"""Which parts of a plan its lanes can still come to. The rest is left out when a state is saved."""

from collections.abc import Iterator
from dataclasses import replace as with_fields

from msgspec.structs import replace

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor
from shardmark.checkpoint.plan import (
    CombinationPlan,
    ContinuedPlan,
    DealPlan,
    MixturePlan,
    NodePlan,
    OldLane,
    OldLanesPlan,
    RepeatPlan,
    StagePlan,
    find,
    inputs_of,
    with_inputs,
)
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.pipeline.stage import parse_stage_cursor
from shardmark.planning.spots import Spot, draw_cursor, old_lanes_of, repeat_cursor, spots_of
from shardmark.stages.continued import OldLanesCursor, cursor_in_rest, is_in_rest
from shardmark.stages.deal_out import DealCursor


def cursors_in_use(state: State, tree: NodePlan) -> Iterator[Spot]:
    """A spot for each cursor from which some node will be opened when the lanes resume."""
    cursors = (state.cursors.get(lane) or LaneCursor() for lane in range(state.lanes))
    bookmarks = (cursor.parse_bookmark() for cursor in cursors)
    pending = [Spot(tree, lane, state.lanes, bookmark=bookmark) for lane, bookmark in enumerate(bookmarks)]
    while pending:
        yield (spot := pending.pop())
        pending += _cursors_within(spot)


def without_finished_passes(state: State) -> State:
    """A change puts the cursors of the old lanes into the plan. They leave it once no lane will begin at them again."""
    tree = state.plan.tree
    if tree is None or state.last_change is None or not any(find(tree, ContinuedPlan)):
        return state
    spots = list(cursors_in_use(state, tree))
    rests = {id(spot.node) for spot in spots if is_in_rest(spot.bookmark.cursor, spot.is_continued)}
    bookmarks = {id(spot.bookmark) for spot in spots}

    def without_unused_bookmark(old: OldLane) -> OldLane:
        return old if id(old.bookmark) in bookmarks else replace(old, bookmark=START)

    def pruned(node: NodePlan) -> NodePlan:
        if isinstance(node, ContinuedPlan) and id(node) not in rests:
            return pruned(node.ordinary)
        if isinstance(node, OldLanesPlan):
            node = replace(node, by_lane=tuple(tuple(map(without_unused_bookmark, own)) for own in node.by_lane))
        return with_inputs(node, list(map(pruned, inputs_of(node))))

    return replace(state, plan=replace(state.plan, tree=pruned(tree)))


def _cursors_within(spot: Spot) -> list[Spot]:
    saved = spot.bookmark.cursor

    def at(node: NodePlan, cursor: object) -> Spot:
        return with_fields(spot, node=node, bookmark=Bookmark(cursor, 0))

    match node := spot.node:
        case StagePlan():
            return [at(node.input, saved if node.is_left_out else parse_stage_cursor(node, saved).input.cursor)]
        case RepeatPlan():
            passes, inner = repeat_cursor(spot).passes, repeat_cursor(spot).input
            return [with_fields(at(node.input, inner), is_continued=spot.is_continued and passes == node.first_pass)]
        case DealPlan():
            team = at(node.input, (parse_cursor(DealCursor, saved) or DealCursor(START, 0)).input.cursor)
            return [with_fields(team, number=spot.number % node.teams, lanes=node.teams)]
        case CombinationPlan() | MixturePlan():
            cursor = draw_cursor(spot)
            restarted = cursor.spent if isinstance(node, CombinationPlan) and node.restarts_inputs else ()
            names = (name for name in node.inputs if name not in restarted)
            return [at(node.inputs[name], cursor.bookmarks.get(name, START).cursor) for name in names]
        case ContinuedPlan():
            in_rest = is_in_rest(saved, spot.is_continued)
            return [at(node.rest, cursor_in_rest(saved)) if in_rest else at(node.ordinary, saved)]
        case OldLanesPlan():
            place = parse_cursor(OldLanesCursor, saved) or OldLanesCursor(0, None)
            left = spots_of(node, old_lanes_of(node, spot)[place.old_lane :])
            return [with_fields(left[0], bookmark=place.within), *left[1:]] if place.within and left else left
    return []
