"""Chains of datasets that count rows through a whole stream, and so run as one lane and unshuffled."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind, NodePlan, StagePlan
from shardmark.checkpoint.state import Fingerprint
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks, Node
from shardmark.pipeline.stage import Stage
from shardmark.pipeline.stream import RowStream
from shardmark.stages.slice import SliceCursor, in_one_piece

_ROWS = 256


class FileOrder(Stage[SliceCursor]):
    """Passes on its input's rows up to ``stop``. ``cause`` names the step, for the warning."""

    start = SliceCursor(START, 0)
    kind = Kind.FILTERS
    needs_file_order = True
    tells_time = False

    def __init__(self, parent: AnyNode, cause: str, stop: int | None = None) -> None:
        super().__init__(parent, "")
        self.cause = cause
        self.stop = stop
        self.endless = False

    def with_inputs(self, inputs: dict[str, AnyNode]) -> AnyNode:
        return FileOrder(inputs[""], self.cause, self.stop)

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return msgspec.structs.replace(super().plan(inputs, needs), label=self.cause)

    def input_needs(self, needs: Needs) -> Needs:
        return replace(needs.regrouped(), shuffling=None)

    def estimate(self, inputs: Size) -> Size:
        return inputs if self.stop is None else inputs.at_most(self.stop)

    def count_teams(self, look: Look, needs: Needs) -> int:
        return 1

    def explained(self) -> Mapping[str, str]:
        return {"run once in each process, up to": self.cause}

    def warning_at_start(self) -> str:
        return in_one_piece(self.cause)

    def blocks(self, rows: RowStream, lane: Lane, cursor: SliceCursor) -> Blocks[SliceCursor]:
        rows_in = cursor.rows_in
        while block := rows.next(_ROWS if self.stop is None else max(0, min(_ROWS, self.stop - rows_in))):
            rows_in += len(block)
            yield block, SliceCursor(rows.bookmark(), rows_in)


class WholeChain(Node[object]):
    """A chain of datasets that ends in a step which counts rows. ``in_stages`` runs it with our stages.

    Its fingerprint is that of ``as_source``, in which datasets would run all of it, since that covers all its settings.
    """

    def __init__(self, as_source: AnyNode, in_stages: AnyNode) -> None:
        self.as_source = as_source
        self.in_stages = in_stages
        self.policy = as_source.policy

    def fingerprint(self) -> Fingerprint:
        return self.as_source.fingerprint()

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self.as_source}

    def describe(self) -> list[str]:
        return self.in_stages.describe()

    def simplified(self) -> AnyNode:
        return self.in_stages.simplified()

    def open(self, lane: Lane, cursor: object) -> Blocks[object]:
        raise NotImplementedError  # it is simplified before it is planned
