"""Steps the cursors of a state of order 1 down to its sources, from where a fresh plan can go on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace as with_fields

from msgspec.structs import replace

from shardmark.checkpoint.cursor import Bookmark, parse_cursor
from shardmark.checkpoint.plan import CombinationPlan, Kind, Plan, SourcePlan, StagePlan, main_mixture
from shardmark.checkpoint.state import State
from shardmark.order.draws import DRAWS, LaneOrder, pick_by_weight
from shardmark.pipeline.windows import PartCursor
from shardmark.planning import weights
from shardmark.planning.migration import bottom_levels
from shardmark.planning.order1 import alone
from shardmark.planning.order1.old_plan import OrderOnePlan, weights_of
from shardmark.planning.order1.recipe import has_begun
from shardmark.planning.planner import Planner
from shardmark.planning.shapes import of_recipe
from shardmark.planning.spots import Level, Notes, Spot, draw_cursor, levels_below
from shardmark.sources.shards import ShardsCursor

_SECOND_PASS = Bookmark([1, None], 0)


def migrate(state: State, fresh: State, planner: Planner) -> list[Level] | None:
    """The levels at the sources. None if the epoch has not begun, and so is simply planned afresh."""
    old, state.old_plan = state.old_plan, None
    assert old
    if not has_begun(state):
        state.findings, state.cursors, state.ends, state.dropped = {}, {}, {}, {}
        return None
    tree = OrderOnePlan(state, old).tree()
    state.plan = replace(state.plan, tree=tree)
    tops = bottom_levels(state, old) if old.new_start else [alone.own_top_level(state, tree)]
    mixture = main_mixture(tree)
    notes = Notes(weights.noted_first_draws(state, mixture), alone.passes_to_finish(state, tree))
    levels = [level for top in tops for level in _levels_at_sources(top, notes)]

    state.findings = {}
    state.plan = Plan(state.lanes, state.turn_length, state.plan.seeds, began_in_order_1=True)
    return [_with_bound_for_exclusions(level, fresh) for level in levels]


def _levels_at_sources(level: Level, notes: Notes) -> Iterator[Level]:
    match node := level.node:
        case SourcePlan():
            yield level
            return
        case StagePlan() if node.kind is Kind.REORDERS:
            below = [Level(of_recipe(node.input), [_below_shuffle(node, spot) for spot in level.spots], level.passes)]
        case CombinationPlan() if node.restarts_inputs:
            repaired = level._replace(spots=[_without_overwritten_bookmarks(node, spot) for spot in level.spots])
            below = list(levels_below(repaired, notes).values())
        case _:
            below = list(levels_below(level, notes).values())
    for each in below:
        yield from _levels_at_sources(each, notes)


def _below_shuffle(shuffle: StagePlan, spot: Spot) -> Spot:
    """Only the last window comes again, even if the cursor is many windows old, as that of another rank may be."""
    cursor = parse_cursor(PartCursor, spot.bookmark.cursor) or PartCursor(Bookmark(None, 0), 0, 0)
    rows_out = cursor.rows_out + spot.rows
    in_last_window = rows_out % (shuffle.most_rows_held or 1)
    below = spot.moved_to(shuffle.input, cursor.input, spot.again + in_last_window)
    return with_fields(below, rows_after=rows_out - in_last_window, is_in_block=rows_out == in_last_window)


def _without_overwritten_bookmarks(interleave: CombinationPlan, spot: Spot) -> Spot:
    """The first release could save a cursor from before an input ran out with that input's bookmark from after.

    Its true bookmark lies after as many rows as it had been drawn.
    """
    cursor = draw_cursor(spot)
    lost = [name for name, each in cursor.bookmarks.items() if each == _SECOND_PASS and name not in cursor.spent]
    if not lost:
        return spot
    drawn = _count_draws(interleave, spot, cursor.draws)
    cursor = replace(cursor, bookmarks=cursor.bookmarks | {name: Bookmark(None, drawn[name]) for name in lost})
    return with_fields(spot, bookmark=Bookmark(cursor, spot.bookmark.rows))


def _count_draws(interleave: CombinationPlan, spot: Spot, draws: int) -> Counter[str]:
    """How many of a lane's first draws fell on each input."""
    schedule, names = weights_of(interleave), list(interleave.inputs)
    if schedule is None:
        return Counter({name: len(range(turn, draws, len(names))) for turn, name in enumerate(names)})
    drawn: Counter[str] = Counter()
    order = LaneOrder(spot.number, spot.lanes, interleave.turn_length)
    for first in range(0, draws, DRAWS):
        drawn.update(pick_by_weight(order, first, [(0, schedule)], ()))
    return drawn


def _with_bound_for_exclusions(level: Level, fresh: State) -> Level:
    """A bookmark's rows cannot be counted off through a file that is left out now, or was then. They may come again."""
    source = level.node
    assert isinstance(source, SourcePlan)
    was_excluded_otherwise = source.exclusion and source.exclusion not in fresh.fingerprint.get(source.branch, ())
    excludes_now = any(line.startswith("exclude(") for lines in fresh.fingerprint.values() for line in lines)
    if not was_excluded_otherwise and not excludes_now:
        return level
    spots = []
    for spot in level.spots:
        places: ShardsCursor = parse_cursor(ShardsCursor, spot.bookmark.cursor) or ()
        uncertain = sum(place.rows for place in places)
        spots.append(with_fields(spot, again=spot.again + uncertain, is_in_block=False))
    return level._replace(spots=spots)
