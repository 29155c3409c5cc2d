"""``mix``: draws by weight from endless inputs. A resume may change its weights and inputs; see reweighting.py."""

import math
import sys
from collections.abc import Mapping
from itertools import chain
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
    pick_by_weight,
    slots_by_input,
)


class Mix(Combination):
    endless = True

    def __init__(self, sources: Mapping[str, AnyNode], schedule: Schedule) -> None:
        super().__init__(sources, "mix")
        self.schedule = schedule

    def lines_when_nested(self) -> list[str]:
        return [f"weights {self.schedule}"]  # only the outermost mixture may be reweighted

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        within_draws = all(bookmark.rows <= cursor.draws for bookmark in cursor.bookmarks.values())
        require(within_draws and not cursor.spent, "a mixture's cursor contradicts itself")
        return [(node, cursor.bookmarks.get(name, START).cursor) for name, node in self.sources.items()]

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        draws = Draws(self, lane, cursor or FIRST_DRAW)
        weights = lane.weights or LaneWeights([(0, self.schedule)])
        for name in sorted(self.sources.keys() & pick_by_weight(lane, draws.count, weights.schedules)):
            draws.stream(name)
        return self._blocks(lane, draws, weights)

    def _blocks(self, lane: Lane, draws: Draws, weights: LaneWeights) -> Blocks[DrawCursor]:
        while True:
            slots = slots_by_input(pick_by_weight(lane, draws.count, weights.schedules))
            draws.count = weights.draws = draws.count + DRAWS
            parts = [self._take(draws, name, len(own)) for name, own in slots.items()]
            order = np.argsort(list(chain.from_iterable(slots.values())))
            yield join(parts).pick(order), draws.cursor()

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
