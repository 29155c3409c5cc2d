"""Takes saved cursors apart, from the top of a plan down, without the recipe that made them.

Each cursor holds its input's, from where its buffer began. So a step down gives up one buffer, and the rows of it that
were delivered come again. A step never passes a row that was still to come.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.plan import (
    CombinationPlan,
    ContinuedPlan,
    DealPlan,
    Key,
    Kind,
    MixturePlan,
    NodePlan,
    OldLane,
    OldLanesPlan,
    RepeatPlan,
    SourcePlan,
    StagePlan,
    find,
)
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.order.draws import DRAWS
from shardmark.pipeline.stage import moved_on, parse_stage_cursor
from shardmark.planning.shapes import RecipePlan, of_recipe
from shardmark.stages.combination import DrawCursor
from shardmark.stages.continued import OldLanesCursor, cursor_in_rest, is_in_rest
from shardmark.stages.deal_out import DealCursor, count_chunk_rows, count_members
from shardmark.stages.mix import picks_of, schedules_of
from shardmark.stages.repeat import RepeatCursor
from shardmark.stages.token_mix import TokenDrawCursor


@dataclass(frozen=True)
class Spot:
    """Where one lane stands in one pass over the rows of a node. The fields that ``OldLane`` has mean the same."""

    node: NodePlan
    number: int
    lanes: int
    key: Key = ()
    passes: int = 0
    bookmark: Bookmark = START
    rows_after: int = 0
    is_continued: bool = True
    is_of_earlier_pass: bool = False
    epoch: int | None = None
    again: float = 0  # at most so many rows after it have been delivered
    is_in_block: bool = True  # whether all the rows that it passes over lie in the block after its cursor

    @property
    def rows(self) -> int:
        """That it passes over, after its cursor."""
        return self.bookmark.rows + self.rows_after

    def moved_to(self, node: NodePlan, bookmark: Bookmark, again: float) -> "Spot":
        return replace(self, node=node, bookmark=bookmark, rows_after=0, again=again, is_in_block=True)

    def without_unchecked_rows(self) -> "Spot":
        """Back by the rows that no check covers. They come again, since an edited function could give others there."""
        bookmark = self.bookmark if self.bookmark.check else Bookmark(self.bookmark.cursor, 0)
        return replace(self, bookmark=bookmark, rows_after=0, again=self.again + self.rows - bookmark.rows)

    def after_rows_of(self, above: "Spot") -> "Spot":
        """Further on by the rows that a spot passes over, in a node that gives this one's rows one for one."""
        if not above.rows:
            return self
        rows, check = above.bookmark.rows, above.bookmark.check
        are_checked_alike = not self.rows or not rows or bool(check) == bool(self.bookmark.check)
        if self.rows_after or not are_checked_alike:
            return replace(self, rows_after=self.rows_after + above.rows, is_in_block=False)
        bookmark = moved_on(self.bookmark, rows, check)
        return replace(self, bookmark=bookmark, rows_after=above.rows_after, is_in_block=False)


class Level(NamedTuple):
    """Where all lanes stand in the rows of one node of a recipe."""

    node: RecipePlan
    spots: list[Spot]
    passes: int = 0  # over it, that are behind all lanes once the spots are at their ends


class Notes(NamedTuple):
    """What the lanes' cursors say beside their bookmarks."""

    first_draws: Mapping[int, Mapping[int, int]]  # by the lane of the main mixture, and then by the change's position
    latest_passes: Mapping[str, int]  # by source, that some delivered row was of


def top_level(state: State, tree: NodePlan) -> Level:
    """A cursor that lies behind the position, as those of other ranks may, is followed by rows without a check."""
    spots = []
    for number, count in state.lane_counts().items():
        cursor = state.cursors.get(number) or LaneCursor()
        require(cursor.count <= count, "a cursor lies beyond the position")
        bookmark, behind = cursor.parse_bookmark(), count - cursor.count
        key = first_key(state)[1:]
        spots.append(Spot(tree, number, state.lanes, key, 0, bookmark, behind, is_in_block=not behind))
    return Level(of_recipe(tree), spots)


