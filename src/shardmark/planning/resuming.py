"""From a saved state of any format to the one that today's recipe goes on from, strictly or after a change."""

from collections.abc import Callable

from msgspec.structs import replace

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.fingerprint import changes, check_same_recipe, option_lines, outermost, weights_line
from shardmark.checkpoint.plan import DealPlan, find, main_mixture
from shardmark.checkpoint.state import State
from shardmark.errors import StateMismatchError, warn
from shardmark.planning import matching, migration, weights
from shardmark.planning.change import NO_CHANGE, Change, ChangeReport
from shardmark.planning.faulty_orders import (
    Faults,
    has_read_other_members,
    warn_of_marked_padding,
    with_retiring_sources,
)
from shardmark.planning.order1 import alone
from shardmark.planning.order1 import migration as order1
from shardmark.planning.order1.recipe import has_begun
from shardmark.planning.planner import Planner
from shardmark.planning.shapes import shape_of
from shardmark.planning.spots import Level

MAX_TURN_LENGTH = 1 << 24
"""The longest turn of a loaded state, unless this loader's own batches are longer."""


def resume_strictly(saved: State, fresh: State, planner: Planner) -> State:
    """``fresh`` is the state that today's recipe would start from. Only a mixture's weights and sources may differ."""
    check_same_recipe(with_retiring_sources(saved, fresh), fresh)
    _check_no_source_is_renamed(saved, fresh)
    saved = _unless_useless(saved, fresh, planner)
    if (levels := _bring_up_to_date(saved, fresh, planner)) is not None:
        return _restart_old_state(saved, fresh, planner, levels)[0]
    if saved.weights == fresh.weights:
        saved.fingerprint |= fresh.fingerprint
        saved.contents |= fresh.contents
        saved.reader_options |= fresh.reader_options
        return _validated(saved, planner)
    require(saved.weights and fresh.weights, "its weights do not fit the recipe")
    if not saved.position:
        return _start_of_epoch(
            saved, replace(fresh, plan=replace(fresh.plan, turn_length=saved.plan.batch_size)), planner
        )

    change = Change(saved, fresh, planner)
    if state := change.keeping_cursors():
        return _validated(state, planner)
    _check_no_buffered_source_is_dropped(saved, fresh)
    state, rows_again = change.restarted()
    if rows_again:
        warn(f"The mixture starts afresh for its new sources or weights, and at most {rows_again:,} rows come again.")
    return _validated(state, planner)


def resume_changed(
    saved: State, fresh: State, planner: Planner, has_same_functions: Callable[[State], bool]
) -> tuple[State, ChangeReport]:
    """``has_same_functions`` tells whether the rows that a state's cursors pass over are still the same."""
    if not saved.position and (lines := _lines_at_start(saved, fresh)):
        return _start_of_epoch(saved, fresh, planner), ChangeReport(lines, 0)
    saved = _unless_useless(saved, fresh, planner)
    if (levels := _bring_up_to_date(saved, fresh, planner)) is not None:
        return _restart_old_state(saved, fresh, planner, levels)
    if (saved.plan.tree is None or saved.known != saved.position) and not _lines_at_start(saved, fresh):
        return _validated(saved, planner), NO_CHANGE

    change = Change(saved, fresh, planner)
    kept = change.keeping_cursors()
    state, rows_again = (kept, 0) if kept else change.restarted()
    if has_same_functions(_validated(state, planner)):
        return state, ChangeReport(change.lines(), rows_again)
    state, rows_again = change.restarted(functions_are_same=False)
    return _validated(state, planner), ChangeReport((*change.lines(), "a map or filter gives other rows"), rows_again)


def _start_of_epoch(saved: State, fresh: State, planner: Planner) -> State:
    """Of today's recipe, for a state that has no cursor to keep."""
    holdouts = matching.holdouts_for_next_epoch(saved, planner) if saved.epoch else ()
    return replace(fresh, plan=replace(fresh.plan, earlier_holdouts=holdouts)).at_start(saved.epoch)


def _unless_useless(saved: State, fresh: State, planner: Planner) -> State:
    """The saved state, or the start of its epoch if its cursors point into other data than was asked for."""
    return fresh.at_start(saved.epoch) if saved.old_plan and has_read_other_members(saved, planner) else saved


