"""``mix``: draws by weight. Its plan holds the weights, and those that a resume has brought in since."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.checkpoint.plan import MixturePlan, NodePlan, WeightChange
from shardmark.order.draws import DRAWS, LaneOrder, Schedule, drawn_from, pick_by_weight, without_retired
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import NOWHERE
from shardmark.stages.combination import FIRST_DRAW, Combination, DrawCursor, Draws, slots_by_input

Schedules = list[tuple[int, Schedule]]
"""A lane's weights, each from one of its draws on."""


class Mix(Combination):
    """An input that runs out retires, and the others share its weight."""

    by_tokens = False
    mixes_rows = True
    planned: MixturePlan  # of the node that runs

    def __init__(self, sources: Mapping[str, AnyNode], schedule: Schedule, label: str = "mix") -> None:
        super().__init__(sources, label)
        self.schedule = schedule
        self.endless = any(sources[name].endless for name in drawn_from(schedule))

    def lines_when_nested(self) -> list[str]:
        return [f"weights {self.schedule}"]  # only the outermost mixture may be reweighted

    def mixture_weights(self) -> Schedule:
        return self.schedule

    def held_bytes(self, input_row_bytes: float) -> float:
        return DRAWS * input_row_bytes

    def input_needs(self, needs: Needs) -> Needs:
        return replace(super().input_needs(needs), counts_tokens=needs.counts_tokens or self.by_tokens)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> MixturePlan:
        can_retire = not all(node.endless for node in self.sources.values())
        is_main = not needs.branch and not needs.is_sliced
        weights = (WeightChange(0, self.schedule),)
        return MixturePlan(
            inputs, weights, needs.lanes, needs.turn_length, self.by_tokens, can_retire, is_main, seed=self._seed
        )

    def fits(self, plan: NodePlan) -> bool:
        if not isinstance(plan, MixturePlan) or plan.by_tokens != self.by_tokens:
            return False
        return all(len(change.first_draws) in (0, plan.lanes) for change in plan.weights)

    def following(self, plan: MixturePlan, inputs: dict[str, AnyNode]) -> AnyNode:
        node = copy.copy(self)
        node.sources, node.planned = inputs, plan
        return node

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        within_draws = all(bookmark.rows <= cursor.draws for bookmark in cursor.bookmarks.values())
        can_retire = not any(self.sources[name].endless for name in self.sources.keys() & cursor.spent)
        require(within_draws and can_retire, "a mixture's cursor contradicts itself")
        return [(node, cursor.bookmarks.get(name, START).cursor) for name, node in self.sources.items()]

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        draws = _MixtureDraws(self, lane, cursor or FIRST_DRAW)
        for name in sorted(self.sources.keys() & draws.picks(draws.schedules)):
            draws.stream(name)
        return draws.blocks()


def schedules_of(plan: MixturePlan, lane: int, noted: Mapping[int, int]) -> Schedules:
    """``noted`` has the first draws that the plan lacks. Weights whose first draw is unknown are yet to come."""
    first, *later = plan.weights
    schedules = [(0, first.schedule)]
    for change in later:
        first_draw = change.first_draws[lane] if change.first_draws else noted.get(change.position)
        if first_draw is not None:
            schedules.append((first_draw, change.schedule))
    return schedules


def picks_of(plan: MixturePlan, lane: int, first_draw: int, schedules: Schedules, retired: Sequence[str]) -> list[str]:
    """The inputs of a block of a lane's draws. A draw that has no input left gets an empty name."""
    order = LaneOrder(lane, plan.lanes, plan.turn_length, plan.drawn_before, plan.seed)
    return pick_by_weight(order, first_draw, [(first, without_retired(each, retired)) for first, each in schedules])


