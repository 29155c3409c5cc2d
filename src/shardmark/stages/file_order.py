"""The steps of datasets that count rows through a whole stream: ``skip``, ``take`` and ``with_indices``.

Where they cannot be moved down to the files, they need their input as one lane and unshuffled.
"""

from dataclasses import replace

from shardmark.checkpoint.cursor import START, Count
from shardmark.checkpoint.state import Fingerprint
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, Node, Stage, StageCursor
from shardmark.pipeline.stream import RowStream

_ROWS = 256


class SliceCursor(StageCursor, frozen=True):
    rows_in: Count


class FileOrder(Stage[SliceCursor]):
    """Passes on its input's rows from ``skip`` up to ``stop``. ``cause`` names the step, for the warning."""

    start = SliceCursor(START, 0)

    def __init__(self, parent: AnyNode, cause: str, skip: int = 0, stop: int | None = None) -> None:
        super().__init__(parent, "")
        self.cause = cause
        self.skip = skip
        self.stop = stop
        self.endless = False  # as in order 1, where datasets runs these steps

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return FileOrder(inputs[""], self.cause, self.skip, self.stop)

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, shuffling=None)

    def blocks(self, rows: RowStream, lane: Lane, cursor: SliceCursor) -> Blocks[SliceCursor]:
        rows_in = cursor.rows_in
        while block := rows.next(_ROWS if self.stop is None else max(0, min(_ROWS, self.stop - rows_in))):
            kept = block.cut(min(len(block), max(0, self.skip - rows_in)), len(block))
            rows_in += len(block)
            yield replace(kept, skips=block.skips), SliceCursor(rows.bookmark(), rows_in)


class ByOrder(Node[object]):
    """A part of a chain that order 1 leaves to datasets, and that order 2 runs in another way.

    It is described as in order 1, and is replaced by one of the two before it is opened.
    """

    def __init__(self, order_1: AnyNode, order_2: AnyNode) -> None:
        self.order_1 = order_1
        self.order_2 = order_2
        self.policy = order_1.policy

    def fingerprint(self) -> Fingerprint:
        return self.order_1.fingerprint()

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.order_1}

    def open(self, lane: Lane, cursor: object) -> Blocks[object]:
        raise NotImplementedError
