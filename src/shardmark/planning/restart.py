"""Makes a fresh plan go on from where the lanes of a saved one stood.

From the top of the fresh plan down, the first node that the saved plan had too, with all that lies below it, takes the
old lanes to their ends. A source that is dealt in another way gets their leftovers. All above starts afresh.
"""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from shardmark.checkpoint.cursor import Bookmark
from shardmark.checkpoint.plan import (
    CombinationPlan,
    ContinuedPlan,
    DealPlan,
    Kind,
    LeftoversPlan,
    MixturePlan,
    NodePlan,
    RepeatPlan,
    SourcePlan,
    StagePlan,
    find,
    inputs_of,
    main_mixture,
    with_inputs,
)
from shardmark.errors import StateMismatchError
from shardmark.planning.shapes import may_give_other_rows, of_recipe, shape_of
from shardmark.planning.spots import Level, Spot, as_old_lanes, count_rows_in
from shardmark.sources.source import Source


class _Joined(NamedTuple):
    node: NodePlan
    passes: int | None  # over it that are behind the lanes; None if none of its sources has been read before


class Restart:
    """``levels`` are all those of the saved plan, as of today. ``sources`` are those of today's that it had too.

    A migration ``mends_faults``: it deals every source anew, and a stage that counted rows in lanes counts them again.
    """

    def __init__(
        self,
        levels: Iterable[Level],
        sources: dict[str, Source],
        lanes_are_same: bool,
        functions_are_same: bool,
        mends_faults: bool,
    ) -> None:
        self.rows_again = 0.0
        """At most so many delivered rows come again, once ``join`` has been called."""
        self._sources = sources
        self._mends_faults = mends_faults
        self._lanes_are_same = lanes_are_same
        self._functions_are_same = functions_are_same
        self._by_shape: dict[Hashable, list[Level]] = {}
        self._by_source: dict[str, Level] = {}
        for level in levels:
            self._by_shape.setdefault(shape_of(level.node), []).append(level)
            if isinstance(level.node, SourcePlan):
                self._by_source[level.node.branch] = level

    def join(self, fresh: NodePlan, lanes: int) -> NodePlan:
        return self._join(fresh, lanes, is_repeated=False).node

    def _join(self, node: NodePlan, lanes: int, is_repeated: bool) -> _Joined:
        if not any(source.branch in self._sources for source in find(node, SourcePlan)):
            return _Joined(node, None)
        if level := self._level_to_keep(node, lanes):
            return self._with_old_lanes(node, lanes, level)
        if isinstance(node, SourcePlan):
            return self._join_source(node, lanes)
        if isinstance(node, StagePlan) and node.needs_file_order:
            return self._from_the_top(node)

        lanes = node.teams if isinstance(node, DealPlan) else lanes
        inputs = [self._join(each, lanes, is_repeated or isinstance(node, RepeatPlan)) for each in inputs_of(node)]
        node = with_inputs(node, [each.node for each in inputs])
        passes = min(each.passes for each in inputs if each.passes is not None)
        if not isinstance(node, RepeatPlan):
            return _Joined(node, passes)
        if node.times is None:
            return _Joined(replace(node, first_pass=passes), 0)
        # If the old lanes have made more passes than are now asked for, the one that they are in is the last.
        above, first_pass = divmod(passes, node.times or 1) if is_repeated else (0, max(0, min(passes, node.times - 1)))
        return _Joined(replace(node, first_pass=first_pass), above)

    def _from_the_top(self, node: NodePlan) -> _Joined:
        if not self._mends_faults:
            raise _cannot_change()
        self.rows_again = math.inf
        return _Joined(node, 0)

    def _level_to_keep(self, node: NodePlan, lanes: int) -> Level | None:
        if self._mends_faults and isinstance(of_recipe(node), SourcePlan):
            return None
        levels = [level for level in self._by_shape.get(shape_of(node), []) if _keeps_neighbours_alike(level, node)]
        stages = list(find(node, StagePlan))
        if not levels or (not self._functions_are_same and any(stage.calls_function for stage in stages)):
            return None
        # One lane cannot read several old ones in turn if those never end, and weights belong to a mixture's lanes.
        needs_own_lane = main_mixture(node) or any(repeat.times is None for repeat in find(node, RepeatPlan))
        for level in levels:
            has_same_lanes = all(spot.lanes == lanes for spot in level.spots)
            is_one_each = len({spot.number for spot in level.spots}) == len(level.spots)
            if has_same_lanes and (is_one_each or not needs_own_lane) and _knows_its_weights(level):
                return level
        is_fixed = isinstance(node, StagePlan) and node.needs_file_order
        may_keep = not isinstance(node, DealPlan) and (self._lanes_are_same and not is_fixed) and not needs_own_lane
        return levels[-1] if may_keep else None

    def _with_old_lanes(self, node: NodePlan, lanes: int, level: Level) -> _Joined:
        if may_give_other_rows(node):
            level = level._replace(spots=[spot.without_unchecked_rows() for spot in level.spots])
        self.rows_again += _count_source_rows(level.node, sum(spot.again for spot in level.spots), len(level.spots))
        readers = min(lanes, max((spot.lanes for spot in level.spots), default=lanes))
        rest: NodePlan = as_old_lanes(level, readers)
        if readers < lanes:
            rest = DealPlan(rest, readers)
        return _Joined(ContinuedPlan(rest, node), level.passes)

    def _join_source(self, node: SourcePlan, lanes: int) -> _Joined:
        level = self._by_source.get(node.branch)
        if level is None:  # it lay under a node that needs file order
            return self._from_the_top(node)
        if not self._sources[node.branch].has_sizes:  # it can only be read as before
            return self._with_old_lanes(node, lanes, level)
        assert isinstance(level.node, SourcePlan)
        self.rows_again += sum(map(_count_rows_again, level.spots))
        spots = [spot.moved_to(spot.node, Bookmark(spot.bookmark.cursor, spot.rows), 0) for spot in level.spots]
        old = as_old_lanes(level._replace(spots=spots))
        leftovers = LeftoversPlan(old.nodes, tuple(old.lanes), node, new_files=level.node.added_since)
        return _Joined(ContinuedPlan(leftovers, node), level.passes)


