"""``interleave_datasets``: draws from finite inputs, by weight or in turn, until its stopping strategy says so."""

from collections.abc import Mapping

import numpy as np

from shardmark.checkpoint.cursor import START, Bookmark, require
from shardmark.checkpoint.state import Schedule
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks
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
from shardmark.stages.repeat import Repeat, RepeatCursor

_SECOND_PASS = Bookmark(RepeatCursor(1, None), 0)


class Interleave(Combination):
    """Without weights, the inputs take turns. Under any strategy but the two named here, each row comes once."""

    def __init__(self, sources: Mapping[str, AnyNode], weights: dict[str, float] | None, strategy: str) -> None:
        self.schedule: Schedule | None = [(0, weights)] if weights else None
        super().__init__(sources, f"{strategy}({self.schedule or len(sources)})")
        self._stops_at_first = strategy == "first_exhausted"
        self._restarts = strategy == "all_exhausted"  # an input that has run out starts again
        self._drawn = [name for name in sources if not weights or weights[name]]
        endless = [node.endless for node in sources.values()]
        self.endless = all(endless) if self._stops_at_first else any(endless)

    def input_cursors(self, cursor: DrawCursor) -> list[tuple[AnyNode, object]]:
        require({*cursor.bookmarks, *cursor.spent} <= self.sources.keys(), "a cursor names an input that is not there")
        return [(self._input(name, cursor), bookmark.cursor) for name, bookmark in cursor.bookmarks.items()]

    def count_limiting_rows(self, rows: Mapping[str, float]) -> float | None:
        """Given the inputs' rows, those of the input that ends this node. None if it ends only when all have."""
        if self.endless or not (self._stops_at_first or self._restarts):
            return None
        weights = self.schedule[0][1] if self.schedule else dict.fromkeys(self.sources, 1.0)
        by_lifetime = sorted(self._drawn, key=lambda name: rows[name] / weights[name])
        return rows[by_lifetime[0 if self._stops_at_first else -1]]

    def overall(self, done: list[float]) -> float:
        drawn = [share for name, share in zip(self.sources, done) if name in self._drawn]
        if self._stops_at_first:
            return max(drawn)
        return min(drawn) if self._restarts else super().overall(done)

    def is_overwritten(self, cursor: DrawCursor) -> bool:
        """The first release could save a cursor from before an input ran out with that input's bookmark from after."""
        unspent = (bookmark for name, bookmark in cursor.bookmarks.items() if name not in cursor.spent)
        return self._restarts and any(bookmark == Bookmark([1, None], 0) for bookmark in unspent)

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
            return pick_by_weight(
                LaneOrder.of(lane), draws.count, [(0, self.schedule)], () if self._restarts else draws.spent
            )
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
