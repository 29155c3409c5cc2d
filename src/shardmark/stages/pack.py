"""Packs documents into sequences of one length: end to end, or each whole within one sequence."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Annotated, Any

import msgspec
import numpy as np
from datasets import List, Value

from shardmark.checkpoint.cursor import START, Bookmark, Count, require
from shardmark.checkpoint.plan import Kind, NodePlan, StagePlan
from shardmark.checkpoint.state import State
from shardmark.order.seeds import derive_seed, permutation
from shardmark.order.topology import largest_divisor
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block, Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import NOWHERE, first_code
from shardmark.pipeline.stage import S, Stage, StageCursor, WindowCursor, moved_on
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_documents import Documents, Segment
from shardmark.stages.pack_losses import check_features
from shardmark.stages.pack_options import USUAL_WINDOW, Packing
from shardmark.stages.pack_sequences import SequenceFormat
from shardmark.stages.tokenize import DOCUMENTS, special_id
from shardmark.stages.transform import Transform

_LEAST_SEQUENCES = 100  # for each lane, which drops half a sequence on average
_TOKEN_BYTES = 4  # in memory
_BYTES_PER_TOKEN = 12  # three times what text has, to err towards fewer lanes
_SEQUENCES_FOR_ONE_DROPPED = 200  # which is 0.5%
# Data that is large enough even at these extremes needs no trial.
_MOST_BYTES_PER_TOKEN = 10_000
_STRICTEST_FILTER = 1000

_MOST_WINDOW_TOKENS = 1 << 23  # of the default window
_LEAST_WINDOW = 8
_MOST_EXCESS_TOKENS = 1 << 20  # by which a window goes on to the end of a group of documents
_TOKENS_AT_A_TIME = 1 << 18
_FIRST_DOCUMENTS = 4  # of a window, which tell how long its documents are


def pack(parent: AnyNode, packing: Packing) -> AnyNode:
    settled = packing.settled_for(parent)
    node = (ConcatPack if settled.mode == "concat" else WholePack)(parent, settled)
    node.truncates_unasked = packing.overlong is None and settled.overlong == "truncate"
    return node


class Pack(Stage[S]):
    """What both modes share."""

    makes_batches = True
    truncates_unasked = False

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        eos = packing.eos_token_id
        separator = None if eos is False else eos
        pads = (packing.pad_token_id, separator, special_id(parent, "eos_token_id"), 0)
        named_pad = next(pad for pad in pads if pad is not None)  # the tokenizer has its own line of the fingerprint
        own_pad = special_id(parent, "pad_token_id")
        self.pad = named_pad if packing.pad_token_id is not None or own_pad is None else own_pad
        self.packing = packing
        self.restarts_positions, self.marks_boundaries = packing.position_ids, packing.boundaries
        has_own_ids, tokens = _has_only_ids(parent), parent.all_tokens()
        gets_labels = any(each.has_labels for each in tokens) and (
            packing.columns is None or "labels" in packing.columns
        )
        columns = ["labels"] * gets_labels if packing.columns is None and has_own_ids else packing.columns
        if packing.columns is None:
            check_features(parent.features or {})
        # Where documents do not attend to each other, none can predict the next one's first token.
        self.joins_labels = packing.shift and packing.mode == "concat" and not packing.position_ids
        self.documents = Documents(
            columns,
            separator,
            parent.policy,
            packing.bos_token_id,
            packing.shift,
            self.joins_labels,
            has_own_ids,
            refuses_media=packing.columns is None,
            drops_leading_eos=any(each.are_from_files for each in tokens),
            fills_labels=gets_labels,
            overlong=packing.overlong or "split",
            seq_len=packing.seq_len,
        )
        has_labels = packing.labels or packing.remainder == "pad" or packing.mode == "whole"  # they mark the padding
        self.format = SequenceFormat(
            packing.seq_len, packing.position_ids, has_labels, packing.shift, packing.source_ids
        )
        self.tokens_a_row = packing.seq_len
        self.most_rows_in_one = packing.seq_len + 1  # a document has at least one token, and one more may be awaited
        self.least_input = Size(0, _LEAST_SEQUENCES * _BYTES_PER_TOKEN * packing.seq_len)

        settings = [str(packing.seq_len), packing.mode, f"eos={separator}"]
        if packing.bos_token_id is not None:
            settings.append(f"bos={packing.bos_token_id}")
        if packing.mode == "whole":
            settings += [f"pad={named_pad}", f"window={packing.window}"]
        elif packing.remainder == "pad":
            settings += [f"pad={named_pad}", "remainder=pad"]
        settings += [name for name in ("position_ids", "labels", "shift", "source_ids") if getattr(packing, name)]
        if packing.overlong != "split":
            settings.append(f"overlong={packing.overlong}")
        if packing.most_documents:
            settings.append(f"{packing.most_documents} documents of up to {packing.context}")
        super().__init__(parent, f"pack({', '.join(settings)})")

    def count_teams(self, look: Look, needs: Needs) -> int:
        return needs.lanes if look.lanes_are_pinned else super().count_teams(look, needs)

    def derive_features(self) -> Mapping[str, Any] | None:
        columns, fills_labels = self.documents.columns, self.documents.fills_labels
        if columns is None or len(columns) > fills_labels:  # the types of carried columns are the rows' own
            return None
        has_labels = self.format.labels or self.packing.shift or fills_labels
        added = {"position_ids": self.format.position_ids, "labels": has_labels}
        names = ["input_ids", *compress(added, added.values()), *["source_ids"] * self.packing.source_ids]
        return dict.fromkeys(names, List(Value("int64"), self.packing.seq_len))

    def row_bytes(self, input_row_bytes: float) -> float:
        return self.packing.seq_len * _TOKEN_BYTES

    def input_needs(self, needs: Needs) -> Needs:
        return replace(super().input_needs(needs), counts_tokens=True)

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=self.documents.wants)

    def read(self, lane: Lane, block: Block) -> tuple[list[Segment], tuple[Skip, ...]]:
        documents, skips = self.documents.read(lane, block)
        if self.truncates_unasked and any(skip.is_overlong for skip in skips):
            lane.context.retrier(0).warn(
                f"Some chats have over {self.packing.seq_len} tokens, and lose their ends. stats() counts them. "
                'To choose, pass pack(..., overlong="truncate"), or "drop" or "split".'
            )
        return documents, skips

    def padding(self, like: Segment) -> Segment:
        """A sequence's length of padding, with the columns of a segment."""
        fill = {"input_ids": self.pad, "labels": IGNORED}
        seq_len = self.packing.seq_len
        arrays = {}
        for name, array in like.arrays.items():
            kind = np.int64 if array.dtype.kind in "iu" else array.dtype
            arrays[name] = np.broadcast_to(np.array(fill.get(name, 0), kind), seq_len)
        return Segment(arrays, 0, seq_len, NOWHERE)