def _keeps_neighbours_alike(level: Level, node: NodePlan) -> bool:
    """A batched function that is new above a node needs its sources to be read in another way."""
    then, now = (find(each, SourcePlan, ordinary=True) for each in (level.node, node))
    kept = {source.branch for source in then if source.consecutive}
    return all(source.branch in kept for source in now if source.consecutive)


def _knows_its_weights(level: Level) -> bool:
    """Whether its plan says where each change of weights began. The lanes' own notes of that are not kept."""
    nodes = {id(spot.node): spot.node for spot in level.spots}.values()
    return all(change.first_draws for node in nodes for each in find(node, MixturePlan) for change in each.weights[1:])


def _count_rows_again(spot: Spot) -> float:
    """Of a spot in a source. Leftovers begin within a piece only if the source is unshuffled."""
    source = of_recipe(spot.node)
    assert isinstance(source, SourcePlan)
    return spot.again + (0 if spot.is_in_block and not source.shuffling else spot.rows)


def _count_source_rows(plan: NodePlan, rows: float, lanes: int) -> float:
    """At most so many rows of the sources went into so many rows of a node, or were under way in so many lanes."""
    match node := of_recipe(plan):
        case StagePlan() if node.kind is Kind.REGROUPS:
            return _count_source_rows(node.input, count_rows_in(node, rows + lanes), lanes)
        case StagePlan() | RepeatPlan():
            return _count_source_rows(node.input, rows, lanes)
        case CombinationPlan() | MixturePlan():
            return sum(_count_source_rows(each, rows, lanes) for each in node.inputs.values())
    return rows


def _cannot_change() -> StateMismatchError:
    return StateMismatchError(
        "A take, a skip or with_indices counts rows through the stages below it, so in mid-epoch neither it nor those "
        "can change. Go on without the change, or start a new epoch."
    )