def first_key(state: State) -> Key:
    """Stages that start afresh at a change must not draw the random numbers of the epoch's start again."""
    return (state.epoch, f"after {state.plan.began_at}") if state.plan.began_at else (state.epoch,)


def spots_of(plan: OldLanesPlan, old_lanes: Iterable[OldLane]) -> list[Spot]:
    spots = []
    for old in old_lanes:
        require(old.node < len(plan.nodes), "its old lanes contradict each other")
        place = old.number, old.lanes, old.key, old.passes, old.bookmark, old.rows_after
        passes = old.is_continued, old.is_of_earlier_pass, old.epoch
        spots.append(Spot(plan.nodes[old.node], *place, *passes, is_in_block=False))
    return spots


def old_lanes_of(plan: OldLanesPlan, spot: Spot) -> tuple[OldLane, ...]:
    require(len(plan.by_lane) == spot.lanes, "its old lanes contradict each other")
    return plan.by_lane[spot.number]


def as_old_lanes(level: Level, lanes: int = 1) -> OldLanesPlan:
    """The spots as they are saved, for so many new lanes to read."""
    nodes = {id(spot.node): spot.node for spot in level.spots} or {0: level.node}
    numbers = {identity: number for number, identity in enumerate(nodes)}
    by_lane: list[list[OldLane]] = [[] for _ in range(lanes)]
    for spot in level.spots:
        place = spot.number, spot.lanes, spot.key, spot.passes, spot.bookmark, spot.rows_after
        old = OldLane(numbers[id(spot.node)], *place, spot.is_continued, spot.is_of_earlier_pass, spot.epoch)
        by_lane[spot.number % lanes].append(old)
    return OldLanesPlan(tuple(nodes.values()), tuple(map(tuple, by_lane)))


def all_levels(level: Level, notes: Notes) -> Iterator[Level]:
    """From the top down. A node whose rows were dealt out has two: that of the lanes, and then that of the teams."""
    level = level._replace(spots=_below_earlier_changes(level.spots))
    yield level
    if any(isinstance(spot.node, DealPlan) for spot in level.spots):
        yield (level := undealt(level))
    for below in levels_below(level, notes).values():
        yield from all_levels(below, notes)


def undealt(level: Level) -> Level:
    spots = _below_earlier_changes(level.spots)
    while any(isinstance(spot.node, DealPlan) for spot in spots):
        spots = _below_earlier_changes(_below_deals(spots))
    return level._replace(spots=spots)


def levels_below(level: Level, notes: Notes) -> dict[str, Level]:
    """Those of the inputs, by name. The level must be undealt. Nothing lies below a node that needs file order."""
    match node := level.node:
        case StagePlan() if not node.needs_file_order:
            return {"": Level(of_recipe(node.input), list(map(_below_stage, level.spots)), level.passes)}
        case RepeatPlan():
            return {"": _below_repeat(node, level, notes)}
        case CombinationPlan() | MixturePlan():
            split = [_below_combination(spot, notes) for spot in level.spots]
            return {
                name: Level(of_recipe(each), [spots[name] for spots in split if name in spots], level.passes)
                for name, each in node.inputs.items()
            }
    return {}


def draw_cursor(spot: Spot) -> DrawCursor:
    """Of a spot in the rows of a combination."""
    by_tokens = isinstance(spot.node, MixturePlan) and spot.node.by_tokens
    return parse_cursor(TokenDrawCursor if by_tokens else DrawCursor, spot.bookmark.cursor) or DrawCursor(0, {}, ())


def _below_earlier_changes(spots: list[Spot]) -> list[Spot]:
    """Go through the nodes that earlier changes added. They pass rows on, so no row comes again for this."""
    found = []
    for spot in spots:
        node, cursor = spot.node, spot.bookmark.cursor
        if isinstance(node, ContinuedPlan):
            in_rest = is_in_rest(cursor, spot.is_continued)
            bookmark = Bookmark(cursor_in_rest(cursor) if in_rest else cursor, spot.bookmark.rows, spot.bookmark.check)
            inner = replace(spot, node=node.rest if in_rest else node.ordinary, bookmark=bookmark)
            found += _below_earlier_changes([inner])
        elif isinstance(node, OldLanesPlan):
            found += _below_earlier_changes(_in_old_lanes(spot, node))
        else:
            found.append(spot)
    return found


