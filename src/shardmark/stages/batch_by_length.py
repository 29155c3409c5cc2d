"""Groups samples of like length into padded batches. Each batch is one sample to the stages and the loader after it."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from shardmark.checkpoint.cursor import START
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.block import Block, Row
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import Trace, trace
from shardmark.pipeline.stage import Stage, WindowCursor
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_documents import list_lengths, per_token_columns

_MOST_PADDING = 0.045  # of a window's batches


class BatchByLength(Stage[WindowCursor]):
    start = WindowCursor(START, 0)
    makes_batches = True

    def __init__(self, parent: AnyNode, max_tokens: int, column: str, window: int, pad: int) -> None:
        super().__init__(parent, f"batch_by_length({max_tokens}, {column!r}, window={window}, pad={pad})")
        self._max_tokens = max_tokens
        self._column = column
        self._window = self.most_rows_held = self.most_rows_in_one = window
        self._fill = {column: pad, "labels": IGNORED}

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=lambda name: name == self._column or lane.wants(name))

    def blocks(self, rows: RowStream, lane: Lane, cursor: WindowCursor) -> Blocks[WindowCursor]:
        number = cursor.window
        while window := rows.next(self._window):
            window = lane.decoded(window)
            try:
                lengths = self._lengths(window)
            except (KeyError, ValueError):
                window = lane.sound_rows(window, self.policy, self._lengths, "cannot be batched")
                lengths = self._lengths(window)
            groups = self._groups(lengths)
            groups = [groups[i] for i in permutation(len(groups), derive_seed(lane.key, lane.index, number))]
            padded = [self._column, *per_token_columns(window, self._column)]
            batches = list(map(partial(window.pick, nbytes=window.nbytes), groups))
            number += 1
            data = [self._collate(batch, padded) for batch in batches]
            yield Block(data, list(map(_trace, batches)), window.skips), WindowCursor(rows.bookmark(), number)

    def _lengths(self, block: Block) -> NDArray[Any]:
        lengths = list_lengths(block, self._column) if block.tags else np.zeros(0, int)
        if lengths.min(initial=0) < 0:
            raise ValueError(f"its {self._column!r} is no list of numbers; tokenize first")
        if lengths.max(initial=0) > self._max_tokens:
            raise ValueError(f"it has {lengths.max()} tokens and max_tokens is {self._max_tokens}; cut or filter it")
        return lengths

    def _groups(self, lengths: NDArray[Any]) -> list[NDArray[np.intp]]:
        """Fill each batch, longest first. Then split those that gain most by it, until the window wastes little."""
        order = np.argsort(-lengths, kind="stable")
        groups = []
        while len(order):
            size = self._max_tokens // max(1, int(lengths[order[0]]))
            groups.append(order[:size])
            order = order[size:]
        slots = sum(len(group) * int(lengths[group[0]]) for group in groups)
        cuts = [_best_cut(lengths[group]) for group in groups]
        while lengths.sum() < (1 - _MOST_PADDING) * slots:
            index = cuts.index(max(cuts))
            saved, at = cuts[index]
            parts = [groups[index][:at], groups[index][at:]]
            groups[index : index + 1] = parts
            cuts[index : index + 1] = [_best_cut(lengths[part]) for part in parts]
            slots -= saved
        return groups

    def _collate(self, batch: Block, padded: list[str]) -> Row:
        rows = batch.rows()
        columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in batch.column_names()}
        columns["attention_mask"] = [[1] * len(values) for values in columns[self._column]]
        for name, values in columns.items():
            if name in (*padded, "attention_mask", "position_ids"):
                tensors = [torch.as_tensor(each, dtype=None if len(each) else torch.int64) for each in values]
                columns[name] = pad_sequence(tensors, batch_first=True, padding_value=self._fill.get(name, 0))
            elif all(isinstance(value, int | float) for value in values):
                columns[name] = torch.from_numpy(np.array(values))
        return columns


def _best_cut(lengths: NDArray[Any]) -> tuple[int, int]:
    """The most padding that cutting a batch in two saves, and where. The lengths must be falling."""
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    return int(saved.max()), int(saved.argmax())


def _trace(batch: Block) -> Trace:
    traces = list(map(trace, batch.tags))
    codes = chain.from_iterable(each.codes for each in traces)
    return Trace(tuple(codes), tuple(chain.from_iterable(each.credits for each in traces)))
