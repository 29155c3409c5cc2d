"""The way into ``pack``: from a block of rows to documents, whose per-token columns lie end to end in arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from shardmark.pipeline.block import Block, Skip
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.origins import Tag, first_code
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_groups import Arrays, Group
from shardmark.stages.pack_media import MODEL_INPUTS, check_rows

_NOT_CARRIED = ("input_ids", "attention_mask", "position_ids")  # the last two would be wrong after packing
_NO_LIST = -1  # in place of a length


@dataclass(frozen=True)
class Documents:
    """``columns`` are carried beside the ids; None means all that have a number for each token."""

    columns: Sequence[str] | None
    eos: int | None
    policy: FaultPolicy
    bos: int | None
    shifts: bool  # the labels to the left by one
    joins_labels: bool  # so that a document's last label is the next one's first token
    has_own_ids: bool  # ``tokenize`` made them, so a mask among the columns is not theirs
    refuses_media: bool
    drops_leading_eos: bool = False  # token files may have it in front of a document
    fills_labels: bool = False  # a row that has none gets its ids, since those of other sources have some
    overlong: str = "split"  # what becomes of a document of over ``seq_len`` tokens
    seq_len: int = 0

    def wants(self, column: str) -> bool:
        if self.columns is None or column == "input_ids" or column in self.columns:
            return True
        return (column == "attention_mask" and not self.has_own_ids) or (self.refuses_media and column in MODEL_INPUTS)

    def read(self, lane: Lane, block: Block) -> tuple[Group, tuple[Skip, ...]]:
        """A block's documents, and its skips with those of the rows that cannot be packed."""
        block = lane.decoded(block)
        columns = per_token_columns(block) if self.columns is None else self.columns
        if self.refuses_media:
            check_rows(lane, block, [*_NOT_CARRIED, *columns])
        if self.fills_labels:
            block, columns = _with_labels(block), list(dict.fromkeys([*columns, "labels"]))
        flatten = partial(_flatten_all, [name for name in columns if name not in _NOT_CARRIED], not self.has_own_ids)
        try:
            arrays, lengths = flatten(block)
        except (KeyError, TypeError, ValueError):
            block = lane.sound_rows(block, self.policy, flatten, "cannot be packed")
            arrays, lengths = flatten(block)
        if not block.tags:
            return Group({}, lengths, []), block.skips
        if self.drops_leading_eos and self.eos is not None:
            arrays, lengths = self._without_leading_eos(arrays, lengths)
        if self.bos is not None:
            arrays, lengths = self._with_bos(arrays, lengths)
        if self.eos is not None:
            arrays, lengths = self._with_eos(arrays, lengths)
        tags, skips = block.tags, block.skips
        if self.overlong != "split" and lengths.max() > self.seq_len:
            kept = np.where(lengths > self.seq_len, self.seq_len if self.overlong == "truncate" else 0, lengths)
            skips += tuple(self._overlong_skip(lane, tag, lost) for tag, lost in zip(tags, lengths - kept) if lost)
            arrays, lengths = _first_tokens(arrays, lengths, kept), kept
        if not lengths.all():
            tags, lengths = list(compress(tags, lengths)), lengths[lengths > 0]
        first_label = self._shift_labels(arrays, np.cumsum(lengths)) if self.shifts and tags else IGNORED
        return Group(arrays, lengths, tags, first_label), skips

    def _overlong_skip(self, lane: Lane, tag: Tag, tokens_lost: int) -> Skip:
        branch = lane.context.origins.branch(first_code(tag))
        if self.overlong != "refuse":
            return Skip(branch, 0, 0, "", int(tokens_lost), is_overlong=True)
        reason = (
            f"it has {tokens_lost} tokens, and pack cannot keep it whole in {self.seq_len}. Resume with "
            'pack(..., overlong="truncate"), or with "drop" or "split" and strict=False'
        )
        return self.policy.reject(lane.error(reason, tag), branch)

    def _without_leading_eos(self, arrays: Arrays, lengths: NDArray[Any]) -> tuple[Arrays, NDArray[Any]]:
        ids, ends = arrays["input_ids"], np.cumsum(lengths)
        leads = (lengths > 1) & (_at(ids, ends - lengths) == self.eos)
        if not leads.any():
            return arrays, lengths
        if leads.all() and len(arrays) == 1 and not (_at(ids, ends - 1) == self.eos).any():
            return {"input_ids": np.roll(ids, -1)}, lengths  # each then ends with the next one's, which is quicker
        return {name: np.delete(array, (ends - lengths)[leads]) for name, array in arrays.items()}, lengths - leads

    def _with_bos(self, arrays: Arrays, lengths: NDArray[Any]) -> tuple[Arrays, NDArray[Any]]:
        """BOS takes the values of its document's first token. It is masked if the labels are the user's."""
        starts = np.cumsum(lengths) - lengths
        lacks = (lengths == 0) | (_at(arrays["input_ids"], starts) != self.bos)
        fixed = {"input_ids": self.bos, "labels": IGNORED}
        with_bos = {}
        for name, array in arrays.items():
            firsts = np.where(lengths[lacks] > 0, _at(array, starts[lacks]), 0)
            with_bos[name] = _inserted(array, starts[lacks], fixed.get(name, firsts))
        return with_bos, lengths + lacks

    def _with_eos(self, arrays: Arrays, lengths: NDArray[Any]) -> tuple[Arrays, NDArray[Any]]:
        ends = np.cumsum(lengths)
        is_closed = (lengths > (self.bos == self.eos)) & (_at(arrays["input_ids"], ends - 1) == self.eos)
        lacks = ~is_closed
        if not lacks.any():
            return arrays, lengths
        with_eos = {
            name: _inserted(array, ends[lacks], self._values_at_eos(name, array, ends[lacks], lengths[lacks]))
            for name, array in arrays.items()
        }
        return with_eos, lengths + lacks

    def _shift_labels(self, arrays: Arrays, ends: NDArray[Any]) -> int:
        """Returns the label that is shifted out."""
        labels = arrays.get("labels", arrays["input_ids"])
        arrays["labels"] = np.append(labels[1:], np.int32(IGNORED))
        if not self.joins_labels:
            arrays["labels"][ends - 1] = IGNORED
        return int(labels[0])

    def _values_at_eos(self, name: str, array: NDArray[Any], ends: NDArray[Any], lengths: NDArray[Any]) -> Any:
        """EOS takes the values of its document's last token, and is masked if that is."""
        if name == "input_ids":
            return self.eos
        last = _at(array, ends - 1)
        if name != "labels":
            return np.where(lengths > 0, last, 0)
        return np.where((lengths > 0) & (last != IGNORED), self.eos or 0, IGNORED)


