"""Casts to features, and says how rows will be decoded and formatted. It changes values, never positions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from datasets.features.features import cast_to_python_objects, require_decoding
from datasets.formatting import TensorFormatter, get_formatter

from shardmark.blocks import Block, Data, plain_rows
from shardmark.features import Caster
from shardmark.node import Blocks, Lane, Node, Stage


@dataclass(frozen=True)
class Formatting:
    features: Mapping[str, Any] | None
    kind: str | None = None  # of with_format
    stored: bool = False  # the input holds values as files store them, not as a function returned them
    tokens: Any = None  # for images and audio that are links into private repos
    last: bool = False  # datasets formats for the user by row and for a function by batch, and the types differ


class Format(Stage):
    def __init__(self, parent: Node, formatting: Formatting) -> None:
        super().__init__(parent, "")
        self.formatting = formatting

    def inner(self, cursor: Any) -> Any:
        return cursor

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        formatter = _Formatter(self.formatting, lane)
        return ((self._apply(lane, formatter, block), after) for block, after in self.parent.open(lane, cursor))

    def _apply(self, lane: Lane, formatter: "_Formatter", block: Block) -> Block:
        if not block.tags:
            return block
        features = formatter.caster.features if formatter.caster else None
        if self.formatting.stored:
            if features is not None and block.features != features:
                try:
                    block = formatter.cast(block)
                except Exception:
                    block = lane.sift(block, self.policy, formatter.cast, "does not fit the features")
                    block = formatter.cast(block)
            block = replace(block, decode=formatter.stored if formatter.decodes or formatter.kind else None)
        elif formatter.kind or block.decode or formatter.decodes or features not in (None, block.features):
            block = Block(lane.rows(block), block.tags, block.skips, decode=formatter.returned)
        if self.policy.skip and formatter.decodes:  # try now, while a row can still be left out
            block = lane.sift(block, self.policy, Block.rows, "does not decode")
        return block


class _Formatter:
    def __init__(self, formatting: Formatting, lane: Lane) -> None:
        features = formatting.features
        self.caster = Caster({name: kind for name, kind in features.items() if lane.wants(name)}) if features else None
        wanted = self.caster and self.caster.features
        self.decodes = bool(wanted) and any(map(require_decoding, wanted.values()))  # type: ignore[union-attr]
        self.kind, self._last = formatting.kind, formatting.last
        self._theirs = get_formatter(self.kind, features=wanted)
        self._decode = wanted and partial(wanted.decode_example, token_per_repo_id=formatting.tokens)

    def cast(self, block: Block) -> Block:
        assert self.caster
        data = self.caster.table(block.data) if block.columnar else self.caster.rows(block.data)
        return Block(data, block.tags, block.skips, self.caster.features)

    def stored(self, data: Data) -> list[Any]:
        if not self.kind:
            return [self._decode(row) for row in plain_rows(data)] if self._decode else plain_rows(data)
        # Row by row, as datasets does: one null among its neighbours would turn a row's integer into a float.
        tables = (as_table(data[i : i + 1], self.caster) for i in range(len(data)))
        if self._last:
            return list(map(self._theirs.format_row, tables))
        return [{name: values[0] for name, values in self._theirs.format_batch(table).items()} for table in tables]

    def returned(self, rows: Data) -> list[Any]:
        if self.caster and self._decode:
            features = self.caster.features
            rows = [self._decode(features.encode_example(dict.fromkeys(features) | row)) for row in rows]
        return list(map(self._theirs.recursive_tensorize, rows) if isinstance(self._theirs, TensorFormatter) else rows)


def as_table(data: Data, caster: Caster | None = None) -> pa.Table:
    if not isinstance(data, list):
        return data
    if caster:
        return caster.to_table(data)
    return pa.Table.from_pylist(cast_to_python_objects(data, only_1d_for_numpy=True))
