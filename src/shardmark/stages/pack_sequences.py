"""The way out of ``pack``. A sequence only refers to its documents' tokens, until a batch or a sample is made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardmark.pipeline.block import Block, Row, Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import first_code
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_groups import Arrays, Stretch, all_lengths, trace_of


@dataclass(frozen=True)
class SequenceFormat:
    seq_len: int
    position_ids: bool
    labels: bool
    are_shifted: bool  # the labels, which the documents then bring with them
    source_ids: bool

    def block(self, lane: Lane, sequences: Sequence[list[Stretch]], skips: tuple[Skip, ...]) -> Block:
        """Each sequence must have ``seq_len`` tokens."""
        _check_columns(lane, list(chain.from_iterable(sequences)))
        data: list[Any] = [PackedSequence(self, each, self._sources_of(lane, each)) for each in sequences]
        return Block(data, list(map(trace_of, sequences)), skips, decode=packed_rows if data else None)

    def _sources_of(self, lane: Lane, sequence: list[Stretch]) -> Sequence[int]:
        if not self.source_ids:
            return ()
        codes = (first_code(tag) for each in sequence for tag in each.group.tags[each.first : each.after])
        return [-1 if code is None else lane.context.origins.source_id(code) for code in codes]

    def columns(self, sequences: "Sequence[PackedSequence]") -> dict[str, torch.Tensor]:
        """A tensor for each column, with a row for each sequence."""
        arrays = self.end_to_end(sequences)
        return {name: torch.from_numpy(values.reshape(len(sequences), -1)) for name, values in arrays.items()}

    def end_to_end(self, sequences: "Sequence[PackedSequence]") -> Arrays:
        """An array for each column, in which one sequence follows the other."""
        stretches = [stretch for each in sequences for stretch in each.stretches]
        columns = _joined(stretches)
        masks_labels = not self.are_shifted and (self.labels or "labels" in columns)
        if self.position_ids or masks_labels or self.source_ids:
            lengths = np.fromiter(all_lengths(stretches), np.int64)
            starts = np.cumsum(lengths) - lengths
        if self.position_ids:
            columns["position_ids"] = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        if masks_labels:
            labels = columns["labels"] = columns.get("labels", columns["input_ids"]).copy()
            labels[starts] = IGNORED  # models shift labels: nothing predicts a document's first token
            for number, sequence in enumerate(sequences, 1):
                if (last := sequence.stretches[-1]).is_padding:
                    labels[number * self.seq_len - last.length : number * self.seq_len] = IGNORED
        if self.source_ids:
            columns["source_ids"] = np.repeat([source for each in sequences for source in each.sources], lengths)
        return columns


@dataclass(slots=True)
class PackedSequence:
    format: SequenceFormat
    stretches: list[Stretch]
    sources: Sequence[int]  # of each document, if the format has them

    @property
    def arrays(self) -> Arrays:
        """Those of one of its groups, which all have the same columns."""
        return self.stretches[0].group.arrays

    def count_labels(self) -> int:
        if "labels" in self.arrays:
            return int((self.format.end_to_end([self])["labels"] != IGNORED).sum())
        if not self.format.labels:
            return 0
        return sum(each.length - (each.after - each.first) for each in self.stretches if not each.is_padding)

    def __sizeof__(self) -> int:
        return self.format.seq_len * sum(array.itemsize for array in self.arrays.values())


def packed_rows(sequences: Any) -> list[Row]:
    """The ``decode`` of packed sequences. Each sample owns its memory."""
    samples = (each.format.end_to_end([each]) for each in sequences)
    return [{name: torch.from_numpy(values) for name, values in sample.items()} for sample in samples]


def packed_batch(block: Block) -> dict[str, torch.Tensor] | None:
    """What ``default_collate`` makes of a block's samples, if they are packed sequences of one kind."""
    if block.decode is not packed_rows:
        return None
    sequences: Any = block.data
    kind, names = sequences[0].format, sequences[0].arrays.keys()
    are_alike = all((each.format is kind or each.format == kind) and each.arrays.keys() == names for each in sequences)
    return kind.columns(sequences) if are_alike else None


def _check_columns(lane: Lane, stretches: list[Stretch]) -> None:
    for group, _, _, first, _ in stretches:
        if group is not stretches[0].group and group.arrays.keys() != (names := stretches[0].group.arrays.keys()):
            reason = f"its per-token columns are not {list(names)}; name them with pack(columns=)"
            raise lane.error(reason, group.tags[first])


def _joined(stretches: list[Stretch]) -> Arrays:
    """Whole numbers have waited in narrow types, and come out as models take them."""
    columns = {}
    for name in stretches[0].group.arrays:
        parts = [group.arrays[name][start:stop] for group, start, stop, _, _ in stretches]
        are_whole = any(part.dtype.kind in "iu" for part in parts) and all(part.dtype.kind != "f" for part in parts)
        columns[name] = np.concatenate(parts, dtype=np.int64 if are_whole else None)
    return columns