def _first_tokens(arrays: Arrays, lengths: NDArray[Any], kept: NDArray[Any]) -> Arrays:
    """So many of each document."""
    is_kept = np.repeat(np.tile([True, False], len(lengths)), np.stack([kept, lengths - kept], 1).ravel())
    return {name: array[is_kept] for name, array in arrays.items()}


def _with_labels(block: Block) -> Block:
    if block.table is None:
        return replace(block, data=[{"labels": row.get("input_ids")} | row for row in block.data])
    names = block.table.column_names
    lacks_labels = "labels" not in names and "input_ids" in names
    return replace(block, data=block.table.append_column("labels", block.table["input_ids"])) if lacks_labels else block


def _at(array: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Any value will do for an index outside the array, which is that of an empty document."""
    values = array.take(indices, mode="clip") if len(array) else np.zeros(len(indices), array.dtype)
    return values.astype(np.int64) if values.dtype.kind in "iu" else values


def _inserted(array: NDArray[Any], indices: NDArray[Any], values: Any) -> NDArray[Any]:
    """The array keeps its narrow type if the values fit it."""
    if not len(indices):
        return array
    values = np.asarray(values)
    fits = array.dtype.kind not in "iu" or _fits(values, array.dtype)
    return np.insert(array if fits else _narrowed(array, values), indices, values)


def _narrowed(array: NDArray[Any], others: NDArray[Any] | None = None) -> NDArray[Any]:
    """Whole numbers in 4 bytes each, if they and some ``others`` all fit those."""
    fits = _fits(array, np.int32) and (others is None or _fits(others, np.int32))
    return array.astype(np.int32 if fits else np.int64, copy=False)


def _fits(values: NDArray[Any], kind: Any) -> bool:
    return np.iinfo(kind).min <= int(values.min(initial=0)) and int(values.max(initial=0)) <= np.iinfo(kind).max


def per_token_columns(block: Block, ids: str = "input_ids") -> list[str]:
    """``labels`` if it holds lists, and any other list of numbers that is as long as the ids in most rows.

    So one odd row is a bad row, and does not make its neighbours lose the column.
    """
    names = block.column_names()
    others = [name for name in names if name not in (ids, *_NOT_CARRIED)]
    if ids not in names or not others:
        return []
    tokens = list_lengths(block, ids)
    found = []
    for name in others:
        lengths = list_lengths(block, name)
        is_list = lengths != _NO_LIST
        fitting = np.count_nonzero(is_list & (lengths == tokens))
        if 2 * fitting > len(block) or (name == "labels" and is_list.any()):
            found.append(name)
    return found


def list_lengths(block: Block, name: str) -> NDArray[Any]:
    """Of each row's list of numbers."""
    if block.table is None:
        return np.array([_length(row.get(name)) for row in block.data])
    column = block.table[name]
    if not _holds_numbers(column.type):
        return np.full(len(block), _NO_LIST)
    return np.asarray(pc.list_value_length(column).fill_null(_NO_LIST))


def _length(value: Any) -> int:
    is_sequence = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    if not is_sequence:
        return _NO_LIST
    holds_numbers = all(isinstance(first, Number | np.bool_) or torch.is_tensor(first) for first in value[:1])
    return len(value) if holds_numbers else _NO_LIST


def _holds_numbers(kind: pa.DataType) -> bool:
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return False
    return any(test(kind.value_type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def _flatten_all(carried: list[str], obeys_mask: bool, block: Block) -> tuple[Arrays, NDArray[Any]]:
    """The ids and each carried column end to end, and the documents' lengths."""
    if not block.tags:
        return {}, np.zeros(0, np.int64)
    if "input_ids" not in block.column_names():
        raise KeyError("it has no input_ids; tokenize first")
    ids, lengths = _flatten(block, "input_ids")
    arrays = {"input_ids": ids}
    for name in carried:
        arrays[name], counts = _flatten(block, name)
        if not np.array_equal(counts, lengths):
            raise ValueError(f"{name!r} has {counts[0]} values for {lengths[0]} tokens; see pack(columns=)")
    is_masked = obeys_mask and "attention_mask" in block.column_names()
    return _without_padding(arrays, lengths, block) if is_masked else (arrays, lengths)


def _without_padding(arrays: Arrays, lengths: NDArray[Any], block: Block) -> tuple[Arrays, NDArray[Any]]:
    """Leave out the tokens whose ``attention_mask`` is 0. A row that has no mask has no padding."""
    has_mask = list_lengths(block, "attention_mask") != _NO_LIST
    if not has_mask.any():
        return arrays, lengths
    mask, counts = _flatten(block if has_mask.all() else block.pick(np.flatnonzero(has_mask)), "attention_mask")
    if mask.all():
        return arrays, lengths
    if not np.array_equal(counts, lengths[has_mask]):
        raise ValueError(f"'attention_mask' has {counts[0]} values for {lengths[0]} tokens")
    is_real = np.ones(lengths.sum(), bool)
    is_real[np.repeat(has_mask, lengths)] = mask != 0
    real_before = np.concatenate([[0], np.cumsum(is_real)])
    ends = np.cumsum(lengths)
    return {name: array[is_real] for name, array in arrays.items()}, real_before[ends] - real_before[ends - lengths]


def _flatten(block: Block, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if block.table is None:
        lists = [np.asarray(row[name]) for row in block.data]
        lengths = list(map(len, lists))
        values = np.concatenate([each for each in lists if len(each)] or [np.zeros(0, int)])
    else:
        column = block.table[name]
        if not _holds_numbers(column.type) or column.null_count:
            raise TypeError(f"{name!r} is no list of numbers")
        lengths = pc.list_value_length(column).to_numpy()
        values = pc.list_flatten(column).to_numpy()
    if values.ndim != 1 or values.dtype.kind not in ("iu" if name == "input_ids" else "iufb"):
        raise TypeError(f"{name!r} is no list of numbers")
    if values.dtype.kind in "iu" and values.itemsize > 4:
        values = _narrowed(values)
    return values, np.asarray(lengths, np.int64)
