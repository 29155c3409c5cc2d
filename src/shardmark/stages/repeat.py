"""Passes over the input, one after another. Each lane counts its own."""

import itertools
from dataclasses import replace
from typing import Any

from shardmark.errors import DataError
from shardmark.node import Blocks, Lane, Node, Stage


class Repeat(Stage):
    """Cursor: the pass, and the input's cursor in it."""

    def __init__(self, parent: Node, times: int | None) -> None:
        super().__init__(parent, f"repeat({times})")
        self.times = times
        self.endless = times is None or (parent.endless and times > 0)

    def inner(self, cursor: Any) -> Any:
        return cursor and cursor[1]

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        first, inner = cursor or (0, None)
        if self.times is not None and self.times <= 0:
            return iter(())
        return self._passes(lane, first, self.parent.open(self._in_pass(lane, first), inner))

    def _in_pass(self, lane: Lane, number: int) -> Lane:
        return replace(lane, key=(*lane.key, number), passes=lane.passes * (self.times or 1) + number)

    def _passes(self, lane: Lane, first: int, blocks: Blocks) -> Blocks:
        empty = 0
        for number in itertools.count(first):
            empty += 1
            for block, after in blocks:
                empty = 0 if block.tags else empty
                yield block, (number, after)
            if number + 1 == self.times:
                return
            if self.times is None and empty == lane.count + 1:
                self._require_rows(self._in_pass(lane, number))
            blocks = self.parent.open(self._in_pass(lane, number + 1), None)

    def _require_rows(self, lane: Lane) -> None:
        """This lane's shares have long been empty. That is no fault as long as another lane's is not."""
        if not any(self.parent.tap(lane, index=index).take(1).tags for index in range(lane.count)):
            raise DataError(
                f"{f'Source {lane.name!r}' if lane.name else 'The source'} gives no samples, so it cannot be repeated. "
                f"Check its files and filters; pack needs a whole sequence within one of the {lane.count} lanes."
            )
