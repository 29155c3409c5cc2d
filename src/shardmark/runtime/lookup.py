"""Turns the codes that rows carry back into the names of sources and files, and the numbers of rows."""

from typing import NamedTuple

from shardmark.checkpoint.fingerprint import BRANCH_SEPARATOR
from shardmark.errors import DataError
from shardmark.pipeline import origins
from shardmark.pipeline.origins import Origin
from shardmark.sources.source import Source

UNNAMED = "data"
"""What origins and totals call the source of a recipe that has only one."""
_MAX_ANCHORS = 1 << 14


class _Anchor(NamedTuple):
    """What the rows share that count from one place in one file."""

    source: str
    file: str
    code_of_row_0: int


class SourceLookup:
    def __init__(self) -> None:
        self.use([])

    def use(self, sources: list[tuple[str, Source]]) -> None:
        """All sources of a recipe, with the names of their branches, in the order of their numbers."""
        self._sources = sources
        self._anchors: dict[int, _Anchor] = {}
        names = [name.partition(BRANCH_SEPARATOR)[0] for name, _ in sources]
        self._source_ids = list(map(sorted(set(names)).index, names))

    def source_id(self, code: int) -> int:
        return self._source_ids[origins.source_and_pass(code >> origins.PASS_SHIFT)[0]]

    def locate(self, code: int) -> Origin:
        source, file, code_of_row_0 = self._anchors.get(code >> origins.FIELD_BITS) or self._find_anchor(code)
        return tuple.__new__(Origin, (source, file, code - code_of_row_0))  # faster than its constructor

    def error(self, reason: str, code: int | None) -> DataError:
        if code is None:
            return DataError(reason)
        address = origins.decode(code)
        reader = self._sources[address.source][1].reader
        row = reader.row_number(address, quickly=True)
        if row is None:
            reason += f" (it is line {address.row + 1} of those that begin at or after byte {address.anchor})"
        return DataError(reason, reader.name(address.file), row)

    def branch(self, code: int | None) -> str:
        return self._sources[0 if code is None else origins.decode(code).source][0]

    def _find_anchor(self, code: int) -> _Anchor:
        address = origins.decode(code)
        name, source = self._sources[address.source]
        row = source.reader.row_number(address)
        assert row is not None
        if len(self._anchors) > _MAX_ANCHORS:
            self._anchors.clear()
        anchor = _Anchor(name or UNNAMED, source.reader.name(address.file), code - row)
        self._anchors[code >> origins.FIELD_BITS] = anchor
        return anchor


class IndexLookup:
    """For a dataset that has no files. A code is the index of an item."""

    def __init__(self, dataset: object) -> None:
        self._name = type(dataset).__name__

    def locate(self, code: int) -> Origin:
        return Origin(UNNAMED, self._name, code)

    def error(self, reason: str, code: int | None) -> DataError:
        return DataError(reason) if code is None else DataError(reason, self._name, code)

    def branch(self, code: int | None) -> str:
        return ""

    def source_id(self, code: int) -> int:
        return 0
