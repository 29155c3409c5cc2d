"""Selects, removes and renames columns. Sources learn what is wanted, and read no more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardmark.pipeline.block import Block, no_rows
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stage import BlockStage


class Columns(BlockStage):
    """``names`` gives a column its new name, or None to remove it. ``only`` removes all that it does not name."""

    touches_values = False

    def __init__(self, parent: AnyNode, label: str, names: Mapping[str, str | None], only: bool = False) -> None:
        super().__init__(parent, label)
        self.names = names
        self.only = only

    def derive_features(self) -> Mapping[str, Any] | None:
        features = self.parent.features
        return features and self._renamed(features, [name for name in features if self.names.get(name)])

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=partial(self._is_wanted, lane))

    def converter(self, lane: Lane) -> Callable[[Block], Block]:
        needed = [column for column in self.names if self._is_wanted(lane, column)]
        return partial(self._convert, lane, needed)

    def _is_wanted(self, lane: Lane, column: str) -> bool:
        new_name = self.names.get(column, None if self.only else column)
        return new_name is not None and lane.wants(new_name)

    def _convert(self, lane: Lane, needed: list[str], block: Block) -> Block:
        if not block.tags:
            return no_rows(*block.skips)
        renames = any(self.names[name] != name for name in needed)
        if block.table is None or renames:  # what decodes the block goes by the old names
            block = lane.decoded(block)
        self._check(lane, needed, block)
        if block.table is None:
            data = [self._renamed(row, needed) for row in block.data]
        else:
            old_names = self._renamed({name: name for name in block.table.column_names}, needed)
            data = block.table.select(list(old_names.values())).rename_columns(list(old_names))
        return replace(block, data=data, features=block.features and self._renamed(block.features, needed))

    def _check(self, lane: Lane, needed: list[str], block: Block) -> None:
        rows = block.data if block.table is None else [block.table.column_names]
        for present, tag in zip(rows, block.tags):
            if missing := [name for name in needed if name not in present]:
                raise lane.error(f"{self.label} needs the column {missing[0]!r}, which is not there", tag)

    def _renamed(self, columns: Mapping[str, Any], needed: list[str]) -> dict[str, Any]:
        untouched = {} if self.only else {name: value for name, value in columns.items() if name not in self.names}
        return untouched | {self.names[name] or name: columns[name] for name in needed}


def select(parent: AnyNode, names: str | Sequence[str]) -> Columns:
    return Columns(parent, f"select_columns({listed(names)})", {name: name for name in listed(names)}, only=True)


def remove(parent: AnyNode, names: str | Sequence[str]) -> Columns:
    return Columns(parent, f"remove_columns({sorted(listed(names))})", dict.fromkeys(listed(names)))


def rename(parent: AnyNode, names: Mapping[str, str]) -> Columns:
    return Columns(parent, f"rename_columns({dict(names)})", names)


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
