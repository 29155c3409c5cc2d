"""Where a sample came from. On its way that is one integer a row, its *code*, which costs next to nothing to carry."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shardmark.errors import DataError

FIELD_BITS = 48
_FIELD = 1 << FIELD_BITS
_TWO_FIELDS = _FIELD**2


class Origin(NamedTuple):
    """A row of a file, as `provenance` names it.

    Attributes:
        source: Its name in a mixture.
        file: Its path or URL.
        row: Counted from 0. In JSON Lines it is the line, blank ones included.

    Example:
        ```python
        loader.peek()
        files = {origin.file for sample in loader.provenance() for origin in sample}
        ```
    """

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


PLACE_SHIFT = len(Address._fields) * FIELD_BITS
"""For a batched function, the bits from here up tell apart the places of a lane, whose rows are not neighbours."""
CODE_BYTES = (PLACE_SHIFT + 2 * FIELD_BITS) // 8
PASS_SHIFT = 3 * FIELD_BITS
"""Codes that are equal above this bit come from one pass of one source."""
WITHIN_SOURCE = 1 << 4 * FIELD_BITS
"""A code modulo this lacks only the number of its source."""
WITHIN_PASS = 1 << PASS_SHIFT
WITHIN_FILE = 1 << 2 * FIELD_BITS


def encode(address: Address) -> int:
    """Consecutive rows have consecutive codes."""
    code = 0
    for field in address:
        code = code << FIELD_BITS | field
    return code


def decode(code: int) -> Address:
    return Address(*((code >> shift * FIELD_BITS) % _FIELD for shift in (4, 3, 2, 1, 0)))


def source_and_pass(shifted_code: int) -> tuple[int, int]:
    """The fields of ``code >> PASS_SHIFT``."""
    return divmod(shifted_code % _TWO_FIELDS, _FIELD)


Credit = tuple[int, int, int]
"""A code, and the rows and tokens that it adds to the totals of its source."""


class Trace(NamedTuple):
    """The origin of a sample that is more than one plain row. A row that feeds many samples is credited once."""

    codes: tuple[int, ...]
    credits: tuple[Credit, ...]
    is_padded: bool = False  # the sample has more tokens than it is credited with, and those are padding

    @property
    def rows(self) -> int:
        return self.credits[0][1] if len(self.credits) == 1 else sum(rows for _, rows, _ in self.credits)


class SharedCodes(tuple[int, ...]):
    """The codes of a whole batch, which each of the rows that a function made of it has as its origin.

    A check needs their sum for each of those rows, so it is kept here.
    """

    rows_made = 0
    total: int | None = None
    credits: tuple[Credit, ...] = ()  # of the whole batch
    shares: dict[int, float] | None = None  # of its tokens, by the numbers of their sources


Tag = int | Trace
"""What each row of a block carries: a code, or a trace."""

NOWHERE = Trace((), ())


def trace(tag: Tag) -> Trace:
    return Trace((tag,), ((tag, 1, 0),)) if isinstance(tag, int) else tag


def first_code(tag: Tag) -> int | None:
    if isinstance(tag, int):
        return tag
    return tag.codes[0] if tag.codes else None


def place_of(tag: Tag) -> int:
    """Rows for which this is equal are consecutive, if their source was asked to keep them so."""
    return (first_code(tag) or 0) >> PASS_SHIFT


class OriginLookup(Protocol):
    """Turns codes back into names. Only the whole recipe can."""

    def locate(self, code: int) -> Origin:
        """This may read the file, to count the lines in front of a row."""

    def error(self, reason: str, code: int | None) -> DataError:
        """An error at a row. It never waits for a long count of lines."""

    def branch(self, code: int | None) -> str:
        """The name of the source's branch, as the totals have it."""

    def source_id(self, code: int) -> int:
        """Where the name of its source stands among the sorted names of the recipe's outermost mixture."""


class CurrentRow:
    """The row that a worker is at, in memory that outlives the worker, so that its death can be placed."""

    memory: memoryview | None = None

    @classmethod
    def set(cls, tag: Tag) -> None:
        if cls.memory is not None:
            code = first_code(tag)
            cls.memory[:] = (0 if code is None else code + 1).to_bytes(CODE_BYTES, "big")

    @staticmethod
    def parse(memory: bytes) -> int | None:
        stored = int.from_bytes(memory, "big")
        return stored - 1 if stored else None


def sum_credits(tags: Sequence[Any]) -> dict[int, tuple[int, int]]:
    """The rows and the tokens that some tags stand for, by ``code >> PASS_SHIFT``."""
    if set(map(type, tags)) == {int} and (key := min(tags) >> PASS_SHIFT) == max(tags) >> PASS_SHIFT:
        return {key: (len(tags), 0)}
    credits = [credit for tag in tags for credit in (((tag, 1, 0),) if isinstance(tag, int) else tag.credits)]
    if not credits:
        return {}
    codes, rows, tokens = zip(*credits)
    if (key := min(codes) >> PASS_SHIFT) == max(codes) >> PASS_SHIFT:
        return {key: (sum(rows), sum(tokens))}
    sums: dict[int, tuple[int, int]] = {}
    for code, own_rows, own_tokens in credits:
        rows_so_far, tokens_so_far = sums.get(code >> PASS_SHIFT, (0, 0))
        sums[code >> PASS_SHIFT] = rows_so_far + own_rows, tokens_so_far + own_tokens
    return sums