class _MixtureDraws(Draws):
    def __init__(self, node: Mix, lane: Lane, cursor: DrawCursor) -> None:
        super().__init__(node, lane, cursor)
        self._plan = node.planned
        self.schedules = schedules_of(self._plan, lane.index, lane.weights.first_draws)
        self._parts: list[Block] = []  # of the block that is being filled
        self._filled: list[int] = []  # the slots of their rows
        self.note_count(self._plan)

    def picks(self, schedules: Schedules) -> list[str]:
        return picks_of(self._plan, self._lane.index, self.count, schedules, list(self.spent))

    def blocks(self) -> Blocks[DrawCursor]:
        while block := self._next_block():
            self.count += DRAWS
            self.note_count(self._plan)
            yield block, self.cursor()

    def _next_block(self) -> Block | None:
        """The draws that an input cannot serve are made again without it, so only the last block is short."""
        self._parts, self._filled = [], []
        schedules = self._fill_once()
        while len(self._filled) < DRAWS:
            filled = set(self._filled)
            if not self._fill([name if slot not in filled else "" for slot, name in enumerate(self.picks(schedules))]):
                break
        return join(self._parts).pick(np.argsort(self._filled).astype(np.intp)) if self._parts else None

    def _fill_once(self) -> Schedules:
        """Try each draw once. Returns the weights under which the block is to be finished.

        Where new weights begin within the block, the draws in front of them have been delivered, and must come out as
        they did. If an input runs out among those, they depend on the whole block, so new weights wait for the next.
        """
        retired_before, start = len(self.spent), 0
        first_draws = [first for first, _ in self.schedules[1:]]
        for number, following in enumerate([*first_draws, self.count + DRAWS]):
            stop = min(DRAWS, following - self.count)
            if stop <= start:
                continue
            in_force = self.schedules[: number + 1]
            picks = self.picks(in_force)
            self._fill([""] * start + picks[start:stop])
            if len(self.spent) > retired_before:
                self._fill([""] * stop + picks[stop:])
                break
            start = stop
        return in_force

    def _fill(self, picks: list[str]) -> bool:
        """Take a row for each slot that has a name. Returns whether there was any such slot."""
        slots = {name: own for name, own in slots_by_input(picks).items() if name}
        for name, own in slots.items():
            self._parts.append(self._take(name, len(own)))
            self._filled += own[: len(self._parts[-1])]
            if len(self._parts[-1]) < len(own):
                self.spent.add(name)
        return bool(slots)

    def _take(self, name: str, count: int) -> Block:
        if name in self._node.sources:
            stream = self.stream(name)
            stream.max_blocks_behind = sys.maxsize  # it may have been dropped once, and passed over as below
            return stream.take(count)
        # The rows of a dropped source were delivered before it was dropped. So its bookmark moves without reading.
        bookmark = self.bookmarks.get(name, START)
        self.bookmarks[name] = Bookmark(bookmark.cursor, bookmark.rows + count)
        return Block([{} for _ in range(count)], [NOWHERE] * count)


def as_schedule(weights: Mapping[Any, Any], names: set[str]) -> Schedule:
    """Check users' weights, plain or by sample number, and scale each set to a sum of 1."""
    if not isinstance(weights, Mapping):
        raise TypeError("weights must be {name: weight}, or {sample: {name: weight}} for a schedule.")
    phases = {0: weights} if all(isinstance(key, str) for key in weights) else weights
    if 0 not in phases or not all(isinstance(key, int) and key >= 0 for key in phases):
        raise ValueError(f"A schedule's keys are sample numbers, and the first is 0. These are {list(phases)}.")
    return [(start, _normalized(phase, names)) for start, phase in sorted(phases.items())]


def _normalized(weights: Mapping[str, float], names: set[str]) -> dict[str, float]:
    if set(weights) != names:
        raise ValueError(f"The weights name {sorted(weights)}, and the sources are {sorted(names)}.")
    total = math.fsum(weights.values())
    if not 0 < total < math.inf or min(weights.values()) < 0:
        raise ValueError(f"Weights must be finite, not negative and not all 0. These are {dict(weights)}.")
    return {name: float(weights[name] / total) for name in sorted(weights)}
