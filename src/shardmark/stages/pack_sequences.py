"""The way out of ``pack``: from sequences of segments to a block of tensors, with positions, labels and origins."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from shardmark.pipeline.block import Block, Skip, no_rows, tensor_rows
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import NOWHERE, Trace
from shardmark.stages.pack_documents import IGNORED, Arrays, Segment


@dataclass(frozen=True)
class SequenceFormat:
    seq_len: int
    position_ids: bool
    labels: bool
    are_shifted: bool  # the labels, which the documents then bring with them
    source_ids: bool

    def block(self, lane: Lane, sequences: Sequence[list[Segment]], skips: tuple[Skip, ...]) -> Block:
        """Each sequence must have ``seq_len`` tokens."""
        if not sequences:
            return no_rows(*skips)
        segments = list(chain.from_iterable(sequences))
        columns = _join(lane, segments)
        lengths = np.array([segment.stop - segment.start for segment in segments])
        starts = np.cumsum(lengths) - lengths
        if self.position_ids:
            columns["position_ids"] = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        if not self.are_shifted and (self.labels or "labels" in columns):
            is_padding = np.repeat([segment.trace is NOWHERE for segment in segments], lengths)
            columns["labels"] = np.where(is_padding, IGNORED, columns.get("labels", columns["input_ids"]))
            columns["labels"][starts] = IGNORED  # models shift labels: nothing predicts a document's first token
        if self.source_ids:
            source_id = lane.context.origins.source_id
            of_segments = [source_id(each.trace.codes[0]) if each.trace.codes else -1 for each in segments]
            columns["source_ids"] = np.repeat(of_segments, lengths)
        lists = {name: pa.FixedSizeListArray.from_arrays(values, self.seq_len) for name, values in columns.items()}
        return Block(pa.table(lists), list(map(_trace, sequences)), skips, decode=tensor_rows)


def _join(lane: Lane, segments: list[Segment]) -> Arrays:
    names = segments[0].arrays.keys()
    for segment in segments:
        if segment.arrays.keys() != names:
            reason = f"its per-token columns are not {list(names)}; name them with pack(columns=)"
            raise lane.error(reason, segment.trace)
    return {name: np.concatenate([each.arrays[name][each.start : each.stop] for each in segments]) for name in names}


def _trace(sequence: list[Segment]) -> Trace:
    """A document's row is credited to the sequence with its start, and its tokens to those that hold them."""
    codes: list[int] = []
    credits = []
    for _, start, stop, origin, is_first, _ in sequence:
        if origin.codes:
            codes += origin.codes
            credits.append((origin.codes[0], origin.rows if is_first else 0, stop - start))
    return Trace(tuple(dict.fromkeys(codes)), tuple(credits))
