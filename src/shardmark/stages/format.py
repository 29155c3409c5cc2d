"""Casts to features, and says how rows will be decoded and formatted. It changes values, and never positions."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datasets import Image, Value
from datasets.features.features import require_decoding
from datasets.formatting import TableFormatter, TensorFormatter, get_formatter

from shardmark.pipeline.block import Block, Data, Row, plain_rows
from shardmark.pipeline.features import Caster, as_table
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.media import has_decoders, remember_features
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stage import BlockStage


@dataclass(frozen=True)
class Formatting:
    features: Mapping[str, Any] | None
    kind: str | None = None  # of with_format
    stored: bool = False  # the input holds values as files store them, and not as a function returned them
    tokens: Any = None  # for images and audio that are links into private repos
    last: bool = False  # datasets formats for the user by row and for a function by batch, and the types differ
    keeps_others: bool = False  # a function's columns that the features lack


class Format(BlockStage):
    def __init__(self, parent: AnyNode, formatting: Formatting) -> None:
        super().__init__(parent, "")
        self.formatting = formatting
        self.touches_values = bool(formatting.kind)  # a cast knows of views

    def converter(self, lane: Lane) -> Callable[[Block], Block]:
        return _Formatter(self.formatting, lane, self.policy).convert

    def derive_features(self) -> Mapping[str, Any] | None:
        return self.formatting.features or self.parent.features


class Reformat(BlockStage):
    """``cast_column`` and ``with_format``: it changes some of what an earlier formatting says, and keeps the rest."""

    def __init__(self, parent: AnyNode, features: Mapping[str, Any], kind: str | None, sets_kind: bool) -> None:
        super().__init__(parent, "")
        self._features = features
        self._kind = kind
        self._sets_kind = sets_kind

    def converter(self, lane: Lane) -> Callable[[Block], Block]:
        formatters: dict[object, _Formatter] = {}

        def convert(block: Block) -> Block:
            if not block.tags:
                return block
            key = block.decode, tuple(block.features or ())
            if key not in formatters:
                formatters[key] = _Formatter(self._formatting(block), lane, self.policy)
            return formatters[key].convert(block)

        return convert

    def derive_features(self) -> Mapping[str, Any] | None:
        features = self.parent.features
        return features and {**features, **self._features}

    def _formatting(self, block: Block) -> Formatting:
        earlier = getattr(getattr(block.decode, "__self__", None), "formatting", Formatting(None))
        kind = self._kind if self._sets_kind else earlier.kind
        if block.features is None:
            return Formatting(self._features or None, kind, tokens=earlier.tokens, keeps_others=True)
        return Formatting({**block.features, **self._features}, kind, True, earlier.tokens, last=True)


class _Formatter:
    """The formatting of the columns that one lane wants."""

    def __init__(self, formatting: Formatting, lane: Lane, policy: FaultPolicy) -> None:
        self.formatting = formatting
        self._lane = lane
        self._policy = policy
        self._caster = Caster(formatting.features, lane.wants, keeps_others=True) if formatting.features else None
        self._features = self._caster.features if self._caster else None
        self._decodes = any(map(require_decoding, (self._features or {}).values()))
        self._has_decoders = self._decodes and has_decoders(self._features)
        self._images = {name for name, feature in (self._features or {}).items() if type(feature) is Image}
        self._has_only_texts_and_images = all(
            name in self._images or feature == Value("string") for name, feature in (self._features or {}).items()
        )
        self._theirs = get_formatter(formatting.kind, features=self._features)

    def convert(self, block: Block) -> Block:
        if not block.tags:
            return block
        has_work = self._decodes or self.formatting.kind
        if self.formatting.stored:
            block = replace(self._cast_or_reject(block), decode=self._from_stored if has_work else None)
        elif has_work or block.decode or self._features not in (None, block.features):
            block = Block(self._lane.rows(block), block.tags, block.skips, decode=self._from_returned)
        if self._policy.skip and self._decodes:  # try now, while a row can still be left out
            block = self._lane.sound_rows(block, self._policy, Block.rows, "does not decode")
        return block

    def _cast_or_reject(self, block: Block) -> Block:
        if self._features is None or block.features == self._features:
            return block
        try:
            return self._cast(block)
        except Exception:
            return self._cast(self._lane.sound_rows(block, self._policy, self._cast, "does not fit the features"))

    def _cast(self, block: Block) -> Block:
        assert self._caster
        data = self._caster.rows(block.data) if block.table is None else self._caster.table(block.table)
        return Block(data, block.tags, block.skips, self._features)

    def _from_stored(self, data: Data) -> list[Any]:
        """Fields that the features lack, since only later rows have them, are left as they are."""
        features = self._features
        widest = max(map(len, data), default=0) if isinstance(data, list) else data.num_columns
        if features is None or widest <= len(features):
            return self._from_declared(data)
        rows = plain_rows(data)
        declared = self._from_declared([{name: row[name] for name in features} for row in rows])
        return [{**row, **decoded} for row, decoded in zip(rows, declared)]

    def _from_declared(self, data: Data) -> list[Any]:
        if not self.formatting.kind:
            return list(map(self._decode, plain_rows(data)))
        # Row by row, as datasets does: one null among its neighbours would turn a row's integer into a float.
        tables = (as_table(data[i : i + 1], self._caster) for i in range(len(data)))
        if self.formatting.last:
            return [self._remembered(self._theirs.format_row(table)) for table in tables]
        batches = map(self._theirs.format_batch, tables)
        return [self._remembered({name: values[0] for name, values in batch.items()}) for batch in batches]

    def _from_returned(self, rows: Data) -> list[Any]:
        if self._features:
            typed = list(map(self._typed, rows))
            rows = list(map(operator.or_, rows, typed)) if self.formatting.keeps_others else typed
        if isinstance(self._theirs, TensorFormatter):
            return list(map(self._theirs.recursive_tensorize, rows))
        return list(rows)

    def _typed(self, row: Row) -> Any:
        assert self._features
        if (encoded := self._encode_texts_and_images(row)) is None:
            return self._decode(self._features.encode_example(dict.fromkeys(self._features) | row))
        return self._decode(encoded) if self._decodes else encoded

    def _encode_texts_and_images(self, row: Row) -> Row | None:
        """datasets takes long to leave texts and the bytes of images as they are. None for any other row."""
        assert self._features
        if not self._has_only_texts_and_images or row.keys() != self._features.keys():
            return None
        encoded = {}
        for name in self._features:
            value = row[name]
            if name in self._images:
                if type(value) is not dict or value.get("bytes") is None:
                    return None
                value = {"bytes": value["bytes"], "path": value.get("path")}
            elif type(value) is not str:
                return None
            encoded[name] = value
        return encoded

    def _decode(self, row: Row) -> Any:
        if self._features and not self._decodes and row.keys() == self._features.keys():
            return {name: row[name] for name in self._features}  # as datasets would, but slowly
        if self._features:
            row = self._features.decode_example(row, token_per_repo_id=self.formatting.tokens)
        return self._remembered(row)

    def _remembered(self, row: Any) -> Any:
        if self._has_decoders:
            remember_features(row, self._features, self.formatting.tokens)
        return row


def row_format(kind: str | None) -> str | None:
    """A format of tables applies to what functions are given. Samples stay dicts."""
    return None if isinstance(get_formatter(kind), TableFormatter) else kind
