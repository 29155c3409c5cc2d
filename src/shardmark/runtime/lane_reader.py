"""Reads one lane of a recipe in turns: it seeks to its cursor, fast-forwards, and keeps its totals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from shardmark.checkpoint.state import LaneCursor, State, Totals
from shardmark.errors import StateMismatchError
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.origins import source_and_pass, sum_credits
from shardmark.runtime.jobs import Turn, pickle_samples
from shardmark.stages.token_counts import count_tokens

_FORWARD_SAMPLES = 256  # at a time
_NO_TOTALS = Totals()

Collate = Callable[[Lane, Block, int], Any]
"""Makes a batch of a lane's samples, given a number for the first that seeds the function."""


class LaneReader:
    """``branches`` names the recipe's sources by their numbers."""

    def __init__(self, root: AnyNode, lane: Lane, state: State, branches: Sequence[str]) -> None:
        cursor = state.cursors.get(lane.index) or LaneCursor()
        last_to_touch_values = next((node for node in root.main_line() if node.touches_values), None)
        self._lane = replace(lane, done=dict(cursor.done), last_to_touch_values=last_to_touch_values)
        self._turn_length = state.turn_length
        self._shift = state.shift
        self._count = cursor.count
        self._totals = cursor.totals
        self._branches = branches
        self._samples = root.stream(self._lane, cursor.parse_bookmark())
        self._samples.expect(*cursor.beyond)

    def read_turn(self, start: int, collate: Collate | None, keeps_samples: bool) -> Turn:
        lane = self._lane
        while self._count < start:
            self._fast_forward(start)
        block = self._take(self._turn_length)
        size = len(block.tags)
        collate = collate if size == self._turn_length else None
        pickled = None
        if collate and keeps_samples:
            block = Block(lane.rows(block), block.tags, block.skips)
            pickled = pickle_samples(block.rows())
        payload = collate(lane, block, start + self._shift) if collate else lane.rows(block)
        cursor = LaneCursor(self._count, self._samples.bookmark(), self._totals, lane.weights.first_draws, self._done())
        notices = lane.context.take_notices()
        return Turn(lane.index, start, size, payload, bool(collate), block.tags, cursor, block.skips, notices, pickled)

    def _done(self) -> dict[str, float]:
        """A combination's inputs are as far as it has drawn, so they are scaled back to what is delivered."""
        delivered, drawn = self._samples.done, self._lane.done.get("")
        if not self._lane.done:
            return {"": round(delivered, 9)}
        scale = min(1, delivered / drawn) if drawn else 1
        return {name: round(share * scale, 9) for name, share in self._lane.done.items()} | {"": round(delivered, 9)}

    def _fast_forward(self, start: int) -> None:
        if not self._take(min(start - self._count, _FORWARD_SAMPLES)).tags:
            raise StateMismatchError(
                f"Lane {self._lane.index} ends after {self._count} samples, and the state has it at {start}. "
                "The data or one of your functions has changed."
            )

    def _take(self, count: int) -> Block:
        block = self._samples.take(count)
        self._count += len(block.tags)
        self._totals = self._totals.copy()
        credited = sum_credits(block.tags)
        for key, (rows, _) in credited.items():
            source, passes = source_and_pass(key)
            totals = self._totals_of(self._branches[source])
            totals.rows += rows
            totals.passes = max(totals.passes, passes)
        for source, (tokens, labelled) in count_tokens(block, credited).items():
            totals = self._totals_of(self._branches[source])
            totals.tokens += tokens
            totals.labelled_tokens += labelled
        for skip in block.skips:
            totals = self._totals_of(skip.source)
            totals.faults += not skip.tokens
            totals.dropped_tokens += skip.tokens
            totals.overlong_rows += skip.is_overlong
            totals.skipped_rows += skip.rows
            totals.skipped_files += skip.files
        return block

    def _totals_of(self, branch: str) -> Totals:
        """A copy to change, since earlier cursors hold the old totals."""
        totals = self._totals[branch] = structs.replace(self._totals.get(branch, _NO_TOTALS))
        return totals
