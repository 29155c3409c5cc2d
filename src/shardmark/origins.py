"""Where a sample came from. On its way that is one integer a row, which costs next to nothing to carry."""

from typing import NamedTuple

BITS = 48
FIELD = 1 << BITS
CODE_BYTES = 5 * BITS // 8


class Origin(NamedTuple):
    """A row of a file. ``row`` counts from 0; in JSON Lines it is the line, blank ones included."""

    source: str
    file: str
    row: int


class Address(NamedTuple):
    """The fields of a code. ``row`` counts from the byte ``anchor``, for readers that start in mid-file."""

    source: int
    passes: int
    file: int
    anchor: int
    row: int


class Trace(NamedTuple):
    """The origin of a sample that is more than one plain row.

    ``credit`` lists (code, rows, tokens) for the totals, so that a row that feeds many samples counts once.
    """

    codes: tuple[int, ...]
    credit: tuple[tuple[int, int, int], ...]


Tag = int | Trace
NOWHERE = Trace((), ())
PASS_SHIFT = 3 * BITS
"""Codes that are equal above this bit come from one pass of one source."""


def encode(address: Address) -> int:
    code = 0
    for field in address:
        code = code << BITS | field
    return code


def decode(code: int) -> Address:
    return Address(*((code >> shift * BITS) % FIELD for shift in (4, 3, 2, 1, 0)))


def trace(tag: Tag) -> Trace:
    return Trace((tag,), ((tag, 1, 0),)) if isinstance(tag, int) else tag


class Trail:
    """The row that this worker is at, in memory that outlives it, so that its death can be placed."""

    memory: memoryview | None = None

    @classmethod
    def leave(cls, tag: Tag) -> None:
        if cls.memory is not None:
            code = tag if isinstance(tag, int) else tag.codes[0] if tag.codes else -1
            cls.memory[:] = (code + 1).to_bytes(CODE_BYTES, "big")
