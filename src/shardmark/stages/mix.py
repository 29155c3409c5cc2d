"""``mix``: draws by weight. A resume may change its weights and inputs; see reweighting.py."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.checkpoint.state import Schedule
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane, LaneWeights
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import NOWHERE
from shardmark.stages.combination import (
    DRAWS,
    FIRST_DRAW,
    Combination,
    DrawCursor,
    Draws,
    LaneOrder,
    pick_by_weight,
    slots_by_input,
)


class Mix(Combination):
    """An input that runs out retires, and the others share its weight."""

    def __init__(self, sources: Mapping[str, AnyNode], schedule: Schedule, label: str = "mix") -> None:
        super().__init__(sources, label)
        self.schedule = schedule
        self.endless = any(sources[name].endless for name in self._drawn_from(schedule))

    def lines_when_nested(self) -> list[str]:
        return [f"weights {self.schedule}"]  # only the outermost mixture may be reweighted

    def starting_at(self, bookmarks: dict[str, Bookmark], draws: int, tokens: int) -> DrawCursor:
        """The cursor from which it begins afresh, on inputs that are under way."""
        return DrawCursor(draws, bookmarks, ())

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        within_draws = all(bookmark.rows <= cursor.draws for bookmark in cursor.bookmarks.values())
        can_retire = not any(self.sources[name].endless for name in self.sources.keys() & cursor.spent)
        require(within_draws and can_retire, "a mixture's cursor contradicts itself")
        return [(node, cursor.bookmarks.get(name, START).cursor) for name, node in self.sources.items()]

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        draws = Draws(self, lane, cursor or FIRST_DRAW)
        weights = lane.weights or LaneWeights([(0, self.schedule)])
        for name in sorted(self.sources.keys() & self._picks(lane, draws, weights)):
            draws.stream(name)
        return self._blocks(lane, draws, weights)

    def without_retired(self, schedule: Schedule, retired: set[str]) -> Schedule:
        """Where only retired inputs have weight, the others are drawn alike. Empty once all have retired."""
        if not retired:
            return schedule
        left = dict.fromkeys(self._drawn_from(schedule) - retired, 1.0)
        phases = [(start, {name: weights[name] for name in left if weights.get(name)}) for start, weights in schedule]
        return [(start, weights or left) for start, weights in phases] if left else []

    def _drawn_from(self, schedule: Schedule) -> set[str]:
        return {name for _, weights in schedule for name, weight in weights.items() if weight}

    def _picks(self, lane: Lane, draws: Draws, weights: LaneWeights) -> list[str]:
        """None stands for a draw that has no input left."""
        schedules = [(first, self.without_retired(schedule, draws.spent)) for first, schedule in weights.schedules]
        return pick_by_weight(LaneOrder.of(lane), draws.count, schedules)

    def _blocks(self, lane: Lane, draws: Draws, weights: LaneWeights) -> Blocks[DrawCursor]:
        while block := self._fill(lane, draws, weights):
            draws.count = weights.draws = draws.count + DRAWS
            yield block, draws.cursor()

    def _fill(self, lane: Lane, draws: Draws, weights: LaneWeights) -> Block | None:
        """The draws that an input cannot serve are made again without it, so only the last block is short."""
        parts: list[Block] = []
        filled: list[int] = []
        empty = set(range(DRAWS))
        while empty:
            slots = slots_by_input(self._picks(lane, draws, weights))
            slots = {name: own for name, each in slots.items() if name and (own := sorted(empty.intersection(each)))}
            if not slots:
                break
            for name, own in slots.items():
                parts.append(self._take(draws, name, len(own)))
                filled += own[: len(parts[-1])]
                if len(parts[-1]) < len(own):
                    draws.spent.add(name)
            empty.difference_update(filled)
        return join(parts).pick(np.argsort(filled).astype(np.intp)) if parts else None

    def _take(self, draws: Draws, name: str, count: int) -> Block:
        if name in self.sources:
            stream = draws.stream(name)
            stream.max_blocks_behind = sys.maxsize  # it may have been dropped once, and passed over as below
            return stream.take(count)
        # A dropped source is only ever fast-forwarded over: move its bookmark without reading.
        bookmark = draws.bookmarks.get(name, START)
        draws.bookmarks[name] = Bookmark(bookmark.cursor, bookmark.rows + count)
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
