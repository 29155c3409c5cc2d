"""Makes the tree that runs, from a recipe and its plan. It decides nothing itself."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.plan import (
    MAX_LANES,
    CombinationPlan,
    ContinuedPlan,
    DealPlan,
    LeftoversPlan,
    MixturePlan,
    NodePlan,
    OldLane,
    OldLanesPlan,
    RepeatPlan,
    SourcePlan,
    StagePlan,
    numbers_in,
)
from shardmark.errors import StateMismatchError
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.planning.order1.leftovers import OrderOneSource
from shardmark.sources.by_time import ByTime
from shardmark.sources.in_order import InOrder
from shardmark.sources.leftovers import Leftover, Leftovers, left_by, whole_file
from shardmark.sources.places import PlaceReader
from shardmark.sources.shards import ByShards
from shardmark.sources.source import Source
from shardmark.stages.continued import Continued, OldLanes, as_old_lane
from shardmark.stages.deal_out import DealOut

NamedSources = list[tuple[str, Source]]
"""Sources with the names of their branches. A row's origin holds its source's number in this list."""

_MISFIT = "its plan does not fit its recipe"


class SourceUse(NamedTuple):
    """How a source is read."""

    branch: str
    source: Source
    number: int
    plan: SourcePlan
    node: PlaceReader[Any] | ByShards
    lanes: int  # as so many
    is_ordinary: bool  # and not only for the rest of a pass


class _Where(NamedTuple):
    branch: str
    lanes: int
    is_ordinary: bool = True


class _Built(NamedTuple):
    node: AnyNode
    waiting: list[AnyNode]  # block stages that are still to be put on top, from the lowest up

    def finished(self) -> AnyNode:
        node = self.node
        for stage in self.waiting:
            node = stage.with_inputs({"": node})
        return node


class Builder:
    """``root`` is the simplified recipe, and ``lane`` serves for all reading before a run.

    ``announce`` is told the list of sources whenever that grows.
    """

    def __init__(self, root: AnyNode, lane: Lane, epoch: int, announce: Callable[[NamedSources], None]) -> None:
        self._epoch = epoch
        self.root = root
        self.lane = lane
        self.sources: NamedSources = [(name, node) for name, node in root.nodes() if isinstance(node, Source)]
        self.uses: list[SourceUse] = []
        self._announce = announce
        announce(self.sources)

    def build(self, tree: NodePlan, lanes: int) -> AnyNode:
        """It reads nothing, unless the plan has leftovers. ``prepare_all`` must follow before the tree is opened."""
        self.uses = []
        return self.build_branch(tree, self.root, "", lanes)

    def build_branch(self, plan: NodePlan, node: AnyNode, branch: str, lanes: int) -> AnyNode:
        return self._build(plan, node, _Where(branch, lanes)).finished()

    def prepare_all(self) -> None:
        for use in self.uses:
            self.prepare(use.branch, use.source, use.plan)

    def lane_for(self, branch: str, source: Source) -> Lane:
        return replace(self.lane, branch=branch, source=self._number_of(branch, source))

    def prepare(self, branch: str, source: Source, plan: SourcePlan | None = None) -> None:
        """A plan spares the search for the bounds of ``skip`` and ``take``, and must have the same rows held out."""
        if plan and plan.extent:
            source.check_extent(plan.extent)
        source.prepare(self.lane_for(branch, source), plan.extent if plan else ())
        if plan and plan.held_out != source.holdout_digest:
            raise other_rows_held_out()

    def _number_of(self, branch: str, source: Source) -> int:
        if (branch, source) not in self.sources:  # as it was before some files were added
            self.sources.append((branch, source))
            self._announce(self.sources)
        return self.sources.index((branch, source))

    def _build(self, plan: NodePlan, node: AnyNode, where: _Where) -> _Built:
        block_stages: list[AnyNode] = []
        while not node.has_cursor:
            block_stages.insert(0, node)
            node = node.inputs()[""]
        built = self._build_with_cursor(plan, node, where)
        return _Built(built.node, built.waiting + block_stages)

    def _build_with_cursor(self, plan: NodePlan, node: AnyNode, where: _Where) -> _Built:
        match plan:
            case DealPlan():
                require(plan.teams <= where.lanes, "it has more teams than lanes")
                team = self._build(plan.input, node, where._replace(lanes=plan.teams))
                return _Built(DealOut(team.node, plan), team.waiting)
            case ContinuedPlan():
                rest = self._build(plan.rest, node, where._replace(is_ordinary=False)).finished()
                return _Built(Continued(rest, self._build(plan.ordinary, node, where).finished()), [])
            case OldLanesPlan():
                return self._old_lanes(plan, node, where)
            case StagePlan() | RepeatPlan():
                return self._stage(plan, node, where)
            case CombinationPlan() | MixturePlan():
                return _Built(self._combination(plan, node, where), [])
        require(isinstance(node, Source), _MISFIT)
        assert isinstance(node, Source)
        return _Built(self._reading(plan, node, where), [])

    def _stage(self, plan: StagePlan | RepeatPlan, node: AnyNode, where: _Where) -> _Built:
        require(node.inputs().keys() == {""} and node.fits(plan), _MISFIT)
        below = self._build(plan.input, node.inputs()[""], where)
        if not plan.precedes_formats:
            below = _Built(below.finished(), [])
        if isinstance(plan, StagePlan) and plan.is_left_out:
            return below
        return _Built(node.following(plan, {"": below.node}), below.waiting)

    def _combination(self, plan: CombinationPlan | MixturePlan, node: AnyNode, where: _Where) -> AnyNode:
        require(node.inputs().keys() <= plan.inputs.keys() and node.fits(plan), _MISFIT)
        inputs = {}
        for name, each in node.inputs().items():
            branch = branch_name(where.branch, name)
            inputs[name] = self._build(plan.inputs[name], each, where._replace(branch=branch)).finished()
        return node.following(plan, inputs)

    def _old_lanes(self, plan: OldLanesPlan, node: AnyNode, where: _Where) -> _Built:
        """Block stages may leave out bad rows, so they come above the old bookmarks wherever they can."""
        _check_old_lanes(plan)
        require(len(plan.by_lane) == where.lanes, _MISFIT)
        lanes = {old.node: old.lanes for old in plan.lanes}
        built = [
            self._build(each, node, where._replace(lanes=lanes.get(number, MAX_LANES)))
            for number, each in enumerate(plan.nodes)
        ]
        above = min((each.waiting for each in built), key=len)
        nodes = [_Built(each.node, each.waiting[: len(each.waiting) - len(above)]).finished() for each in built]
        return _Built(OldLanes(nodes, plan.by_lane), above)

    def _reading(self, plan: NodePlan, todays: Source, where: _Where) -> PlaceReader[Any] | ByShards:
        reading = plan.reading if isinstance(plan, LeftoversPlan) else plan
        require(isinstance(reading, SourcePlan), _MISFIT)
        assert isinstance(reading, SourcePlan)
        source = _as_planned(todays, reading)
        if reading.extent:
            source.check_extent(reading.extent)
        number = self._number_of(where.branch, source)

        node: PlaceReader[Any] | ByShards
        if source.has_sizes:
            leftovers = self._leftovers(plan, todays, where) if isinstance(plan, LeftoversPlan) else None
            node = (ByTime if reading.shuffling else InOrder)(source, reading, number, leftovers)
        else:
            node = ByShards(source, reading, number)
        self.uses.append(SourceUse(where.branch, source, number, reading, node, where.lanes, where.is_ordinary))
        return node

    def _leftovers(self, plan: LeftoversPlan, todays: Source, where: _Where) -> Leftovers:
        _check_old_lanes(plan)
        source = _as_planned(todays, plan.reading)
        self.prepare(where.branch, source, plan.reading)
        number_now = {file: number for number, file in enumerate(_files_of(plan.reading))}
        new_files = numbers_in(plan.new_files)
        require(all(file < len(source.weights) for file in new_files), "it has added files that are not there")
        parts: list[Iterable[Leftover]] = [
            (whole_file(source, file) for file in sorted(new_files) if source.weights[file])
        ]

        for number, old_plan in enumerate(plan.nodes):
            if isinstance(old_plan, SourcePlan) and old_plan.is_of_order_1:
                files = [number_now[file] for file in _files_of(old_plan)]
                old_lanes = [each for each in plan.lanes if each.node == number]
                parts.append(self._left_in_order_1(old_plan, old_lanes, todays, files, where.branch))
                continue
            reading = self._reading(old_plan, todays, where)
            require(isinstance(reading, PlaceReader), _MISFIT)
            assert isinstance(reading, PlaceReader)
            self.prepare(where.branch, reading.source, reading.plan_of_reading)
            files = [number_now[file] for file in _files_of(reading.plan_of_reading)]
            lane = replace(self.lane, key=(self._epoch,))
            own = (old for old in plan.lanes if old.node == number)
            parts += [left_by(reading, as_old_lane(lane, old), old.bookmark, files) for old in own]
        return Leftovers(source, chain.from_iterable(parts))

    def _left_in_order_1(
        self, plan: SourcePlan, old_lanes: list[OldLane], todays: Source, files: list[int], branch: str
    ) -> list[Leftover]:
        source = (todays.before_skips or todays).without_files(numbers_in(plan.added_since))
        self.prepare(branch, source, plan)
        as_dealt, lane = OrderOneSource(source, plan, files), replace(self.lane_for(branch, source), key=(self._epoch,))
        return [each for old in old_lanes for each in as_dealt.left_by(as_old_lane(lane, old), old.bookmark)]


def other_rows_held_out() -> StateMismatchError:
    return StateMismatchError(
        "train_test_split, skip or take picks other rows than when the state was saved, so held-out rows would be "
        "trained on. Undo any new exclude=, filter or seed before it, and filter after it instead. If there is none, "
        "use the files and the release of datasets that the run began with."
    )


def _as_planned(todays: Source, plan: SourcePlan) -> Source:
    """Today's source with the files and the reader that a plan was made for."""
    source = todays if plan.held_out else todays.before_skips or todays  # a migrated plan's skip went by lanes
    source = source.without_files(numbers_in(plan.added_since))
    return source.read_by(plan.reader) if plan.reader else source


def _files_of(plan: SourcePlan) -> Iterable[int]:
    """The numbers that its files have today."""
    added = numbers_in(plan.added_since)
    return [file for file in range(plan.files + len(added)) if file not in added] or [0]  # a list of rows is one file


def _check_old_lanes(plan: OldLanesPlan | LeftoversPlan) -> None:
    are_there = all(old.node < len(plan.nodes) and old.number < old.lanes for old in plan.lanes)
    require(plan.nodes and are_there, "its old lanes contradict each other")