def _in_old_lanes(spot: Spot, plan: OldLanesPlan) -> list[Spot]:
    cursor = parse_cursor(OldLanesCursor, spot.bookmark.cursor) or OldLanesCursor(0, None)
    left = spots_of(plan, old_lanes_of(plan, spot)[cursor.old_lane :])
    if not left:
        return []
    current = left[0].moved_to(left[0].node, cursor.within, 0) if cursor.within else left[0]
    may_reach_next = len(left) > 1 and not spot.is_in_block
    left[0] = replace(current.after_rows_of(spot), again=spot.again + may_reach_next * spot.rows)
    return [replace(each, is_of_earlier_pass=True) for each in left] if spot.is_of_earlier_pass else left


def _below_stage(spot: Spot) -> Spot:
    node = spot.node
    assert isinstance(node, StagePlan)
    if node.is_left_out:
        return replace(spot, node=node.input)
    cursor = parse_stage_cursor(node, spot.bookmark.cursor)
    below = spot.moved_to(node.input, cursor.step_down(), spot.again)
    below = replace(below, is_in_block=below.bookmark == cursor.input)
    if node.kind is Kind.ONE_FOR_ONE:
        return below.after_rows_of(spot)

    delivered = spot.rows + spot.again
    rows_held = math.inf if node.most_rows_held is None else node.most_rows_held
    if node.kind is Kind.REGROUPS:
        beyond_block = spot.again if spot.is_in_block else delivered
        has_begun = spot.bookmark.cursor is not None or delivered
        return replace(below, again=(rows_held if has_begun else 0) + count_rows_in(node, beyond_block))
    rows_out = 0 if spot.bookmark.cursor is None or node.kind is Kind.FILTERS else cursor.count_rows_out()
    return replace(below, again=delivered + (rows_held if rows_out is None else rows_out))


def count_rows_in(stage: StagePlan, rows: float) -> float:
    """At most so many input rows went into so many rows of a stage that regroups."""
    return rows and rows * (math.inf if stage.most_rows_in_one is None else stage.most_rows_in_one)


def _below_repeat(plan: RepeatPlan, level: Level, notes: Notes) -> Level:
    """Every lane is to finish the latest pass that any has begun, so a lane that is behind gets a spot for each."""
    cursors = [repeat_cursor(spot) for spot in level.spots]
    latest = max((each.passes for each, spot in zip(cursors, level.spots) if not spot.is_of_earlier_pass), default=0)
    if not any(spot.passes for spot in level.spots) and not level.passes:
        latest = max(latest, _latest_delivered_pass(plan, notes))

    spots = []
    for spot, cursor in zip(level.spots, cursors) if plan.times != 0 else ():
        assert isinstance(spot.node, RepeatPlan)
        last = plan.times - 1 if spot.is_of_earlier_pass and plan.times else latest
        may_reach_next = cursor.passes + 1 != plan.times
        bookmark = Bookmark(cursor.input, spot.bookmark.rows, spot.bookmark.check)
        in_pass = replace(spot, node=spot.node.input, bookmark=bookmark, again=spot.again + may_reach_next * spot.rows)
        for number in range(cursor.passes, last + 1):
            spots.append(
                replace(
                    in_pass,
                    key=(*spot.key, number),
                    passes=spot.passes * (plan.times or 1) + number,
                    is_continued=spot.is_continued and number == spot.node.first_pass,
                    is_of_earlier_pass=spot.is_of_earlier_pass or number < latest,
                )
            )
            in_pass = in_pass.moved_to(in_pass.node, START, 0)
    return Level(of_recipe(plan.input), spots, level.passes * (plan.times or 1) + latest)


def repeat_cursor(spot: Spot) -> RepeatCursor:
    assert isinstance(spot.node, RepeatPlan)
    first = RepeatCursor(spot.node.first_pass if spot.is_continued else 0, None)
    return parse_cursor(RepeatCursor, spot.bookmark.cursor) or first


