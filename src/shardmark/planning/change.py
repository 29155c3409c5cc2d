"""Makes of a saved state one that goes on under another recipe, other lanes or another batch size, and loses no row.

It takes the gentlest way that will do. If nothing has changed, all cursors stay. They also stay under new weights
(weights.py) and in turns of another length. After any other change a fresh plan starts on what is left (restart.py).
"""

import math
from dataclasses import dataclass
from dataclasses import replace as with_fields

import msgspec
from msgspec.structs import replace

from shardmark.checkpoint.fingerprint import changes, outermost, weights_line
from shardmark.checkpoint.plan import (
    Kind,
    MixturePlan,
    NodePlan,
    OldLanesPlan,
    Plan,
    SourcePlan,
    StagePlan,
    UnreadPlan,
    find,
    main_mixture,
)
from shardmark.checkpoint.state import Fingerprint, LaneCursor, LastChange, State, Totals
from shardmark.errors import StateMismatchError
from shardmark.order.seeds import digest
from shardmark.planning import matching, weights
from shardmark.planning.planner import Planner
from shardmark.planning.restart import Restart
from shardmark.planning.shapes import of_recipe, shape_of
from shardmark.planning.spots import (
    Level,
    Notes,
    all_levels,
    as_old_lanes,
    draw_cursor,
    levels_below,
    spots_of,
    top_level,
    undealt,
)
from shardmark.sources.source import Source

_MOST_ROWS_A_SAMPLE = 1 << 20


@dataclass(frozen=True)
class ChangeReport:
    """What `load_state_dict(state, strict=False)` or `change` found. No row that was still to come is lost.

    Attributes:
        changes: A line for each.
        max_repeated_rows: A bound on the delivered rows that come again. The real number is often far lower.

    Example:
        ```python
        print(loader.load_state_dict(state, strict=False))
        ```
    """

    changes: tuple[str, ...]
    max_repeated_rows: int

    def __str__(self) -> str:
        return "\n".join([*self.changes, f"at most {self.max_repeated_rows:,} rows come again"])


NO_CHANGE = ChangeReport((), 0)


