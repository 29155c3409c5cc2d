"""Counts the tokens of samples, and those that have a label. It looks at the samples, whatever stage has made them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmark.pipeline.block import Block
from shardmark.pipeline.origins import PASS_SHIFT, Credit, SharedCodes, Tag, source_and_pass, trace
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_documents import list_lengths
from shardmark.stages.pack_sequences import packed_rows


def count_tokens(block: Block, credited: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """By the number of a source, the tokens without padding, and the labelled ones, of which only the sum is exact.

    ``credited`` is the ``sum_credits`` of the block's tags, which is exact for packed sequences.
    """
    is_packed = block.decode is packed_rows
    if not block.tags or not (is_packed or _has_ids(block)):
        return {}
    tokens: Counter[int] = Counter()
    labelled: Counter[int] = Counter()
    if is_packed:
        for key, (_, count) in credited.items():
            tokens[source_and_pass(key)[0]] += count
        sequences: Any = block.data
        labelled[min(tokens, default=0)] = sum(each.count_labels() for each in sequences)
    else:
        by_row = _count_in_rows(block.data) if block.table is None else _count_in_columns(block)
        for tag, (count, labels) in zip(block.tags, by_row):
            origin, shares = trace(tag), _shares_of(tag)
            unpadded = sum(each for _, _, each in origin.credits) if origin.is_padded else count
            _share_out(min(count, unpadded), shares, tokens)
            _share_out(labels, shares, labelled)
    return {source: (count, labelled[source]) for source, count in tokens.items()}


def _has_ids(block: Block) -> bool:
    first = block.data[0] if block.table is None else block.table.schema.names
    return isinstance(first, dict | list) and "input_ids" in first


def _count_in_rows(rows: Any) -> Iterable[tuple[int, int]]:
    for row in rows:
        ids, mask, labels = (row.get(name) for name in ("input_ids", "attention_mask", "labels"))
        tokens = _count_other_than(None, ids)
        has_mask = mask is not None and _count_other_than(None, mask) == tokens
        yield _count_other_than(0, mask) if has_mask else tokens, _count_other_than(IGNORED, labels)


def _count_other_than(left_out: int | None, values: Any) -> int:
    """In a list, a list of lists, an array or a tensor. Any other value, such as a class, has no tokens."""
    if isinstance(values, list | tuple):
        if values and not isinstance(values[0], int):
            return sum(_count_other_than(left_out, each) for each in values)
        return len(values) - (0 if left_out is None else values.count(left_out))
    if not getattr(values, "ndim", 0):
        return 0
    return int(np.prod(values.shape) if left_out is None else (values != left_out).sum())


def _count_in_columns(block: Block) -> Iterable[tuple[int, int]]:
    table: pa.Table = block.data
    lengths = list_lengths(block, "input_ids")
    if lengths.min() < 0:
        wanted = [name for name in ("input_ids", "attention_mask", "labels") if name in table.column_names]
        return _count_in_rows(table.select(wanted).to_pylist())
    masked = _count_equal_to(0, block, "attention_mask") if "attention_mask" in table.column_names else 0
    labelled = np.zeros(len(block), int)
    if "labels" in table.column_names:
        labelled = np.maximum(0, list_lengths(block, "labels")) - _count_equal_to(IGNORED, block, "labels")
    return zip(np.maximum(0, lengths - masked).tolist(), labelled.tolist())


def _count_equal_to(value: int, block: Block, name: str) -> Any:
    """In each row's list."""
    lengths = np.maximum(0, list_lengths(block, name))
    if not lengths.any():
        return 0
    table: pa.Table = block.data
    is_equal = pc.list_flatten(table[name]).to_numpy() == value
    return np.bincount(np.repeat(np.arange(len(block)), lengths)[is_equal], minlength=len(block))


def _shares_of(tag: Tag) -> dict[int, float]:
    """A row that a function has made of many gets the shares of its whole batch."""
    origin = trace(tag)
    if isinstance(codes := origin.codes, SharedCodes):
        codes.shares = codes.shares or _shares_among(codes.credits or [(code, 1, 0) for code in codes])
        return codes.shares
    return _shares_among(origin.credits or [(code, 1, 0) for code in origin.codes])


def _shares_among(credits: Iterable[Credit]) -> dict[int, float]:
    """By their tokens, or by their rows where those are unknown."""
    weights: dict[int, float] = {}
    for code, _, tokens in credits:
        source, _ = source_and_pass(code >> PASS_SHIFT)
        weights[source] = weights.get(source, 0) + (tokens or 1)
    total = sum(weights.values())
    return {source: weight / total for source, weight in weights.items()}


def _share_out(count: int, shares: dict[int, float], totals: Counter[int]) -> None:
    """So that the parts add up to the count."""
    share_so_far, given = 0.0, 0
    for source, share in shares.items():
        share_so_far += share
        totals[source] += round(count * share_so_far) - given
        given = round(count * share_so_far)
