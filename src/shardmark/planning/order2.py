"""Arranges a recipe so that neither its files nor its number of lanes decide what is learned.

1. A repeat moves below ``pack``, so that a pass's last tokens go into the next.
2. A node that has too little data for the lanes runs as fewer, and ``DealOut`` deals its rows to all.
3. Shuffled sources and concatenations are read by progress.
"""

from typing import Any

from msgspec.structs import replace

from shardmark.checkpoint.chain import Above
from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.state import State
from shardmark.order.layout import Spread
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.node import AnyNode, BlockStage, SingleInput
from shardmark.planning.teams import Planner, has_sizes, is_small
from shardmark.sources.by_progress import ByProgress
from shardmark.sources.in_order import InOrder
from shardmark.sources.source import Source
from shardmark.stages.concatenate import Concatenate, MergeByProgress
from shardmark.stages.deal_out import DealOut
from shardmark.stages.file_order import ByOrder, FileOrder
from shardmark.stages.interleave import Interleave
from shardmark.stages.pack import ConcatPack, Pack
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.slice import Slice
from shardmark.stages.tokenize import Tokenize
from shardmark.stages.transform import Transform

_SPREAD = 10
_SEEKING_PLACES_IN_ALL = 640  # each costs requests at the start, and many lanes mix a step well among themselves
_STREAMS_IN_ALL = 10_240  # the same for whole files, each of which is a request to the Hub's resolver
_MOST_OPEN_PLACES = 256  # of small data, in one process