class ConcatCursor(StageCursor, frozen=True):
    """``input`` is where a group of documents begins."""

    tokens_out: Count  # of that group
    check: Count = 0  # of the documents that those are from
    documents_out: Count = 0  # whole ones, which another recipe need not pack again
    documents_check: Count = 0
    group_rows: Annotated[int, msgspec.Meta(ge=0, le=DOCUMENTS)] = DOCUMENTS

    def step_down(self) -> Bookmark:
        return moved_on(self.input, self.documents_out, self.documents_check)


class ConcatPack(Pack[ConcatCursor]):
    start = ConcatCursor(START, 0)
    remedy = 'There are few tokens for so many lanes. Save the rows that are left, or pass remainder="pad".'

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        super().__init__(parent, packing)
        # A block ends within the first group that completes a sequence, and its cursor lies within an earlier one.
        self.most_rows_held = packing.seq_len + 1 + 2 * DOCUMENTS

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
        while block := rows.next(cursor.group_rows) if tokens_out else rows.next_few(DOCUMENTS):
            group, bad = self.read(lane, block)
            documents = group
            if context := self.packing.context:
                documents = [part for document in group for part in document.cut_to(context)]
            if tokens_out:
                _verify(group, cursor, rows)
                documents, bad = _after(documents, tokens_out), ()  # its skips went out with its first sequence
            if full := cutter.add(documents):
                if self.packing.most_documents:
                    full = list(map(self._padded, full))
                if cutter.tokens_out:
                    skips, bad = skips + bad, ()
                after = _cursor_within(group, len(block), group_start, cutter.tokens_out, rows)
                yield self.format.block(lane, full, skips), after
                skips = ()
            group_start, tokens_out, skips = rows.bookmark(), 0, skips + bad
        last = []
        if cutter.open and not cutter.room:
            last.append(cutter.open)
        elif cutter.open and self.packing.remainder == "pad":
            last.append(self._padded(cutter.open))
        elif cutter.open:
            branch = lane.context.origins.branch(first_code(cutter.open[0].trace))
            skips += (Skip(branch, 0, 0, "", tokens=self.packing.seq_len - cutter.room),)
        if last or skips:
            yield self.format.block(lane, last, skips), ConcatCursor(group_start, 0)

    def _padded(self, sequence: list[Segment]) -> list[Segment]:
        room = self.packing.seq_len - sum(segment.length for segment in sequence)
        return [*sequence, self.padding(sequence[0])._replace(stop=room)] if room else sequence