def _bring_up_to_date(saved: State, fresh: State, planner: Planner) -> list[Level] | None:
    """Returns levels if the state is in an order that no longer runs, so that a new plan must start from those."""
    turn_length = max([saved.turn_length, *(deal.turn_length or 0 for deal in find(saved.plan.tree, DealPlan))])
    require(turn_length <= max(MAX_TURN_LENGTH, fresh.turn_length), f"it has turns of {turn_length:,} samples")
    saved.plan = replace(saved.plan, seeds=fresh.plan.seeds, date=fresh.plan.date)
    if saved.old_plan is None:
        migration.complete_plan(saved, fresh, planner)
        return None
    warn_of_marked_padding(saved)
    repeated_too_often = with_retiring_sources(saved, fresh).fingerprint != saved.fingerprint
    levels = (order1.migrate if saved.old_plan.order == 1 else migration.migrate)(saved, fresh, planner)
    if levels is not None or saved.plan.tree is None:
        return levels

    faults = Faults(saved, planner)
    if not faults and not repeated_too_often:
        return None
    if faults.moves_a_holdout:
        warn(
            "The state was saved while take and skip picked their rows in another way, so the holdout is now another. "
            "Some of its rows may have been trained on, and some that were held out will be."
        )
    levels = faults.levels() if has_begun(saved) else None
    saved.plan = replace(saved.plan, tree=None)
    if levels is None:
        saved.cursors, saved.fingerprint = {}, fresh.fingerprint
    return levels


def _restart_old_state(saved: State, fresh: State, planner: Planner, levels: list[Level]) -> tuple[State, ChangeReport]:
    change = Change(saved, fresh, planner, levels)
    is_a_part = alone.is_one_of_several(saved)
    state, rows_again = alone.restarted(saved, fresh, planner, levels) if is_a_part else change.restarted()
    warn(
        "The state was saved in an order that this release no longer runs, so the rest of the epoch comes in today's. "
        f"No row is lost, and at most {rows_again:,} come again."
    )
    return _validated(state, planner), ChangeReport((*change.lines(), "the order is that of this release"), rows_again)


def _lines_at_start(saved: State, fresh: State) -> tuple[str, ...]:
    """What differs, where there is no cursor to keep."""
    lines = changes(saved.fingerprint, fresh.fingerprint)
    lines += changes(option_lines(saved, fresh), option_lines(fresh, saved))
    then, now = ({name: [each.digest] for name, each in state.contents.items()} for state in (saved, fresh))
    lines += ["the files have other contents"] * any(then[name] != now[name] for name in then.keys() & now.keys())
    lines += [f"the lanes were {saved.lanes} and are {fresh.lanes}"] * (saved.lanes != fresh.lanes)
    if fresh.weights and saved.weights != fresh.weights:
        lines.append(weights_line(fresh.weights))
    return tuple(lines)


def _validated(state: State, planner: Planner) -> State:
    """Raise unless its plan fits the recipe, and its cursors fit the plan."""
    tree = state.plan.tree
    require(not (state.ends and planner.builder.root.endless), "it has dry lanes, and the stream is endless")
    if tree is None:
        require(not state.cursors, "it has cursors, and no plan")
        return state
    require(shape_of(tree) == shape_of(planner.outline()), "its plan does not fit its recipe")
    root = planner.builder.build(tree, state.lanes)
    for cursor in state.cursors.values():
        bookmark = cursor.parse_bookmark()
        if not (state.last_change and state.last_change.needs_cursors):  # then the samples were numbered anew
            require(bookmark.rows <= cursor.count, "a lane's cursor contradicts its count")
            require(bookmark.cursor is not None or bookmark.rows == cursor.count, "a lane's cursor is missing")
        root.validate(bookmark.cursor)
    return state


def _check_no_source_is_renamed(saved: State, fresh: State) -> None:
    """It would be taken for a new source, and start from its beginning."""
    gone = {name: lines for name, lines in saved.fingerprint.items() if name not in fresh.fingerprint}
    for name in sorted(fresh.fingerprint.keys() - saved.fingerprint.keys()):
        for old_name, lines in gone.items():
            has_same_contents = saved.contents.get(old_name) == fresh.contents.get(name)
            if lines == fresh.fingerprint[name] and has_same_contents and outermost(name) not in saved.fingerprint:
                raise StateMismatchError(
                    f"Source {name!r} has the same data and stages as the state's source {old_name!r}. "
                    "Give it its old name back."
                )


def _check_no_buffered_source_is_dropped(saved: State, fresh: State) -> None:
    tree, mixture = saved.plan.tree, main_mixture(saved.plan.tree)
    assert tree and mixture and saved.weights and fresh.weights
    todays = fresh.weights[0][1].keys()
    dropped = {name for _, each in saved.weights for name, weight in each.items() if weight} - todays
    if dropped and (weights.buffers_draws(tree) or mixture.by_tokens):
        raise StateMismatchError(
            f"The state draws on {sorted(dropped)}, and this mixture has {sorted(todays)}. The stages after mix, or a "
            "mixture by tokens, need a source for a while: keep it, and give it weight 0."
        )
