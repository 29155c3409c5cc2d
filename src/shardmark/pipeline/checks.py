"""Tells whether the rows that a resume passes over are the ones that were used, without looking at any function.

A *check* is one number that holds two sums. One is over the rows' origins. The other is over the number of rows that
a batched function made of each batch, since all of those rows have the same origin. The check of no rows is 0.
"""

from collections.abc import Iterable

from shardmark.errors import StateMismatchError
from shardmark.pipeline.origins import WITHIN_SOURCE, SharedCodes, Tag

_PRIME = 1_000_003
_LOW_DIGITS = 64  # below the sums, so that the check of some rows is never 0


def of_rows(tags: Iterable[Tag], extra: int = 0) -> int:
    """It is the same whether or not the rows are tokenized, and wherever their source stands in a mixture."""
    origins, rows_made = extra, 0
    for tag in tags:
        if isinstance(tag, int):
            origins += (tag % WITHIN_SOURCE % _PRIME + 1) ** 3
            continue
        if isinstance(codes := tag.codes, SharedCodes):
            codes.total = codes.total or _sum_of_codes(codes)
            origins += codes.total
            rows_made += codes.rows_made
        else:
            origins += _sum_of_codes(codes)
        if len(tag.credits) > 1:  # several documents, and where they meet matters
            origins += sum(tokens**2 for _, _, tokens in tag.credits)
    return _joined(origins, rows_made)


def add(first: int, second: int) -> int:
    """The check of two stretches of rows together."""
    if not first or not second:
        return first or second
    (first_origins, first_made), (second_origins, second_made) = _sums(first), _sums(second)
    return _joined(first_origins + second_origins, first_made + second_made)


def compare(saved: int, found: int) -> None:
    """Raise unless a saved check is 0 or fits. One that lacks the second sum is compared by the first alone."""
    (saved_origins, saved_made), (origins, rows_made) = _sums(saved), _sums(found)
    if saved and (not found or saved_origins != origins or saved_made not in (0, rows_made)):
        raise StateMismatchError(
            "A map or filter gives other rows than when the state was saved: it was edited, or it draws on "
            "something that is not seeded. Restore it, or go on with load_state_dict(state, strict=False)."
        )


def _sum_of_codes(codes: Iterable[int]) -> int:
    return sum((code % WITHIN_SOURCE % _PRIME + 1) ** 3 for code in codes)


def _joined(origins: int, rows_made: int) -> int:
    return (rows_made % _PRIME * _PRIME + origins % _PRIME) * _LOW_DIGITS + 1


def _sums(check: int) -> tuple[int, int]:
    rows_made, origins = divmod(check // _LOW_DIGITS, _PRIME)
    return origins, rows_made
