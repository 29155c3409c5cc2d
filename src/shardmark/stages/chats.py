"""``tokenize`` of chats: it applies the chat template, and adds ``labels`` for what the assistant says."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Value
from numpy.typing import NDArray

from shardmark.order.seeds import digest
from shardmark.pipeline.block import Block, Row
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.tokens import IGNORED, Tokens
from shardmark.stages.chat_template import CLOCK, Chat, ChatTemplate
from shardmark.stages.tokenize import Tokenize

_USUAL_COLUMNS = ("messages", "conversation", "conversations")


def holds_chats(node: AnyNode, column: str) -> bool:
    """By the column's type, or by its name where that is unknown."""
    feature = (node.features or {}).get(column)
    is_list = isinstance(feature, list) or hasattr(feature, "feature")
    return is_list or (column in _USUAL_COLUMNS and not isinstance(feature, Value))


class TokenizeChats(Tokenize):
    def __init__(self, parent: AnyNode, tokenizer: Any, column: str) -> None:
        self._template = ChatTemplate(tokenizer)
        super().__init__(parent, tokenizer, column, fast=False)
        self.inputs_used = [column, "tools", "chat_template_kwargs"]

    @property
    def tokens(self) -> Tokens:
        return super().tokens._replace(has_labels=True, are_chats=True)

    @property
    def reads_date(self) -> bool:
        return CLOCK in self._template.text

    def _update_label(self) -> None:
        self.encoder.refresh()
        template = digest(self._template.text)
        self.label = f"tokenize({self.column!r}, tokenizer {self.encoder.identity}, template {template})"

    def _check(self, row: Block) -> None:
        self._template.encode(self._chat_of(row.rows()[0]))

    def _encode(self, lane: Lane, block: Block) -> tuple[dict[str, NDArray[Any]], NDArray[np.int64]]:
        encoded = [self._template.encode(self._chat_of(row), lane.date) for row in block.rows()]
        ids, is_said = (np.concatenate(each) for each in zip(*encoded))
        offsets = np.cumsum([0, *(len(each) for each, _ in encoded)])
        return {"input_ids": ids, "labels": np.where(is_said, ids, np.int32(IGNORED))}, offsets

    def _chat_of(self, row: Row) -> Chat:
        messages, tools, options = (_as_written(row.get(name)) for name in self.inputs_used)
        if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise TypeError('it is no list of messages that each have a "role"')
        return Chat([{"content": ""} | message for message in messages], tools or None, options or {})


def _as_written(value: Any) -> Any:
    """Files store such values as JSON text, or as columns, which give each dict all the keys that any has."""
    return _without_nulls(json.loads(value) if isinstance(value, str) and value else value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple | np.ndarray) else value
