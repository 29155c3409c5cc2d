"""The way out of ``pack``. A sequence only refers to its documents' tokens, until a batch or a sample is made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardmark.pipeline.block import Block, Row, Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import NOWHERE, Trace
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_documents import Arrays, Segment


@dataclass(frozen=True)
class SequenceFormat:
    seq_len: int
    position_ids: bool
    labels: bool
    are_shifted: bool  # the labels, which the documents then bring with them
    source_ids: bool

    def block(self, lane: Lane, sequences: Sequence[list[Segment]], skips: tuple[Skip, ...]) -> Block:
        """Each sequence must have ``seq_len`` tokens."""
        _check_columns(lane, list(chain.from_iterable(sequences)))
        data: list[Any] = [PackedSequence(self, each, self._sources_of(lane, each)) for each in sequences]
        return Block(data, list(map(_trace, sequences)), skips, decode=packed_rows if data else None)

    def _sources_of(self, lane: Lane, segments: list[Segment]) -> list[int]:
        if not self.source_ids:
            return []
        source_id = lane.context.origins.source_id
        return [source_id(each.trace.codes[0]) if each.trace.codes else -1 for each in segments]

    def columns(self, sequences: "Sequence[PackedSequence]") -> dict[str, torch.Tensor]:
        """A tensor for each column, with a row for each sequence."""
        segments = [segment for each in sequences for segment in each.segments]
        columns = _joined(segments)
        lengths = np.array([segment.stop - segment.start for segment in segments])
        starts = np.cumsum(lengths) - lengths
        if self.position_ids:
            columns["position_ids"] = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        if not self.are_shifted and (self.labels or "labels" in columns):
            is_padding = np.repeat([segment.trace is NOWHERE for segment in segments], lengths)
            columns["labels"] = np.where(is_padding, IGNORED, columns.get("labels", columns["input_ids"]))
            columns["labels"][starts] = IGNORED  # models shift labels: nothing predicts a document's first token
        if self.source_ids:
            columns["source_ids"] = np.repeat([source for each in sequences for source in each.sources], lengths)
        return {name: torch.from_numpy(values).view(len(sequences), -1) for name, values in columns.items()}


@dataclass(slots=True)
class PackedSequence:
    format: SequenceFormat
    segments: list[Segment]
    sources: list[int]  # of each segment, if the format has them

    def count_labels(self, segment: Segment) -> int:
        """Of a segment that is no padding."""
        first = segment.start + (not self.format.are_shifted)
        if "labels" in segment.arrays:
            return int(np.count_nonzero(segment.arrays["labels"][first : segment.stop] != IGNORED))
        return segment.stop - first if self.format.labels else 0

    def __sizeof__(self) -> int:
        return self.format.seq_len * sum(array.itemsize for array in self.segments[0].arrays.values())


def packed_rows(sequences: Any) -> list[Row]:
    """The ``decode`` of packed sequences. Each sample owns its memory."""
    return [{name: values[0] for name, values in each.format.columns([each]).items()} for each in sequences]


def packed_batch(block: Block) -> dict[str, torch.Tensor] | None:
    """What ``default_collate`` makes of a block's samples, if they are packed sequences of one kind."""
    if block.decode is not packed_rows:
        return None
    sequences: Any = block.data
    kind, names = sequences[0].format, sequences[0].segments[0].arrays.keys()
    are_alike = all(each.format == kind and each.segments[0].arrays.keys() == names for each in sequences)
    return kind.columns(sequences) if are_alike else None


def _check_columns(lane: Lane, segments: list[Segment]) -> None:
    for segment in segments:
        if segment.arrays.keys() != (names := segments[0].arrays.keys()):
            reason = f"its per-token columns are not {list(names)}; name them with pack(columns=)"
            raise lane.error(reason, segment.trace)


def _joined(segments: list[Segment]) -> Arrays:
    """Whole numbers have waited in narrow types, and come out as models take them."""
    columns = {}
    for name in segments[0].arrays:
        values = np.concatenate([each.arrays[name][each.start : each.stop] for each in segments])
        columns[name] = values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values
    return columns


def _trace(sequence: list[Segment]) -> Trace:
    """A document's row is credited to the sequence with its start, and its tokens to those that hold them."""
    codes: list[int] = []
    credits = []
    for _, start, stop, origin, is_first, _ in sequence:
        if origin.codes:
            codes += origin.codes
            credits.append((origin.codes[0], origin.rows if is_first else 0, stop - start))
    return Trace(tuple(dict.fromkeys(codes)), tuple(credits), sequence[-1].trace is NOWHERE)
