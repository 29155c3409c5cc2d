"""The base of all cursors, and the one way from a saved cursor back to a typed one.

A cursor is saved as the JSON list of its fields, so the order of the fields is part of the state format. A stage does
not know the type of its input's cursor. It holds that as an ``object``, and the input parses it when it is opened.
"""

from typing import Annotated, Any, TypeVar

import msgspec

from shardmark.errors import damaged_state

C = TypeVar("C")

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 47)]
"""Any number of rows, samples, tokens or passes. No run comes near the limit."""
Positive = Annotated[int, msgspec.Meta(ge=1)]


class Cursor(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Where a source or a stage stands. It holds positions and counts, and never a row."""


class Bookmark(Cursor, frozen=True):
    """A place between any two rows: the cursor in front of a block, and how many rows after it are used."""

    cursor: object
    rows: Count
    check: Count = 0  # of the origins of those rows, if a function of the user's may change which they are
    time: Count = 0  # in billionths of a pass, where a shuffled concatenation needs it within a long block


START = Bookmark(None, 0)


def parse_cursor(kind: "type[C] | Any", saved: object) -> C | None:
    """Validate a cursor that came through JSON. One that is already typed passes, and so does None, the start."""
    if isinstance(saved, msgspec.Raw):  # another rank's, which has not been needed so far
        saved = msgspec.json.decode(saved)
    if saved is None:
        return None
    try:
        cursor: C = msgspec.convert(saved, kind)
    except msgspec.ValidationError as error:
        raise damaged_state(f"a cursor is no {getattr(kind, '__name__', kind)}: {error}") from None
    return cursor


def require(holds: object, fault: str) -> None:
    """For what a type cannot say about a state."""
    if not holds:
        raise damaged_state(fault)
