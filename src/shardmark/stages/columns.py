"""Selecting, removing and renaming columns. Sources learn what is wanted, and read no more."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmark.blocks import Block
from shardmark.node import Blocks, Lane, Node, Stage


class Columns(Stage):
    """``names`` gives a column its new name, or None to remove it. ``only`` removes all that it does not name."""

    def __init__(self, parent: Node, label: str, names: Mapping[str, str | None], only: bool = False) -> None:
        super().__init__(parent, label)
        self.names, self.only = names, only

    def inner(self, cursor: Any) -> Any:
        return cursor

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        def wants(column: str) -> bool:
            name = self.names.get(column, None if self.only else column)
            return name is not None and lane.wants(name)

        blocks = self.parent.open(replace(lane, wants=wants), cursor)
        needed = [column for column in self.names if wants(column)]
        return ((self._apply(lane, block, needed), after) for block, after in blocks)

    def _apply(self, lane: Lane, block: Block, needed: list[str]) -> Block:
        def renamed(columns: Mapping[str, Any]) -> dict[str, Any]:
            others = {} if self.only else {name: value for name, value in columns.items() if name not in self.names}
            return others | {self.names[name] or name: columns[name] for name in needed}

        if block.decode and (not block.columnar or any(self.names[name] != name for name in needed)):
            block = Block(lane.rows(block), block.tags, block.skips)
        present = [dict.fromkeys(block.data.column_names)] if block.columnar else block.data
        for columns, tag in zip(present, block.tags):
            if missing := [name for name in needed if name not in columns]:
                raise lane.error(f"{self.label} needs the column {missing[0]!r}, which is not there", tag)
        if not block.tags:
            return Block([], [], block.skips)
        if block.columnar:
            olds = renamed({name: name for name in block.data.column_names})
            data = block.data.select(list(olds.values())).rename_columns(list(olds))
        else:
            data = [renamed(row) for row in block.data]
        return replace(block, data=data, features=block.features and renamed(block.features))


def select(parent: Node, names: str | Sequence[str]) -> Node:
    return Columns(parent, f"select_columns({listed(names)})", {name: name for name in listed(names)}, only=True)


def remove(parent: Node, names: str | Sequence[str]) -> Node:
    return Columns(parent, f"remove_columns({sorted(listed(names))})", dict.fromkeys(listed(names)))


def rename(parent: Node, names: Mapping[str, str]) -> Node:
    return Columns(parent, f"rename_columns({dict(names)})", names)


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