class Decisions:
    """What depends on a look at the data. The state's decisions hold, and a planner adds those that it lacks."""

    def __init__(self, state: State, planner: Planner | None) -> None:
        self._state = state
        self._planner = planner
        self.are_final = planner is not None
        self.bottoms: dict[str, Above] = {}  # how the outermost source or combination of each branch is read

    def count_teams(self, node: AnyNode, above: Above) -> int:
        """As how many lanes a node is to run: a divisor of ``above.lanes``."""
        decided = self._state.teams
        if above.name not in decided and self._planner:
            is_mixed = bool(above.shuffling) or above.needs_equal_lanes
            if (teams := self._planner.count_teams(node, above.lanes, above.shuffling, is_mixed)) is not None:
                decided[above.name] = teams
        teams = decided.get(above.name, above.lanes)
        require(above.lanes % teams == 0, "its teams do not divide its lanes")
        return teams

    def count_affordable_places(self, source: Source, above: Above) -> int:
        """That a lane or a team can keep open."""
        decided = self._state.spreads
        if above.name not in decided and self._planner:
            members = min(LANES_PER_RANK, above.all_lanes // above.lanes)
            decided[above.name] = min(
                _MOST_OPEN_PLACES, self._planner.count_affordable_places(source, members, above.is_sliced)
            )
        return decided.get(above.name, 1)


def simplify(node: AnyNode) -> AnyNode:
    """The part of the arrangement that needs no decision of the state."""
    if isinstance(node, ByOrder):
        return simplify(node.order_2)
    if isinstance(node, Source):
        return node.in_order_2()
    node = node.with_inputs({name: simplify(each) for name, each in node.inputs().items()})
    return _sink(node) if isinstance(node, Repeat) and node.times != 0 else node


def arrange(node: AnyNode, above: Above, decisions: Decisions) -> AnyNode:
    """``node`` must be simplified.

    The deal comes after the shuffles and repeats on top of a node, which do better on a team's rows as a whole. It
    comes before their block stages, which may decode. No choice may depend on those: releases of datasets differ there.
    """
    stages: list[tuple[SingleInput[Any], Above]] = []
    at_bottom = above
    while isinstance(node, Shuffle | Repeat | BlockStage):
        stages.insert(0, (node, at_bottom))
        node, at_bottom = node.parent, _below(node, "", at_bottom)
    teams = decisions.count_teams(node, at_bottom)
    is_dealt = teams < above.lanes

    node = arrange_inputs(node, replace(at_bottom, lanes=teams), decisions)
    for stage, at_stage in stages:
        # Under a shuffled concatenation a shuffle adds nothing, and would hide its input's progress.
        is_needless = isinstance(stage, Shuffle) and at_stage.needs_progress
        if not is_needless and not (is_dealt and isinstance(stage, BlockStage)):
            node = stage.with_parent(node)
    if is_dealt:
        node = DealOut(node, teams, by_runs=above.feeds_samples)
        for stage, _ in stages:
            node = stage.with_parent(node) if isinstance(stage, BlockStage) else node
    return node


def is_bottom(node: AnyNode) -> bool:
    """Whether a chain begins with it: what lies below cannot change in mid-epoch."""
    return not isinstance(node, SingleInput) or isinstance(node, FileOrder | Slice)


def arrange_inputs(node: AnyNode, above: Above, decisions: Decisions) -> AnyNode:
    if is_bottom(node):
        decisions.bottoms.setdefault(above.branch, above)
    if isinstance(node, Source):
        return _reading(node, above, decisions)
    if isinstance(node, Concatenate) and above.shuffling and _tells_progress(node):
        node = MergeByProgress(node.sources, node.label)
    inputs = {name: arrange(each, _below(node, name, above), decisions) for name, each in node.inputs().items()}
    return node.with_inputs(inputs)


def _below(node: AnyNode, name: str, above: Above) -> Above:
    """What the input of this name must know."""
    if isinstance(node, BlockStage):
        return above
    below = replace(above, branch=branch_name(above.branch, name), depth=0 if name else above.depth + 1)
    below = replace(below, feeds_shuffle=False, feeds_samples=above.feeds_samples and is_one_for_one(node))
    if isinstance(node, Shuffle) and not above.needs_progress:
        return replace(below, shuffling=node.shuffling, feeds_shuffle=True)
    if isinstance(node, Slice):
        return Above(above.lanes, above.lanes, below.branch, below.depth, feeds_samples=False, is_sliced=True)
    if isinstance(node, FileOrder):
        return replace(below, shuffling=None)
    if isinstance(node, MergeByProgress):
        return replace(below, needs_progress=True)
    if isinstance(node, Repeat) or (isinstance(node, Interleave) and not isinstance(node, Concatenate)):
        return replace(below, needs_equal_lanes=True)
    return below


def _reading(source: Source, above: Above, decisions: Decisions) -> AnyNode:
    if not has_sizes(source):
        return source
    if above.shuffling is None:
        return InOrder(source, Spread(), above.needs_equal_lanes)
    window = above.shuffling.buffer_size if above.feeds_shuffle else 0
    scatters = is_small(source.nbytes)
    spread = _spread(source, above, decisions.count_affordable_places(source, above))
    return ByProgress(source, spread, above.needs_equal_lanes, scatters, window, above.needs_progress)


def _spread(source: Source, above: Above, affordable: int) -> Spread:
    """A team has the places of all its lanes. Of small data, all files are open at once."""
    given = above.shuffling and above.shuffling.spread
    if not is_small(source.nbytes):
        in_all = _SEEKING_PLACES_IN_ALL if source.reader.access() == "seeking" else _STREAMS_IN_ALL
        places = given or max(1, min(_SPREAD, affordable, in_all // above.all_lanes))
        return Spread(places, places)
    members = above.all_lanes // above.lanes
    cuts = min(_MOST_OPEN_PLACES, (given or _SPREAD) * members)
    teams_in_a_process = min(above.lanes, max(1, LANES_PER_RANK // members))
    return Spread(cuts, cuts if given else min(affordable, max(cuts, _MOST_OPEN_PLACES // teams_in_a_process)))


def _sink(repeat: Repeat) -> AnyNode:
    """Move a repeat below the stages that do not care where a pass ends, and below a ``pack`` that would drop there."""
    stage = repeat.parent
    drops = isinstance(stage, ConcatPack) and stage.packing.remainder == "drop"
    if isinstance(stage, SingleInput) and not stage.endless and (drops or is_one_for_one(stage)):
        return stage.with_parent(_sink(Repeat(stage.parent, repeat.times)))
    return repeat


def is_one_for_one(node: AnyNode) -> bool:
    if isinstance(node, Transform):
        return not (node.call.filters or node.call.batched or node.call.with_indices)
    return isinstance(node, Tokenize | BlockStage)


def _tells_progress(node: AnyNode) -> bool:
    if isinstance(node, Source):
        return has_sizes(node)
    is_known = isinstance(node, Concatenate | Shuffle | Repeat | BlockStage | Transform | Tokenize | Pack)
    return is_known and not node.endless and all(map(_tells_progress, node.inputs().values()))
