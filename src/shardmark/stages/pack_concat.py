"""Joins documents end to end, and cuts them into sequences."""

import bisect
from typing import Annotated

import msgspec

from shardmark.checkpoint.cursor import START, Bookmark, Count, require
from shardmark.checkpoint.plan import Kind
from shardmark.checkpoint.state import State
from shardmark.order.topology import largest_divisor
from shardmark.pipeline import checks
from shardmark.pipeline.block import Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import first_code
from shardmark.pipeline.stage import StageCursor, moved_on
from shardmark.pipeline.stream import RowStream
from shardmark.sources.source import Source
from shardmark.stages.pack_base import Pack
from shardmark.stages.pack_groups import Group, Stretch
from shardmark.stages.pack_options import Packing
from shardmark.stages.tokenize import DOCUMENTS

_SEQUENCES_FOR_ONE_DROPPED = 200  # which is 0.5%
# Data that is large enough even at these extremes needs no trial.
_MOST_BYTES_PER_TOKEN = 10_000
_STRICTEST_FILTER = 1000
_DOCUMENTS_OF_FILES = 1024  # in a group, where no tokenizer takes far longer than the work on a group does


class ConcatCursor(StageCursor, frozen=True):
    """``input`` is where a group of documents begins."""

    tokens_out: Count  # of that group
    check: Count = 0  # of the documents that those are from
    documents_out: Count = 0  # whole ones, which another recipe need not pack again
    documents_check: Count = 0
    group_rows: Annotated[int, msgspec.Meta(ge=0, le=_DOCUMENTS_OF_FILES)] = DOCUMENTS

    def step_down(self) -> Bookmark:
        return moved_on(self.input, self.documents_out, self.documents_check)


class ConcatPack(Pack[ConcatCursor]):
    start = ConcatCursor(START, 0)
    remedy = 'Each lane would drop too large a share of its tokens at its end. Use more data, or remainder="pad".'

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        super().__init__(parent, packing)
        is_of_files = all(source.tokens for source in parent.find(Source))
        self._group_rows = _DOCUMENTS_OF_FILES if is_of_files else DOCUMENTS
        # A block ends within the first group that completes a sequence, and its cursor lies within an earlier one.
        self.most_rows_held = packing.seq_len + 1 + 2 * self._group_rows

    @property
    def comes_after_repeat(self) -> bool:
        """So that the last tokens of a pass go into a sequence with the first of the next."""
        return self.packing.remainder == "drop"

    def held_bytes(self, input_row_bytes: float) -> float:
        return self.row_bytes(input_row_bytes) + 2 * input_row_bytes

    def count_teams(self, look: Look, needs: Needs) -> int:
        """Each drops under one sequence. Only a trial tells how many tokens the rows have that a filter leaves."""
        teams = super().count_teams(look, needs)
        if teams == 1 or self.endless or self.packing.remainder != "drop":
            return teams
        enough = teams * _SEQUENCES_FOR_ONE_DROPPED
        is_filtered = any(node.kind in (Kind.FILTERS, Kind.REGROUPS) for _, node in self.parent.nodes())
        most_bytes_a_token = _MOST_BYTES_PER_TOKEN * (_STRICTEST_FILTER if is_filtered else 1)
        if look.count_bytes(self.parent) >= enough * self.packing.seq_len * most_bytes_a_token:
            return teams
        return largest_divisor(teams, look.measure_rows(self, enough) / _SEQUENCES_FOR_ONE_DROPPED)

    def warning_at_end(self, state: State) -> str | None:
        dropped = state.count_dropped_tokens()
        tokens = dropped + state.position * self.packing.seq_len
        if dropped <= max(self.packing.seq_len, tokens / 100) or self.packing.overlong != "split":
            return None
        return (
            f"pack dropped {dropped:,} of about {tokens:,} tokens ({dropped / tokens:.1%}) in this epoch, at the "
            f'ends of {state.lanes} lanes. Use pack(..., remainder="pad"), or fewer lanes=.'
        )

    def blocks(self, rows: RowStream, lane: Lane, cursor: ConcatCursor) -> Blocks[ConcatCursor]:
        cutter = _Cutter(self.packing.seq_len, self.joins_labels, self.packing.most_documents)
        tokens_out = cursor.tokens_out
        skips: tuple[Skip, ...] = ()
        group_start = rows.bookmark()
        while block := rows.next(cursor.group_rows) if tokens_out else rows.next_few(self._group_rows):
            group, bad = self.documents.read(lane, block)
            if tokens_out:
                _verify(group, cursor, rows)
                bad = ()  # its skips went out with its first sequence
            if full := cutter.add(group.cut_to(self.packing.context) if self.packing.context else group, tokens_out):
                if cutter.tokens_out:
                    skips, bad = skips + bad, ()
                full = list(map(self.padded, full)) if self.packing.most_documents else full
                after = _cursor_within(group, len(block), group_start, cutter.tokens_out, rows)
                yield self.format.block(lane, full, skips), after
                skips = ()
            group_start, tokens_out, skips = rows.bookmark(), 0, skips + bad
        last = []
        if cutter.open and (not cutter.room or self.packing.remainder == "pad"):
            last.append(self.padded(cutter.open))
        elif cutter.open:
            group, _, _, first, _ = cutter.open[0]
            branch = lane.context.origins.branch(first_code(group.tags[first]))
            skips += (Skip(branch, 0, 0, "", tokens=self.packing.seq_len - cutter.room),)
        if last or skips:
            yield self.format.block(lane, last, skips), ConcatCursor(group_start, 0)


