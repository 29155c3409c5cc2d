"""``interleave_datasets``: draws from finite inputs, by weight or in turn, until its stopping strategy says so."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.checkpoint.plan import CombinationPlan, Kind, NodePlan
from shardmark.order.draws import DRAWS, LaneOrder, Schedule, pick_by_weight
from shardmark.order.topology import largest_divisor
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.stages.combination import FIRST_DRAW, Combination, DrawCursor, Draws, slots_by_input
from shardmark.stages.repeat import Repeat, RepeatCursor

_LEAST_DRAWN_ROWS = 200  # for each lane, of the input that stops it
_LEAST_UNCOUNTED_FILES = 64  # for each lane
_SECOND_PASS = Bookmark(RepeatCursor(1, None), 0)


class Interleave(Combination):
    """Without weights, the inputs take turns. Under any strategy but the two named here, each row comes once.

    Unless it has a ``seed``, its draws follow the loader's.
    """

    remedy = "Use mix() in its place, which needs no lanes that are alike, or filter after the interleave."
    planned: CombinationPlan  # of the node that runs

    def __init__(
        self, sources: Mapping[str, AnyNode], weights: dict[str, float] | None, strategy: str, seed: int | None = None
    ) -> None:
        self.schedule: Schedule | None = [(0, weights)] if weights else None
        super().__init__(sources, f"{strategy}({self.schedule or len(sources)})")
        self._own_seed = seed
        self._stops_at_first = strategy == "first_exhausted"
        self._restarts = strategy == "all_exhausted"  # an input that has run out starts again
        self.repeats_rows = self._restarts
        self._drawn = [name for name in sources if not weights or weights[name]]
        endless = [node.endless for node in sources.values()]
        self.endless = all(endless) if self._stops_at_first else any(endless)

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        require({*cursor.bookmarks, *cursor.spent} <= self.sources.keys(), "a cursor names an input that is not there")
        return [(self._input(name, cursor), bookmark.cursor) for name, bookmark in cursor.bookmarks.items()]

    def input_needs(self, needs: Needs) -> Needs:
        return replace(super().input_needs(needs), needs_equal_lanes=True)

    def count_teams(self, look: Look, needs: Needs) -> int:
        """Each lane stops by itself when an input runs out, so each needs enough rows of that input."""
        if needs.lanes == 1 or self.endless or not (self._stops_at_first or self._restarts):
            return needs.lanes
        if look.is_small(self):
            return 1
        # Files' sizes do not tell what a filter or a generator gives, so only very many make the lanes alike.
        uncounted = [node for node in self.sources.values() if not all(map(_goes_by_size, node.main_line()))]
        alike = min((look.count_files(node) / _LEAST_UNCOUNTED_FILES for node in uncounted), default=needs.lanes)
        if alike < 2:
            return 1
        rows = {name: look.size(node).rows for name, node in self.sources.items()}
        weights = self.schedule[0][1] if self.schedule else dict.fromkeys(self.sources, 1.0)
        by_lifetime = sorted(self._drawn, key=lambda name: rows[name] / weights[name])
        stopping = by_lifetime[0 if self._stops_at_first else -1]
        return largest_divisor(needs.lanes, min(alike, rows[stopping] / _LEAST_DRAWN_ROWS))

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> CombinationPlan:
        return CombinationPlan(inputs, self.label, needs.turn_length, restarts_inputs=self._restarts, seed=self._seed)

    def fits(self, plan: NodePlan) -> bool:
        return isinstance(plan, CombinationPlan)

    def following(self, plan: CombinationPlan, inputs: dict[str, AnyNode]) -> AnyNode:
        node = copy.copy(self)
        node.sources, node.planned = inputs, plan
        return node

    def overall(self, done: list[float]) -> float:
        drawn = [share for name, share in zip(self.sources, done) if name in self._drawn]
        if self._stops_at_first:
            return max(drawn)
        return min(drawn) if self._restarts else super().overall(done)

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        cursor = cursor or FIRST_DRAW
        draws = Draws(self, lane, cursor)
        if not self._is_over(draws):
            restarted = draws.spent if self._restarts else set()
            for name in sorted(restarted | (set(self.picks(lane, draws)) - draws.spent)):
                draws.open(name, self._input(name, cursor), cursor.bookmarks.get(name, START))
        return self._blocks(lane, draws)

    def picks(self, lane: Lane, draws: Draws) -> list[str]:
        """The inputs of the next block of draws."""
        if self.schedule:
            order = LaneOrder(lane.index, lane.count, self.planned.turn_length, seed=self.planned.seed)
            return pick_by_weight(order, draws.count, [(0, self.schedule)], () if self._restarts else draws.spent)
        names = list(self.sources)
        return [names[draw % len(names)] for draw in range(draws.count, draws.count + DRAWS)]

    def _input(self, name: str, cursor: DrawCursor) -> AnyNode:
        return Repeat(self.sources[name], None) if self._restarts and name in cursor.spent else self.sources[name]

    def _is_over(self, draws: Draws) -> bool:
        spent = [name in draws.spent for name in self._drawn]
        return any(spent) if self._stops_at_first else all(spent)

    def _blocks(self, lane: Lane, draws: Draws) -> Blocks[DrawCursor]:
        while not self._is_over(draws):
            slots = slots_by_input(self.picks(lane, draws))
            draws.count += DRAWS
            yield self._fill(draws, slots), draws.cursor()

    def _fill(self, draws: Draws, slots: dict[str, list[int]]) -> Block:
        parts = []
        filled: list[int] = []
        last_slots = []  # of the inputs that run out within this block
        for name, own in slots.items():
            if name in draws.spent and not self._restarts:
                continue
            block, runs_out = self._take(draws, name, len(own))
            if runs_out:
                draws.spent.add(name)
                last_slots.append(own[len(block) - 1] if block.tags else own[0] - 1)
            if runs_out and self._restarts:
                draws.open(name, Repeat(self.sources[name], None), _SECOND_PASS)
                block = join([block, draws.stream(name).take(len(own) - len(block))])
            parts.append(block)
            filled += own[: len(block)]

        order = np.argsort(filled).astype(np.intp)
        if last_slots and self._is_over(draws) and (self._stops_at_first or self._restarts):
            last = min(last_slots) if self._stops_at_first else max(last_slots)
            order = order[: sum(slot <= last for slot in filled)]
        return join(parts).pick(order)

    def _take(self, draws: Draws, name: str, count: int) -> tuple[Block, bool]:
        """Up to so many rows of an input, and whether it has just run out."""
        stream = draws.stream(name)
        block = stream.take(count)
        if name in draws.spent:
            return block, False
        return join([block, *stream.take_skips()]), stream.load() is None


def _goes_by_size(node: AnyNode) -> bool:
    """Whether lanes that have read as many rows of the files get as many from this node."""
    return node.kind not in (Kind.FILTERS, Kind.REGROUPS) if node.inputs() else node.gives_rows_once
