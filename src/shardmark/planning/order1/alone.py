"""A dataset that is iterated without our loader, in several parts that cannot talk to each other.

A part's state knows only that part's lanes. So each lane goes on with the leftovers of the old lane of its own number.
"""

import re
from dataclasses import replace as with_fields

from msgspec.structs import replace

from shardmark.checkpoint.cursor import START, require
from shardmark.checkpoint.plan import (
    LeftoversPlan,
    NodePlan,
    OldLane,
    OldLanesPlan,
    RepeatPlan,
    SourcePlan,
    find,
    rewritten,
)
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.order.sequence import samples_before
from shardmark.planning.change import Change
from shardmark.planning.planner import Planner
from shardmark.planning.shapes import of_recipe
from shardmark.planning.spots import Level, Spot, top_level

_PART = re.compile(r"iterated alone, as part (\d{1,7}) of ([1-9]\d{0,6})")


def own_lanes(state: State) -> range:
    """Those of a part, and otherwise all."""
    part = _PART.fullmatch(state.fingerprint[""][-1])
    return range(int(part[1]), state.lanes, int(part[2])) if part else range(state.lanes)


def is_one_of_several(state: State) -> bool:
    return own_lanes(state).step > 1


def own_top_level(state: State, tree: NodePlan) -> Level:
    """The position of a part counts only the samples of its own lanes."""
    if not is_one_of_several(state):
        return top_level(state, tree)
    spots = []
    for number, count in samples_before(state.position, own_lanes(state), 1, state.ends).items():
        cursor = state.cursors.get(number) or LaneCursor()
        require(cursor.count <= count, "a cursor lies beyond the position")
        spot = Spot(tree, number, state.lanes, bookmark=cursor.parse_bookmark())
        spots.append(with_fields(spot, rows_after=count - cursor.count, is_in_block=count == cursor.count))
    return Level(of_recipe(tree), spots)


def passes_to_finish(state: State, tree: NodePlan) -> dict[str, int]:
    """By source, the last pass that the old lanes are to finish, where that is not simply the one under way.

    All parts must deal a pass in the same way, and none knows how far the others are. So they take a repeat to its end.
    """
    repeats = find(tree, RepeatPlan) if is_one_of_several(state) else ()
    return {source.branch: each.times - 1 for each in repeats if each.times for source in find(each, SourcePlan)}


def restarted(saved: State, fresh: State, planner: Planner, levels: list[Level]) -> tuple[State, int]:
    """As ``Change.restarted``, for one part of several."""
    planner.decider.forms_teams = False  # a team would deal its rows to the lanes of other parts too
    state, rows_again = Change(saved, fresh, planner, levels).restarted()
    assert state.plan.tree and state.last_change
    state.plan = replace(state.plan, tree=rewritten(state.plan.tree, lambda node: _lane_by_lane(node, state.lanes)))
    state.cursors = {lane: replace(cursor, count=0) for lane, cursor in state.cursors.items()}
    state.last_change = replace(state.last_change, shift=state.position)
    return state, rows_again


def _lane_by_lane(node: NodePlan, lanes: int) -> NodePlan:
    """Leftovers that all lanes would share become, for each lane, leftovers that it reads alone."""
    if not isinstance(node, LeftoversPlan) or not node.lanes:
        return node
    nodes: list[NodePlan] = []
    by_lane: list[tuple[OldLane, ...]] = [()] * lanes
    for number in sorted({old.number for old in node.lanes}):
        by_lane[number] = (OldLane(len(nodes), 0, 1, (number,), 0, START, 0, True, False),)
        nodes.append(replace(node, lanes=tuple(old for old in node.lanes if old.number == number)))
    return OldLanesPlan(tuple(nodes), tuple(by_lane))
