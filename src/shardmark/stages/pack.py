"""Packs documents into sequences of one length: end to end, or each whole within one sequence."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmark.blocks import Block, Skip, tensor_rows
from shardmark.node import Blocks, Lane, Node, Stage, Tap
from shardmark.origins import NOWHERE, Trace, trace
from shardmark.randomness import derive, permutation
from shardmark.stages.tokenize import DOCUMENTS, Tokenize
from shardmark.stages.transform import Transform

IGNORED = -100  # the label that losses leave out
_MADE_ANEW = ("attention_mask", "position_ids")


@dataclass(frozen=True)
class Packing:
    seq_len: int
    mode: str
    eos_token_id: int | None
    pad_token_id: int | None
    position_ids: bool
    labels: bool
    columns: Sequence[str] | None
    window: int


class _Segment(NamedTuple):
    """Tokens of one document; ``start`` and ``stop`` index the arrays of its group."""

    arrays: dict[str, NDArray[Any]]
    start: int
    stop: int
    trace: Trace
    first: bool = True

    def split(self, count: int) -> tuple["_Segment", "_Segment"]:
        arrays, start, stop, origin, first = self
        at = start + count
        return _Segment(arrays, start, at, origin, first), _Segment(arrays, at, stop, origin, False)


class Pack(Stage):
    """Cursor: the mark of a group of documents, and a token offset into it (concat) or the window's number (whole)."""

    def __init__(self, parent: Node, packing: Packing) -> None:
        encoders = [node.encoder for _, node in parent.nodes() if isinstance(node, Tokenize)]
        known = {getattr(encoder.tokenizer, "eos_token_id", None) for encoder in encoders}
        eos = packing.eos_token_id if packing.eos_token_id is not None or len(known) != 1 else known.pop()
        if eos is None:
            raise ValueError("pack puts EOS after each document, and no tokenizer tells its id: pass eos_token_id=.")
        self.eos: int = eos
        self.adds_eos = not (encoders and all(encoder.own(["a"])[0][-1:] == [eos] for encoder in encoders))
        pad = eos if packing.pad_token_id is None else packing.pad_token_id
        self.packing = packing = replace(packing, eos_token_id=eos, pad_token_id=pad)
        self.columns = () if packing.columns is None and _only_ids(parent) else packing.columns
        whole = f", pad={pad}, window={packing.window}" if packing.mode == "whole" else ""
        extras = ", position_ids" * packing.position_ids + ", labels" * packing.labels
        super().__init__(parent, f"pack({packing.seq_len}, {packing.mode}, eos={eos}{whole}{extras})")

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        mark, count = cursor or (None, 0)
        columns = self.columns
        tap = self.parent.tap(lane, mark, wants=lambda name: columns is None or name in ("input_ids", *columns))
        return (self._concat if self.packing.mode == "concat" else self._whole)(tap, lane, count)

    def _concat(self, tap: Tap, lane: Lane, offset: int) -> Blocks:
        open_: list[_Segment] = []
        skips: tuple[Skip, ...] = ()
        mark, room = tap.mark(), self.packing.seq_len
        while block := tap.next(DOCUMENTS):
            full, after = [], 0
            documents, bad = self._documents(lane, block)
            skips += () if offset else bad
            for rest in (document for document in documents if document.stop > offset):
                rest = rest.split(offset - rest.start)[1] if rest.start < offset else rest
                while rest.stop - rest.start >= room:
                    head, rest = rest.split(room)
                    full.append([*open_, head])
                    open_, room, after = [], self.packing.seq_len, head.stop
                if rest.start < rest.stop:
                    open_.append(rest)
                    room -= rest.stop - rest.start
            if full:
                yield self._block(lane, full, skips), (mark, after)
                skips = ()
            mark, offset = tap.mark(), 0
        if skips:
            yield Block([], [], skips), (mark, 0)

    def _whole(self, tap: Tap, lane: Lane, number: int) -> Blocks:
        while True:
            documents: list[_Segment] = []
            skips: tuple[Skip, ...] = ()
            tokens = 0
            while tokens < self.packing.window * self.packing.seq_len and (block := tap.next(DOCUMENTS)):
                more, bad = self._documents(lane, block)
                documents, skips, tokens = documents + more, skips + bad, tokens + (more[-1].stop if more else 0)
            if not documents and not skips:
                return
            fitted = self._best_fit(documents)
            order = permutation(len(fitted), derive(lane.key, lane.index, number))  # or the longest would come first
            number += 1
            yield self._block(lane, [fitted[i] for i in order], skips), (tap.mark(), number)

    def _best_fit(self, documents: list[_Segment]) -> list[list[_Segment]]:
        """Longest first, each into the fullest sequence with room. A longer document is first cut to length."""
        length, pieces = self.packing.seq_len, []
        for rest in documents:
            while rest.stop - rest.start > length:
                head, rest = rest.split(length)
                pieces.append(head)
            pieces.append(rest)
        sequences: list[list[_Segment]] = []
        rooms: list[tuple[int, int]] = []
        for piece in sorted(pieces, key=lambda piece: piece.start - piece.stop):
            at = bisect.bisect_left(rooms, (piece.stop - piece.start, 0))
            room, index = rooms.pop(at) if at < len(rooms) else (length, len(sequences))
            if index == len(sequences):
                sequences.append([])
            sequences[index].append(piece)
            bisect.insort(rooms, (room - (piece.stop - piece.start), index))
        fill = {"input_ids": self.packing.pad_token_id, "labels": IGNORED}
        arrays = pieces[0].arrays.items() if pieces else ()
        padding = {name: np.full(length, fill.get(name, 0), array.dtype) for name, array in arrays}
        for room, index in rooms:
            sequences[index] += [_Segment(padding, 0, room, NOWHERE)] * bool(room)
        return sequences

    def _documents(self, lane: Lane, block: Block) -> tuple[list[_Segment], tuple[Skip, ...]]:
        if block.decode:
            block = Block(lane.rows(block), block.tags, block.skips)
        try:
            arrays, lengths = self._arrays(block)
        except (KeyError, TypeError, ValueError):
            block = lane.sift(block, self.policy, self._arrays, "cannot be packed")
            arrays, lengths = self._arrays(block)
        ends = np.cumsum(lengths)
        if self.adds_eos:
            arrays = {name: np.insert(a, ends, self._at_eos(name, a, ends, lengths)) for name, a in arrays.items()}
            ends += np.arange(1, len(ends) + 1)
        spans = zip(pairwise([0, *ends.tolist()]), block.tags)
        return [_Segment(arrays, start, stop, trace(tag)) for (start, stop), tag in spans], block.skips

    def _at_eos(self, name: str, array: NDArray[Any], ends: NDArray[Any], lengths: NDArray[Any]) -> Any:
        """EOS takes the values of its document's last token."""
        if name == "input_ids":
            return self.eos
        last = np.where(lengths > 0, np.append(array, 0)[ends - 1], IGNORED if name == "labels" else 0)
        return np.where(last == IGNORED, IGNORED, self.eos) if name == "labels" else last

    def _arrays(self, block: Block) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        """Each per-token column end to end, and the documents' lengths."""
        if not block.tags:
            return {}, np.zeros(0, np.int64)
        present = block.data.column_names if block.columnar else block.data[0]
        if "input_ids" not in present:
            raise KeyError("it has no input_ids; tokenize first")
        ids, lengths = _flatten(block, "input_ids")
        arrays = {"input_ids": ids}
        for name in self.columns if self.columns is not None else present:
            if name in ("input_ids", *_MADE_ANEW):
                continue
            try:
                values, counts = _flatten(block, name)
                if not np.array_equal(counts, lengths):
                    raise ValueError(f"{name!r} has {counts[0]} values for {lengths[0]} tokens")
                arrays[name] = values
            except (KeyError, TypeError, ValueError):
                if self.columns is not None:
                    raise
        return arrays, lengths

    def _block(self, lane: Lane, sequences: list[list[_Segment]], skips: tuple[Skip, ...]) -> Block:
        if not sequences:
            return Block([], [], skips)
        segments = list(chain.from_iterable(sequences))
        names = segments[0].arrays.keys()
        if odd := next((segment for segment in segments if segment.arrays.keys() != names), None):
            raise lane.error(f"its per-token columns are not {list(names)}; name them with pack(columns=)", odd.trace)
        columns = {name: np.concatenate([s.arrays[name][s.start : s.stop] for s in segments]) for name in names}
        columns = {name: a.astype(np.int64) if a.dtype.kind in "iu" else a for name, a in columns.items()}
        lengths = np.array([segment.stop - segment.start for segment in segments])
        starts = np.cumsum(lengths) - lengths
        if self.packing.position_ids:
            columns["position_ids"] = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        if self.packing.labels or "labels" in columns:
            padded = np.repeat([segment.trace is NOWHERE for segment in segments], lengths)
            columns["labels"] = np.where(padded, IGNORED, columns.get("labels", columns["input_ids"]))
            columns["labels"][starts] = IGNORED  # models shift labels: nothing predicts a document's first token
        table = {name: pa.FixedSizeListArray.from_arrays(a, self.packing.seq_len) for name, a in columns.items()}
        return Block(pa.table(table), list(map(_trace, sequences)), skips, decode=tensor_rows)