class _Cutter:
    """Lays groups end to end, and cuts off full sequences. If it ``joins_labels``, each waits for one more token."""

    def __init__(self, seq_len: int, joins_labels: bool, most_documents: int | None) -> None:
        self._seq_len = seq_len
        self._joins_labels = joins_labels
        self._most_documents = most_documents
        self.open: list[Stretch] = []
        self.room = seq_len
        self.tokens_out = 0  # of the latest group

    def add(self, group: Group, start: int) -> list[list[Stretch]]:
        """Add a group's tokens from ``start`` on."""
        if self._joins_labels and self.open and group.tokens:
            self.open[-1].group.arrays["labels"][-1] = group.first_label
        full = []
        while start < group.tokens:
            stop, is_full = self._end_of_sequence(group, start)
            if start < stop:
                self.open.append(group.between(start, stop))
                self.room -= stop - start
            if is_full:
                full.append(self.open)
                self.open, self.room, self.tokens_out = [], self._seq_len, stop
            start = stop
        return full

    def _end_of_sequence(self, group: Group, start: int) -> tuple[int, bool]:
        """Up to where the open sequence takes a group's tokens, and whether it is then full."""
        stop, is_full = min(group.tokens, start + self.room), start + self.room + self._joins_labels <= group.tokens
        if self._most_documents:
            held = sum(stretch.after - stretch.first for stretch in self.open)
            after = group.between(start, stop).first + self._most_documents - held
            if after <= len(group) and group.edges[after] <= stop:
                return group.edges[after], True
        return stop, is_full


def _cursor_within(group: Group, size: int, start: Bookmark, tokens_out: int, rows: RowStream) -> ConcatCursor:
    """Documents are counted as rows of the input, which they are not if some rows were left out."""
    whole = bisect.bisect_right(group.edges, tokens_out) - 1 if len(group) == size else 0
    of_whole = rows.check_of(group.tags[:whole]) if whole else 0
    return ConcatCursor(start, tokens_out, _check_of_tokens(group, tokens_out, rows), whole, of_whole, size)


def _check_of_tokens(group: Group, tokens_out: int, rows: RowStream) -> int:
    """It covers the documents that a group's first tokens are from, and their lengths."""
    if not rows.has_checks:
        return 0
    begun = min(len(group), bisect.bisect_left(group.edges, tokens_out))
    return rows.check_of(group.tags[:begun], sum(stop**2 for stop in group.edges[1 : begun + 1]))


def _verify(group: Group, cursor: ConcatCursor, rows: RowStream) -> None:
    """Raise unless a resume begins in the group that the cursor was saved in."""
    checks.compare(cursor.check if rows.has_checks else 0, _check_of_tokens(group, cursor.tokens_out, rows))
    require(cursor.tokens_out <= group.tokens, "a cursor lies beyond its documents, or a function has changed")
