"""Replaces a column of text with ``input_ids``, which stay in one array a block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import List, Value
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind
from shardmark.checkpoint.state import Fingerprint
from shardmark.errors import DataError
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.origins import Tag, Trace
from shardmark.pipeline.stage import Stage, StageCursor
from shardmark.pipeline.stream import RowStream
from shardmark.pipeline.tokens import Tokens
from shardmark.stages.encoder import Disagreement, encoder_for

DOCUMENTS = 64
"""So many are tokenized, or packed, at a time, unless they are long."""


_ENCODER_BYTES = 100 << 20


class Tokenize(Stage[StageCursor]):
    start = StageCursor(START)
    kind = Kind.ONE_FOR_ONE

    def __init__(self, parent: AnyNode, tokenizer: Any, column: str, fast: bool) -> None:
        super().__init__(parent, "")
        self.encoder = encoder_for(tokenizer, fast)
        self.column = column
        self.inputs_used = [column]  # the columns that it reads, and replaces
        self.skips_rows = self.policy.skip

    def fingerprint(self) -> Fingerprint:
        self._update_label()
        return super().fingerprint()

    def simplified(self) -> AnyNode:
        if not self.label:
            self._update_label()
        return super().simplified()

    def describe(self) -> list[str]:
        return [*self.parent.describe(), f"tokenize({self.column!r})"]

    def derive_features(self) -> Mapping[str, Any] | None:
        features = self.parent.features
        others = {name: each for name, each in (features or {}).items() if name not in self.inputs_used}
        added = ["input_ids", *["labels"] * self.tokens.has_labels]
        return features and others | dict.fromkeys(added, List(Value("int64")))

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.encoder.own.eos_token_id, self.encoder.own.pad_token_id)

    @property
    def name_in_profile(self) -> str:
        return "tokenize"

    def explained(self) -> Mapping[str, str]:
        return {"encoders": self.encoder.name}

    def shared_memory(self) -> Mapping[object, int]:
        return {self.encoder: _ENCODER_BYTES}

    def held_bytes(self, input_row_bytes: float) -> float:
        return 2 * input_row_bytes  # its input's last rows, and their tokens

    def _update_label(self) -> None:
        """The user may have added tokens since the recipe was built."""
        self.encoder.refresh()
        self.label = f"tokenize({self.column!r}, tokenizer {self.encoder.identity})"

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=lambda name: name in self.inputs_used or lane.wants(name))

    def blocks(self, rows: RowStream, lane: Lane, cursor: StageCursor) -> Blocks[StageCursor]:
        while block := rows.next_few(DOCUMENTS):
            block = lane.decoded(block)
            if block.table is not None and self.column not in block.table.column_names:
                raise lane.error(f"tokenize finds no column {self.column!r}; name one with column=", block.tags[0])
            try:
                block = self._tokenize(lane, block)
            except (DataError, MemoryError):
                raise
            except Exception:
                block = lane.sound_rows(block, self.policy, self._check, f"its {self.column!r} cannot be tokenized")
                block = self._tokenize(lane, block)
            yield block, StageCursor(rows.bookmark())

    def _texts(self, block: Block) -> list[str]:
        texts = block.column(self.column)
        if others := set(map(type, texts)) - {str}:
            hint = '; for chats, name the column "messages"' * (list in others)
            raise TypeError(f"it is {others.pop().__name__}, not text{hint}")
        return texts

    def _check(self, row: Block) -> None:
        self._texts(row)[0].encode()  # half of a surrogate pair is legal JSON, but no text
        self.encoder.encode(self._texts(row))

    def _encode(self, lane: Lane, block: Block) -> tuple[dict[str, NDArray[Any]], NDArray[np.int64]]:
        """The new columns with all rows end to end, and the offsets at which the rows begin and end."""
        try:
            ids, offsets = self.encoder.encode(self._texts(block))
        except Disagreement as error:
            raise lane.error(
                f"{self.encoder.name} and the tokenizer give different ids. Resume with tokenize(..., fast=False)",
                block.tags[error.document],
            ) from None
        return {"input_ids": ids}, offsets

    def _tokenize(self, lane: Lane, block: Block) -> Block:
        if not block.tags:
            return block
        arrays, offsets = self._encode(lane, block)
        new = {name: pa.LargeListArray.from_arrays(offsets, values) for name, values in arrays.items()}
        tags = list(map(_with_tokens, block.tags, np.diff(offsets).tolist()))

        kept = [name for name in block.column_names() if name not in (*self.inputs_used, *new) and lane.wants(name)]
        if block.table is not None or not kept:
            columns = {} if block.table is None else {name: block.table[name] for name in kept}
            return Block(pa.table(columns | new), tags, block.skips)
        rows = [{name: row[name] for name in kept if name in row} for row in block.data]
        for name, column in new.items():
            for row, values in zip(rows, column.to_pylist()):
                row[name] = values
        return Block(rows, tags, block.skips)


def special_id(node: AnyNode, name: str) -> int | None:
    """The ``eos_token_id`` or the ``pad_token_id`` of the tokens below a node, if all that know one agree."""
    known = {
        getattr(each, name) for each in node.all_tokens() if getattr(each, name) is not None or not each.are_from_files
    }
    return known.pop() if len(known) == 1 else None


def _with_tokens(tag: Tag, tokens: int) -> Tag:
    if isinstance(tag, int):
        return Trace((tag,), ((tag, 1, tokens),))
    return Trace(tag.codes, ((tag.codes[0], tag.rows, tokens),)) if tag.codes else tag
