"""Replaces a column of text with ``input_ids``, which stay in one array a block."""

from typing import Any

import pyarrow as pa

from shardmark.blocks import Block
from shardmark.node import Blocks, Lane, Node, Stage, Tap
from shardmark.origins import Tag, Trace, trace
from shardmark.stages.encoder import Disagreement, Encoder
from shardmark.state import Fingerprint

DOCUMENTS = 64


class Tokenize(Stage):
    """Cursor: the input's mark."""

    def __init__(self, parent: Node, tokenizer: Any, column: str, fast: bool) -> None:
        super().__init__(parent, "")
        self.encoder, self.column = Encoder(tokenizer, fast), column

    def fingerprint(self) -> Fingerprint:
        self.encoder.refresh()
        self.label = f"tokenize({self.column!r}, tokenizer {self.encoder.identity})"
        return super().fingerprint()

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        tap = self.parent.tap(lane, cursor and cursor[0], wants=lambda name: name == self.column or lane.wants(name))
        return self._blocks(tap, lane)

    def _blocks(self, tap: Tap, lane: Lane) -> Blocks:
        while block := tap.next(DOCUMENTS):
            if block.decode:
                block = Block(lane.rows(block), block.tags, block.skips)
            if block.columnar and self.column not in block.data.column_names:
                raise lane.error(f"tokenize finds no column {self.column!r}; name one with column=", block.tags[0])
            try:
                block = self._encode(lane, block, self._texts(block))
            except (KeyError, TypeError, ValueError):
                block = lane.sift(block, self.policy, self._check, f"its {self.column!r} cannot be tokenized")
                block = self._encode(lane, block, self._texts(block))
            yield block, (tap.mark(),)

    def _texts(self, block: Block) -> list[str]:
        texts = block.column(self.column)
        if others := set(map(type, texts)) - {str}:
            raise TypeError(f"it is {others.pop().__name__}, not text")
        return texts

    def _check(self, block: Block) -> None:
        self._texts(block)[0].encode()  # half of a surrogate pair is legal JSON, but no text

    def _encode(self, lane: Lane, block: Block, texts: list[str]) -> Block:
        if not texts:
            return block
        try:
            ids, offsets = self.encoder.encode(texts)
        except Disagreement as error:
            raise lane.error(
                f"{self.encoder.name} and the tokenizer give different ids. Resume with tokenize(..., fast=False)",
                block.tags[error.args[0]],
            ) from None
        column = pa.LargeListArray.from_arrays(offsets, ids)
        tags = [_with_tokens(tag, count) for tag, count in zip(block.tags, (offsets[1:] - offsets[:-1]).tolist())]
        names = block.data.column_names if block.columnar else dict.fromkeys(k for row in block.data for k in row)
        kept = [name for name in names if name not in (self.column, "input_ids") and lane.wants(name)]
        if block.columnar or not kept:
            return Block(pa.table({name: block.data[name] for name in kept} | {"input_ids": column}), tags, block.skips)
        rows = zip(block.data, column.to_pylist())
        return Block([{k: row[k] for k in kept if k in row} | {"input_ids": v} for row, v in rows], tags, block.skips)


def _with_tokens(tag: Tag, count: int) -> Tag:
    codes, credit = trace(tag)
    return Trace(codes, ((codes[0], sum(rows for _, rows, _ in credit), count),)) if codes else tag