def _latest_delivered_pass(plan: RepeatPlan, notes: Notes) -> int:
    """The stages above may have stepped back from it. Under another repeat, a row's pass is not this one's."""
    if any(find(plan.input, RepeatPlan, ordinary=True)):
        return 0
    sources = find(plan.input, SourcePlan, ordinary=True)
    latest = max((notes.latest_passes.get(source.branch, 0) for source in sources), default=0)
    return latest if plan.times is None else min(latest, plan.times - 1)


def _below_combination(spot: Spot, notes: Notes) -> dict[str, Spot]:
    node, cursor = spot.node, draw_cursor(spot)
    assert isinstance(node, CombinationPlan | MixturePlan)
    drawn: Counter[str] = Counter()
    again = spot.again + spot.rows
    if isinstance(node, MixturePlan) and not node.by_tokens:
        drawn = _draw_again(node, spot, cursor, notes.first_draws.get(spot.number, {}) if node.is_main else {})
        again -= 0 if node.can_retire else drawn.total()

    spots = {}
    for name, each in node.inputs.items():
        if isinstance(node, CombinationPlan) and node.restarts_inputs and name in cursor.spent:
            continue  # all its rows have come
        below = spot.moved_to(each, cursor.bookmarks.get(name, START), again)
        spots[name] = replace(below, key=(*spot.key, name), rows_after=drawn[name], is_in_block=False)
    return spots


def _draw_again(plan: MixturePlan, spot: Spot, cursor: DrawCursor, noted: Mapping[int, int]) -> Counter[str]:
    """How many of a spot's rows each input has given for certain."""
    schedules = schedules_of(plan, spot.number, noted)
    rows = spot.rows if len(schedules) == len(plan.weights) else spot.bookmark.rows
    if plan.can_retire:  # an input that runs out changes later blocks, and puts off new weights
        rows = min(rows, DRAWS, *(first - cursor.draws for first, _ in schedules if first > cursor.draws))
    drawn: Counter[str] = Counter()
    for start in range(0, rows, DRAWS):
        drawn.update(picks_of(plan, spot.number, cursor.draws + start, schedules, cursor.spent)[: rows - start])
    return drawn


def _below_deals(spots: list[Spot]) -> list[Spot]:
    teams: dict[object, list[Spot]] = {}
    for number, spot in enumerate(spots):
        node = spot.node
        team = (id(node), spot.key, spot.number % node.teams) if isinstance(node, DealPlan) else number
        teams.setdefault(team, []).append(spot)
    return [_below_deal(members) if isinstance(members[0].node, DealPlan) else members[0] for members in teams.values()]


def _below_deal(members: list[Spot]) -> Spot:
    """The latest of the members' cursors in front of which they have delivered all of their team's rows."""
    first, plan = members[0], members[0].node
    assert isinstance(plan, DealPlan)
    count = count_members(plan, first.number, first.lanes)
    chunk_rows = count_chunk_rows(plan, count)
    cursors = [parse_cursor(DealCursor, spot.bookmark.cursor) or DealCursor(START, 0) for spot in members]

    def first_chunk_to_come(spot: Spot, cursor: DealCursor) -> int:
        if chunk_rows != plan.turn_length:
            return cursor.chunk
        next_own = cursor.chunk + (spot.number // plan.teams - cursor.chunk) % count  # each chunk is one member's
        return next_own + spot.rows // chunk_rows * count

    limit = min(map(first_chunk_to_come, members, cursors))
    latest = max((cursor for cursor in cursors if cursor.chunk <= limit), key=lambda cursor: cursor.chunk)
    again = 0.0 if len(members) == count else math.inf  # the others are in a later pass
    for spot, cursor in zip(members, cursors):
        chunks_ahead = max(0, cursor.chunk - latest.chunk)
        again += spot.rows + spot.again + (chunks_ahead and chunks_ahead * chunk_rows / count + (plan.turn_length or 2))
    return replace(first.moved_to(plan.input, latest.input, again), number=first.number % plan.teams, lanes=plan.teams)