def _flatten(block: Block, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if block.columnar:
        column = block.data[name]
        if "list" not in str(column.type).partition("<")[0] or column.null_count:
            raise TypeError(f"{name!r} is no list of numbers")
        values, lengths = pc.list_flatten(column).to_numpy(), pc.list_value_length(column).to_numpy()
    else:
        lists = [np.asarray(row[name]) for row in block.data]
        values, lengths = np.concatenate([a for a in lists if len(a)] or [np.zeros(0, int)]), list(map(len, lists))
    if values.ndim != 1 or values.dtype.kind not in ("iu" if name == "input_ids" else "iufb"):
        raise TypeError(f"{name!r} is no list of numbers")
    return values.astype(np.int64) if values.dtype.kind in "iu" else values, np.asarray(lengths, np.int64)


def _trace(segments: list[_Segment]) -> Trace:
    real = [segment for segment in segments if segment.trace.codes]
    credit = ((s.trace.codes[0], s.first * sum(rows for _, rows, _ in s.trace.credit), s.stop - s.start) for s in real)
    return Trace(tuple(dict.fromkeys(chain.from_iterable(segment.trace.codes for segment in real))), tuple(credit))


def _only_ids(node: Node) -> bool:
    """Whether nothing since ``tokenize`` can have added a per-token column, so that no other needs reading."""
    if isinstance(node, Tokenize):
        return True
    adds = isinstance(node, Transform) and not node.call.filters
    return not adds and bool(node.inputs()) and all(map(_only_ids, node.inputs().values()))
