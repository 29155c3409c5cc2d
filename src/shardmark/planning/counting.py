"""Counts rows once before a run, so that ``skip`` and ``with_indices`` can go by origin and run in all lanes."""

from collections.abc import Callable
from dataclasses import replace

from shardmark.formats.reader import FILE_START
from shardmark.order.deal import Span
from shardmark.order.sizes import SIZES
from shardmark.pipeline import origins
from shardmark.pipeline.block import codes_of
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream
from shardmark.planning.planner import Planner
from shardmark.planning.trials import read_on_trial
from shardmark.sources.holdout import RowsLeftOut
from shardmark.sources.numbering import RowNumbers
from shardmark.sources.source import Source

_ROWS = 256  # at a time


class RowCounter:
    """A ``Counting``. ``planner_of`` makes a planner for a part of the recipe."""

    def __init__(self, planner_of: Callable[[AnyNode], Planner], seed: int) -> None:
        self.seed = seed
        self._planner_of = planner_of

    def hold_out(self, first_rows: AnyNode) -> dict[str, AnyNode] | None:
        planner = self._planner_of(first_rows)
        builder = planner.builder
        codes = read_on_trial(builder.build(planner.plan(1, 1), 1), builder.lane, _origins_of_plain_rows)
        if codes is None:
            return None
        by_source: list[list[int]] = [[] for _ in builder.sources]
        for code in codes:
            by_source[origins.decode(code).source].append(code)
        return {name: source.with_holdout(RowsLeftOut(own)) for (name, source), own in zip(builder.sources, by_source)}

    def number_rows(self, source: AnyNode) -> RowNumbers | None:
        if not isinstance(source, Source) or not source.has_sizes:
            return None
        if source.holdouts or source.excluded or source.policy.skip:  # the rows that those leave out may change
            return None
        builder = self._planner_of(source).builder
        builder.prepare("", source)
        if source.nbytes > SIZES.counted_source:
            return None
        if source.row_numbers is None:
            lane = replace(builder.lane, wants=lambda column: False)
            files = (file for file, weight in enumerate(source.weights) if weight)
            pieces = (piece for file in files for piece in source.pieces(lane, Span(file), FILE_START, 0))
            source.row_numbers = RowNumbers(source.reader, (codes_of(piece.load(None)) for piece in pieces))
        return source.row_numbers if source.row_numbers.are_distinct else None


def _origins_of_plain_rows(rows: RowStream) -> list[int] | None:
    """None if a row is made of several others or of a part of one, since no set of origins then stands for them."""
    codes: list[int] = []
    while block := rows.next(_ROWS):
        for trace in map(origins.trace, block.tags):
            if len(trace.codes) != 1 or isinstance(trace.codes, origins.SharedCodes):
                return None
            codes += trace.codes
    return codes if len(set(codes)) == len(codes) else None