class Change:
    """``fresh`` is the state that today's recipe would start from, on the lanes that the run is to have.

    ``tops`` are the levels from which to go down. By default they are those of the saved plan. A migration gives
    others, and then rows may be held out and numbered anew.
    """

    def __init__(self, saved: State, fresh: State, planner: Planner, tops: list[Level] | None = None) -> None:
        self._mends_faults = tops is not None
        self._saved = saved
        self._fresh = fresh
        self._planner = planner
        self._tree = saved.plan.tree and weights.with_noted_draws(saved, saved.plan.tree)
        if tops is None:
            _require_known_position(saved)
        self._tops = [top_level(saved, self._tree)] if self._tree else list(tops or ())
        self._tops += [Level(of_recipe(each), spots_of(each, each.lanes)) for each in saved.plan.parked.values()]
        self._old_sources = [each for top in self._tops for each in find(top.node, SourcePlan, ordinary=True)]
        self._matches = self._match_sources()
        self._notes = self._read_notes()

    def keeping_cursors(self) -> State | None:
        """The state with all its cursors, if at most a mixture's weights and sources have changed."""
        tree, outline = self._tree, self._planner.outline()
        is_renamed = any(old != match.branch for old, match in self._matches.items())
        if tree is None or is_renamed or self._saved.lanes != self._fresh.lanes:
            return None
        state = self._with_todays_recipe(self._saved.copy())
        if shape_of(tree) == shape_of(outline):
            return state
        if shape_of(tree, with_main_mixture=False) != shape_of(outline, with_main_mixture=False):
            return None

        reweighting = weights.Reweighting(state, tree, outline, self._exact_level_of_mixture(tree))
        added_inputs = self._plan_inputs(reweighting.added, tree) if reweighting.is_possible() else None
        if added_inputs is None:
            return None
        state.plan = replace(state.plan, tree=reweighting.apply(added_inputs))
        state.last_change = replace(state.last_change or LastChange(0), position=state.position)
        state.cursors = {lane: _without_notes_from(state.position, each) for lane, each in state.cursors.items()}
        return in_new_turns(state, state.plan) if state.ends else state  # the lanes may now end elsewhere

    def restarted(self, functions_are_same: bool = True) -> tuple[State, int]:
        """The state of a fresh plan that starts on what is left, and a bound on the rows that come again."""
        saved, fresh = self._saved, self._fresh
        tops = list(map(self._as_of_today, self._tops))
        levels = [level for top in tops for level in all_levels(top, self._notes)]
        sources = {match.branch: match.source for match in self._matches.values()}
        restart = Restart(levels, sources, saved.lanes == fresh.lanes, functions_are_same, self._mends_faults)
        plan = self._planner.completed(fresh.plan)
        tree = plan.tree
        assert tree
        if mixture := main_mixture(tree):
            tree = weights.with_main_mixture(tree, drawn_before=self._count_drawn(mixture, levels))
        tree = restart.join(tree, fresh.lanes)
        parked = self._parked(tops, levels, sources)

        state = self._with_todays_recipe(replace(saved, known=saved.position, ends={}, dropped={}))
        in_order_1 = state.plan.began_in_order_1
        state.plan = replace(plan, tree=tree, began_at=saved.position, parked=parked, began_in_order_1=in_order_1)
        first_lane = _next_lane(saved) if saved.lanes == fresh.lanes else 0
        state.cursors = dict(enumerate(self._first_cursors(first_lane, plan.turn_length)))
        origin = digest(msgspec.json.encode(state.plan).decode())
        state.last_change = LastChange(saved.position, saved.position - first_lane * plan.turn_length, True, origin)
        return state, self._at_most_delivered(restart.rows_again)

    def lines(self) -> tuple[str, ...]:
        """What has changed, for people to read."""
        saved, fresh = self._saved, self._fresh
        names = {outermost(old): outermost(match.branch) for old, match in self._matches.items()}
        lines = [f"the lanes were {saved.lanes} and are {fresh.lanes}"] if saved.lanes != fresh.lanes else []
        for old, (branch, _, added) in self._matches.items():
            lines += [f"source {old or 'data'!r} goes on as {branch or 'data'!r}"] * (old != branch)
            lines += [f"source {branch or 'data'!r} has {len(added)} more files"] * bool(added)
        then, now = (sorted(each.weights[0][1]) if each.weights else [] for each in (saved, fresh))
        lines += [f"source {name!r} is no longer read" for name in then if name not in names]
        lines += [f"source {name!r} starts from its beginning" for name in now if name not in names.values()]

        lines += changes(*self._comparable_fingerprints())
        if fresh.weights and saved.weights != fresh.weights:
            lines.append(weights_line(fresh.weights))
        return tuple(lines)

    def _comparable_fingerprints(self) -> tuple[Fingerprint, Fingerprint]:
        """The saved one and today's, of the branches that both have, under today's names."""
        saved, now = self._saved.fingerprint, dict(self._fresh.fingerprint)
        then = {name: lines for name, lines in saved.items() if not name or name not in self._matches}
        for old, (branch, _, added) in self._matches.items():
            first = 1 if added else 0  # the line of the files, whose number has a line of its own in the report
            lines, now[branch] = saved.get(old, [])[first:], now.get(branch, [])[first:]
            if branch and not old:  # the whole recipe has become one source of a mixture
                then[""], now[""] = lines, now.pop(branch) + now[""]
            elif old and not branch:  # the other way round
                then[""] = lines + then[""]
            else:
                then[branch] = lines
        shared = then.keys() & now.keys()
        return {name: then[name] for name in shared}, {name: now[name] for name in shared}

    def _match_sources(self) -> matching.Matches:
        builder = self._planner.builder
        todays = matching.todays_sources(builder)
        for unread in (each for top in self._tops for each in find(top.node, UnreadPlan)):
            if unread.branch in {"", *map(outermost, todays)} and not (unread.branch == "" and self._fresh.weights):
                raise matching.other_data([f"the state has {unread.saved.lines['']}"])
        matches = matching.match_sources(self._old_sources, todays)
        matching.check_matches(matches, self._saved, self._fresh)
        for old in {each.branch: each for each in reversed(self._old_sources)}.values():
            match = matches.get(old.branch)
            if match and self._mends_faults and match.source.before_skips:  # the old skip went by lanes
                builder.prepare(match.branch, match.source.before_skips, old)
            elif match and (old.extent or old.held_out or match.source.holdouts):
                matching.check_same_rows_held_out(match, old, builder)
            if match:
                matching.check_same_indices(match, old)
        return matches

    def _read_notes(self) -> Notes:
        mixture = next(filter(None, (main_mixture(top.node) for top in self._tops)), None)
        passes: dict[str, int] = {}
        for cursor in self._saved.cursors.values():
            for name, totals in cursor.totals.items():
                passes[self._todays_name(name)] = max(passes.get(self._todays_name(name), 0), totals.passes)
        return Notes(weights.noted_first_draws(self._saved, mixture), passes)

    def _todays_name(self, old_branch: str) -> str:
        return self._matches[old_branch].branch if old_branch in self._matches else old_branch

    def _with_todays_recipe(self, state: State) -> State:
        """What a state knows of a dropped source stays, so that it is checked when it comes back."""
        fresh, renamed = self._fresh, {outermost(old) for old in self._matches}
        stays = {name for name in state.fingerprint if fresh.weights and name and outermost(name) not in renamed}
        state.fingerprint = {name: state.fingerprint[name] for name in sorted(stays)} | fresh.fingerprint
        state.contents = {name: each for name, each in state.contents.items() if name in stays} | fresh.contents
        options = {name: each for name, each in state.reader_options.items() if name in stays}
        state.reader_options, state.weights = options | fresh.reader_options, fresh.weights
        state.plan = replace(state.plan, seeds=fresh.plan.seeds, date=fresh.plan.date)
        return state

    def _exact_level_of_mixture(self, tree: NodePlan) -> Level | None:
        """None unless each of the mixture's draws has become one sample of the same lane."""
        root = self._planner.builder.root
        keeps_count = all(node.keeps_count for node in list(root.main_line())[:-1])
        has_skipped = any(totals.skipped_rows for totals in self._saved.totals().values())
        if weights.buffers_draws(tree) or not keeps_count or (has_skipped and weights.stages_above(tree)):
            return None
        levels = all_levels(self._tops[0], self._notes)
        level = undealt(next(level for level in levels if isinstance(level.node, MixturePlan)))
        return level if len(level.spots) == self._saved.lanes else None

    def _plan_inputs(self, names: set[str], tree: NodePlan) -> dict[str, NodePlan] | None:
        """Of sources that join the mixture. None if a fresh plan would run the mixture as other teams."""
        if not names:
            return {}
        old, new = main_mixture(tree), main_mixture(self._planner.plan(self._saved.lanes, self._saved.turn_length))
        assert old and new
        return {name: new.inputs[name] for name in sorted(names)} if old.lanes == new.lanes else None

    def _as_of_today(self, level: Level) -> Level:
        nodes = {id(spot.node): spot.node for spot in level.spots}
        nodes = {identity: matching.as_of_today(node, self._matches) for identity, node in nodes.items()}
        spots = [with_fields(spot, node=nodes[id(spot.node)]) for spot in level.spots]
        return Level(of_recipe(matching.as_of_today(level.node, self._matches)), spots, level.passes)

    def _count_drawn(self, mixture: MixturePlan, levels: list[Level]) -> int:
        """The samples or tokens so far, from which a schedule of weights counts on."""
        if mixture.by_tokens:
            return sum(totals.tokens for totals in self._saved.totals().values())
        for node, spots, _ in reversed(levels):
            if isinstance(node, MixturePlan) and node.is_main and not node.by_tokens:
                return node.drawn_before + sum(draw_cursor(spot).draws + spot.rows for spot in spots)
        return self._saved.position

    def _parked(self, tops: list[Level], levels: list[Level], kept: dict[str, Source]) -> dict[str, OldLanesPlan]:
        """Where the sources of a mixture stand that today's recipe lacks."""
        candidates = list(tops[len(tops) - len(self._saved.plan.parked) :])
        mixtures = [level for level in levels if isinstance(level.node, MixturePlan) and level.node.is_main]
        candidates += levels_below(mixtures[-1], self._notes).values() if mixtures else tops
        parked = {}
        for level in candidates:
            branches = [each.branch for each in find(level.node, SourcePlan)]
            branches += [each.branch for each in find(level.node, UnreadPlan)]
            if branches[0] and not kept.keys() & branches:
                parked[outermost(branches[0])] = as_old_lanes(level)
        return parked

    def _first_cursors(self, first_lane: int, turn_length: int) -> list[LaneCursor]:
        """They point at the start of the fresh plan, and take over the old lanes' totals and progress."""
        lanes = self._fresh.lanes
        done = {"": round(self._saved.progress().get("", 0) / lanes, 9)}
        cursors = [LaneCursor(turn_length * (lane < first_lane), None, {}, {}, done) for lane in range(lanes)]
        for lane, old in self._saved.cursors.items():
            totals = cursors[lane % lanes].totals
            for name, each in old.totals.items():
                totals[self._todays_name(name)] = each.plus(totals.get(self._todays_name(name), Totals()))
        return cursors

    def _at_most_delivered(self, rows: float) -> int:
        """No more can come again than were delivered. Rows that a removed stage had skipped may count as passed.

        A sample may hold rows that are not counted yet: the end of one, or a batch whose first output is still to come.
        """
        saved, totals = self._saved, self._saved.totals().values()
        stages = (stage for top in self._tops for stage in find(top.node, StagePlan))
        batches = [stage.most_rows_in_one for stage in stages if stage.calls_function and stage.kind is Kind.REGROUPS]
        uncounted = saved.position * math.prod(size or _MOST_ROWS_A_SAMPLE for size in batches)
        behind = saved.position - saved.shift - sum(cursor.count for cursor in saved.cursors.values())
        delivered = sum(each.rows for each in totals) + uncounted + behind * _MOST_ROWS_A_SAMPLE
        return math.ceil(min(rows + sum(each.skipped_rows for each in totals), delivered))