class _Cutter:
    """Lays documents end to end, and cuts off full sequences. If it ``joins_labels``, each waits for one more token."""

    def __init__(self, seq_len: int, joins_labels: bool, most_documents: int | None) -> None:
        self._most_documents = most_documents
        self._seq_len = seq_len
        self._joins_labels = joins_labels
        self.open: list[Segment] = []
        self.room = seq_len
        self.tokens_out = 0  # of the latest group

    def add(self, documents: list[Segment]) -> list[list[Segment]]:
        if self._joins_labels and self.open and documents:
            self.open[-1].arrays["labels"][-1] = documents[0].first_label
        full = []
        for rest in documents:
            while rest.length >= self.room + self._joins_labels:
                head, rest = rest.split(self.room) if self.room else (None, rest)
                full.append([*self.open, head] if head else self.open)
                self.open, self.room, self.tokens_out = [], self._seq_len, rest.start
            if rest.length:
                self.open.append(rest)
                self.room -= rest.length
                if len(self.open) == self._most_documents:
                    full.append(self.open)
                    self.open, self.room, self.tokens_out = [], self._seq_len, rest.stop
        return full


def _cursor_within(group: list[Segment], size: int, start: Bookmark, tokens_out: int, rows: RowStream) -> ConcatCursor:
    """Documents are counted as rows of the input, which they are not if some rows were left out."""
    whole = [document.trace for document in group if document.stop <= tokens_out] if len(group) == size else []
    of_whole = rows.check_of(whole) if whole else 0
    return ConcatCursor(start, tokens_out, _check_of_tokens(group, tokens_out, rows), len(whole), of_whole, size)


def _check_of_tokens(group: list[Segment], tokens_out: int, rows: RowStream) -> int:
    """It covers the documents that a group's first tokens are from, and their lengths."""
    if not rows.has_checks:
        return 0
    begun = [document for document in group if document.start < tokens_out]
    return rows.check_of((document.trace for document in begun), sum(document.stop**2 for document in begun))


def _verify(group: list[Segment], cursor: ConcatCursor, rows: RowStream) -> None:
    """Raise unless a resume begins in the group that the cursor was saved in."""
    tokens = cursor.tokens_out
    checks.compare(cursor.check if rows.has_checks else 0, _check_of_tokens(group, tokens, rows))
    require(group and tokens <= group[-1].stop, "a cursor lies beyond its documents, or a function has changed")


def _after(documents: list[Segment], tokens: int) -> list[Segment]:
    """What is left of the group in which a resume begins."""
    left = [document for document in documents if document.stop > tokens]
    if left and left[0].start < tokens:
        _, left[0] = left[0].split(tokens - left[0].start)
    return left


