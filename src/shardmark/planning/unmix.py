"""Goes down from a saved mixture to its sources, for a change of recipe."""

from collections import Counter

from shardmark.checkpoint.comparison import source_names
from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.planning.rewind import Spot
from shardmark.stages.combination import DRAWS, FIRST_DRAW, DrawCursor, LaneOrder, pick_by_weight
from shardmark.stages.token_mix import TokenDrawCursor


def split_among_sources(state: State, spots: list[Spot], cursors: list[LaneCursor]) -> dict[str, list[Spot]]:
    """``spots`` are in the mixture's rows. Those of its block that are used are told apart by drawing them again."""
    names = source_names(state)
    by_tokens = state.fingerprint[""][0] != "mix"
    can_retire = any("repeat(None)" not in state.fingerprint[name] for name in names)
    by_source: dict[str, list[Spot]] = {name: [] for name in names}
    for index, (spot, lane) in enumerate(zip(spots, cursors)):
        cursor = parse_cursor(TokenDrawCursor if by_tokens else DrawCursor, spot.bookmark.cursor) or FIRST_DRAW
        first, *later = state.weight_changes
        used: Counter[str] = Counter()
        if by_tokens or can_retire or any(change.position not in lane.first_draws for change in later):
            spot = spot.given_up()  # its draws depend on more than their numbers
        else:
            schedules = [(0, first.schedule), *((lane.first_draws[each.position], each.schedule) for each in later)]
            for start in range(0, spot.bookmark.rows, DRAWS):
                picks = pick_by_weight(LaneOrder(index, len(spots), state.run), cursor.draws + start, schedules)
                used.update(picks[: spot.bookmark.rows - start])
        for name in names:
            bookmark = cursor.bookmarks.get(name, START)
            moved = Bookmark(bookmark.cursor, bookmark.rows + used[name]) if used[name] else bookmark
            by_source[name].append(Spot(moved, spot.again))
    return by_source