def in_new_turns(state: State, plan: Plan) -> State:
    """The same lanes with the same cursors, which from here on take turns of the length that this plan has.

    The lanes' samples are numbered anew, as if a round had reached the lane that is next. Lanes find their ends again.
    """
    _require_known_position(state)
    first_lane, turn_length = _next_lane(state), plan.turn_length
    gained = [turn_length * (lane < first_lane) - count for lane, count in state.lane_counts().items()]
    cursors = [state.cursors.get(lane) or LaneCursor() for lane in range(state.lanes)]
    tree = state.plan.tree
    if tree and (mixture := main_mixture(tree)):
        moved = (replace(each, samples=tuple(map(sum, zip(each.samples, gained)))) for each in mixture.weights)
        tree = weights.with_main_mixture(tree, weights=tuple(moved))
    origin = state.last_change.digest if state.last_change else ""
    return replace(
        state,
        plan=replace(plan, tree=tree),
        cursors={lane: replace(each, count=each.count + gained[lane]) for lane, each in enumerate(cursors)},
        ends={},
        dropped={},
        last_change=LastChange(state.position, state.position - first_lane * turn_length, True, origin),
    )


def _require_known_position(state: State) -> None:
    if state.known != state.position or state.plan.tree is None:
        raise StateMismatchError("The state was saved right after a seek. Take a step before you change the run.")


def _next_lane(state: State) -> int:
    """So that frequent changes do not favour the first lanes."""
    return 0 if state.ends else (state.position - state.shift) // state.turn_length % state.lanes


def _without_notes_from(position: int, cursor: LaneCursor) -> LaneCursor:
    """A second change at one position replaces the first."""
    return replace(cursor, first_draws={at: draws for at, draws in cursor.first_draws.items() if at < position})
