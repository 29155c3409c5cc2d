"""Packs documents into sequences of one length: end to end, or each whole within one sequence."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmark.checkpoint.cursor import START, Count, require
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.block import Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, S, Stage, StageCursor
from shardmark.pipeline.origins import NOWHERE, first_code
from shardmark.pipeline.stream import RowStream
from shardmark.stages.pack_documents import IGNORED, Documents, Segment
from shardmark.stages.pack_sequences import SequenceFormat
from shardmark.stages.tokenize import DOCUMENTS, Tokenize
from shardmark.stages.transform import Transform


@dataclass(frozen=True)
class Packing:
    """The arguments of ``pack``."""

    seq_len: int
    mode: str
    eos_token_id: int | None
    pad_token_id: int | None
    position_ids: bool
    labels: bool
    columns: Sequence[str] | None
    window: int
    remainder: str


def pack(parent: AnyNode, packing: Packing) -> AnyNode:
    return ConcatPack(parent, packing) if packing.mode == "concat" else WholePack(parent, packing)


class Pack(Stage[S]):
    """What both modes share."""

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        encoders = [node.encoder for node in parent.find(Tokenize)]
        eos = packing.eos_token_id
        known = {getattr(encoder.tokenizer, "eos_token_id", None) for encoder in encoders}
        if eos is None and len(known) == 1:
            eos = known.pop()
        if eos is None:
            raise ValueError("pack puts EOS after each document, and no tokenizer tells its id: pass eos_token_id=.")
        has_eos = bool(encoders) and all(encoder.own(["a"])[0][-1:] == [eos] for encoder in encoders)
        columns = () if packing.columns is None and _has_only_ids(parent) else packing.columns

        self.packing = packing
        self.pad = eos if packing.pad_token_id is None else packing.pad_token_id
        self.tokenizer_adds_eos = has_eos
        self.documents = Documents(columns, eos, parent.policy)
        self.format = SequenceFormat(
            packing.seq_len, packing.position_ids, packing.labels or packing.remainder == "pad"
        )
        self.counts_dropped = True

        settings = [str(packing.seq_len), packing.mode, f"eos={eos}"]
        if packing.mode == "whole":
            settings += [f"pad={self.pad}", f"window={packing.window}"]
        elif packing.remainder == "pad":
            settings += [f"pad={self.pad}", "remainder=pad"]
        settings += [name for name in ("position_ids", "labels") if getattr(packing, name)]
        super().__init__(parent, f"pack({', '.join(settings)})")

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=self.documents.wants)

    def padding(self, like: Segment) -> Segment:
        """A sequence's length of padding, with the columns of a segment."""
        fill = {"input_ids": self.pad, "labels": IGNORED}
        seq_len = self.packing.seq_len
        arrays = {name: np.full(seq_len, fill.get(name, 0), array.dtype) for name, array in like.arrays.items()}
        return Segment(arrays, 0, seq_len, NOWHERE)


class ConcatCursor(StageCursor, frozen=True):
    """``input`` is where a group of documents begins."""

    tokens_out: Count  # of that group


class ConcatPack(Pack[ConcatCursor]):
    start = ConcatCursor(START, 0)

    def blocks(self, rows: RowStream, lane: Lane, cursor: ConcatCursor) -> Blocks[ConcatCursor]:
        cutter = _Cutter(self.packing.seq_len)
        tokens_out = cursor.tokens_out
        skips: tuple[Skip, ...] = ()
        group_start = rows.bookmark()
        while block := rows.next(DOCUMENTS):
            documents, bad = self.documents.read(lane, block)
            if tokens_out:  # a resume; the group's skips went out with its first sequence
                documents = _after(documents, tokens_out)
            else:
                skips += bad
            if full := cutter.add(documents):
                yield self.format.block(lane, full, skips), ConcatCursor(group_start, full[-1][-1].stop)
                skips = ()
            group_start, tokens_out = rows.bookmark(), 0

        last = []
        if cutter.open and self.packing.remainder == "pad":
            last.append([*cutter.open, self.padding(cutter.open[0])._replace(stop=cutter.room)])
        elif cutter.open and self.counts_dropped:
            branch = lane.context.origins.branch(first_code(cutter.open[0].trace))
            skips += (Skip(branch, 0, 0, "", tokens=self.packing.seq_len - cutter.room),)
        if last or skips:
            yield self.format.block(lane, last, skips), ConcatCursor(group_start, 0)


class _Cutter:
    """Lays documents end to end, and cuts off full sequences."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        self.open: list[Segment] = []
        self.room = seq_len

    def add(self, documents: list[Segment]) -> list[list[Segment]]:
        full = []
        for rest in documents:
            while rest.length >= self.room:
                head, rest = rest.split(self.room)
                full.append([*self.open, head])
                self.open, self.room = [], self._seq_len
            if rest.length:
                self.open.append(rest)
                self.room -= rest.length
        return full


def _after(documents: list[Segment], tokens: int) -> list[Segment]:
    """What is left of a group after so many tokens."""
    require(documents and tokens <= documents[-1].stop, "a cursor lies beyond its documents, or a function has changed")
    left = [document for document in documents if document.stop > tokens]
    if left and left[0].start < tokens:
        _, left[0] = left[0].split(tokens - left[0].start)
    return left


class WholeCursor(StageCursor, frozen=True):
    """``input`` is where a window of documents begins."""

    window: Count  # its number


class WholePack(Pack[WholeCursor]):
    start = WholeCursor(START, 0)

    def blocks(self, rows: RowStream, lane: Lane, cursor: WholeCursor) -> Blocks[WholeCursor]:
        window = cursor.window
        while True:
            documents, skips = self._read_window(rows, lane)
            if not documents and not skips:
                return
            sequences = self._best_fit(documents)
            order = permutation(len(sequences), derive_seed(lane.key, lane.index, window))  # or the longest come first
            window += 1
            yield self.format.block(lane, [sequences[i] for i in order], skips), WholeCursor(rows.bookmark(), window)

    def _read_window(self, rows: RowStream, lane: Lane) -> tuple[list[Segment], tuple[Skip, ...]]:
        documents: list[Segment] = []
        skips: tuple[Skip, ...] = ()
        tokens = 0
        while tokens < self.packing.window * self.packing.seq_len and (block := rows.next(DOCUMENTS)):
            group, bad = self.documents.read(lane, block)
            documents += group
            skips += bad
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
    """Whether nothing since ``tokenize`` can have added a per-token column, so that no other needs reading."""
    if isinstance(node, Tokenize):
        return True
    may_add = isinstance(node, Transform) and not node.call.filters
    inputs = node.inputs().values()
    return not may_add and bool(inputs) and all(map(_has_only_ids, inputs))
