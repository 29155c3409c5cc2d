"""Makes rows of the members of a WebDataset shard, with the values that datasets gives them.

datasets works out anew for each member what its ending means, which takes a third of the time of reading. So it makes
only the first sample that has some endings, and the later ones are made after that example.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from shardmark.formats.reader import Builder
from shardmark.pipeline.block import Row
from shardmark.storage.archives import Member

_MOST_PATTERNS = 64  # names with further dots can give each sample its own endings


class Sample(msgspec.Struct, gc=False):
    key: str
    members: list[Member]


class _Field(NamedTuple):
    """What becomes of a member."""

    name: str
    decode: Callable[[bytes], Any] | None = None
    is_media: bool = False


class _Pattern(NamedTuple):
    blank: Row  # all that is the same in each row: the shard's URL, and None for the fields that no member fills
    fields: list[_Field]


class RowMaker:
    """For the samples of one file."""

    def __init__(self, builder: Builder, file: int) -> None:
        self._builder = builder
        self._file = file
        self._patterns: dict[tuple[str, ...], _Pattern | None] = {}  # by the members' endings

    def rows_of(self, sample: Sample) -> list[Row]:
        """One row, or none if datasets leaves the members out."""
        key, members, after_key = sample.key, sample.members, len(sample.key) + 1
        endings = tuple([member.name[after_key:] for member in members])
        if not (pattern := self._patterns.get(endings)):
            rows = self._builder.samples_of(self._file, [(member.name, member.data) for member in members])
            if len(rows) == 1 and len(self._patterns) < _MOST_PATTERNS:
                self._patterns[endings] = self._pattern_of(rows[0], endings, members)
            return rows
        row = pattern.blank.copy()
        row["__key__"] = key
        for (name, decode, is_media), member in zip(pattern.fields, members):
            data = member.data
            row[name] = decode(data) if decode else {"path": member.name, "bytes": data} if is_media else data
        return [row]

    def _pattern_of(self, row: Row, endings: tuple[str, ...], members: list[Member]) -> _Pattern | None:
        """None if the row shows that datasets does more, as it does with a compressed member."""
        fields = [self._field_of(ending, member, row.get(ending)) for ending, member in zip(endings, members)]
        if None in fields or len({ending.lower() for ending in endings}) < len(endings):
            return None
        return _Pattern(dict.fromkeys(row) | {"__url__": row["__url__"]}, list(filter(None, fields)))

    def _field_of(self, ending: str, member: Member, value: Any) -> _Field | None:
        if value is None or not member.data:  # which tell nothing
            return None
        is_media = isinstance(value, dict) and value.keys() == {"path", "bytes"}
        if decode := self._builder.decoder_of(ending):
            return None if is_media else _Field(ending, decode)
        stored = value["bytes"] if is_media and value["path"] == member.name else value
        return _Field(ending, is_media=is_media) if type(stored) is bytes and stored == member.data else None