class WholePack(Pack[WindowCursor]):
    start = WindowCursor(START, 0)

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        super().__init__(parent, packing)
        affordable = max(_LEAST_WINDOW, _MOST_WINDOW_TOKENS // packing.seq_len)
        self._window = min(USUAL_WINDOW, affordable) if packing.window == USUAL_WINDOW else packing.window
        self._most_excess: float = _MOST_EXCESS_TOKENS
        self.most_rows_held = self._window * packing.seq_len + DOCUMENTS

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return msgspec.structs.replace(super().plan(inputs, needs), window=self._window)

    def following(self, plan: StagePlan, inputs: dict[str, AnyNode]) -> AnyNode:
        """A plan of format 2 has the window of the label, and always reads whole groups."""
        node = self.with_parent(inputs[""])
        node._window = plan.window or self.packing.window
        node._most_excess = _MOST_EXCESS_TOKENS if plan.window else math.inf
        return node

    def held_bytes(self, input_row_bytes: float) -> float:
        excess = min(_MOST_EXCESS_TOKENS, DOCUMENTS * input_row_bytes / _TOKEN_BYTES)
        return (self._window * self.packing.seq_len + excess) * _TOKEN_BYTES * (1 + self.packing.shift)

    def blocks(self, rows: RowStream, lane: Lane, cursor: WindowCursor) -> Blocks[WindowCursor]:
        window = cursor.window
        while True:
            documents, skips = self._read_window(rows, lane)
            if not documents and not skips:
                return
            sequences = self._best_fit(documents)
            order = permutation(len(sequences), derive_seed(lane.key, lane.index, window))  # or the longest come first
            window += 1
            yield self.format.block(lane, [sequences[i] for i in order], skips), WindowCursor(rows.bookmark(), window)

    def _read_window(self, rows: RowStream, lane: Lane) -> tuple[list[Segment], tuple[Skip, ...]]:
        """The amounts that it takes go by tokens alone, since they decide where the window ends."""
        documents: list[Segment] = []
        skips: tuple[Skip, ...] = ()
        rows_in = tokens = 0
        wanted = self._window * self.packing.seq_len
        while tokens < wanted or (rows_in % DOCUMENTS and tokens < wanted + self._most_excess):
            affordable = _TOKENS_AT_A_TIME * rows_in // (1 + tokens) if rows_in else _FIRST_DOCUMENTS
            block = rows.next(max(1, min(affordable, DOCUMENTS - rows_in % DOCUMENTS)))
            if block is None:
                break
            group, bad = self.read(lane, block)
            documents += group
            skips += bad
            rows_in += len(block)
            tokens += group[-1].stop if group else 0
        return documents, skips

    def _best_fit(self, documents: list[Segment]) -> list[list[Segment]]:
        """Longest first, each into the fullest sequence with room. A longer document is first cut to length."""
        seq_len = self.packing.seq_len
        pieces = [piece for document in documents for piece in document.cut_to(seq_len)]
        sequences: list[list[Segment]] = []
        rooms: list[tuple[int, int]] = []  # sorted: the room in a sequence, and its index
        for piece in sorted(pieces, key=lambda piece: -piece.length):
            fullest = bisect.bisect_left(rooms, (piece.length, 0))
            if fullest < len(rooms):
                room, index = rooms.pop(fullest)
            else:
                room, index = seq_len, len(sequences)
                sequences.append([])
            sequences[index].append(piece)
            bisect.insort(rooms, (room - piece.length, index))

        padding = self.padding(pieces[0]) if pieces else None
        for room, index in rooms:
            if room and padding:
                sequences[index].append(padding._replace(stop=room))
        return sequences


def _has_only_ids(node: AnyNode) -> bool:
    """Whether nothing since the ids were made can have added a per-token column, so that no other needs reading."""
    if node.tokens:
        return True
    may_add = isinstance(node, Transform) and node.kind is not Kind.FILTERS
    inputs = node.inputs().values()
    return not may_add and bool(inputs) and all(map(_has_only_ids, inputs))
