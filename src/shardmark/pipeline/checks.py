"""Tells whether the rows that a resume passes over are the ones that were used, without looking at any function.

A check is a sum over the rows' origins, with the number of the run's changes so far in its lowest digits.
"""

from collections.abc import Iterable
from typing import NamedTuple

from shardmark.errors import StateMismatchError
from shardmark.pipeline.origins import WITHIN_SOURCE, Tag

_PRIME = 1_000_003
_ERAS = 64


def sum_of_origins(tags: Iterable[Tag]) -> int:
    """The same for a row whether or not it is tokenized, and for a source wherever it stands in a mixture."""
    total = 0
    for tag in tags:
        if isinstance(tag, int):
            total += (tag % WITHIN_SOURCE % _PRIME + 1) ** 3
        else:
            total += sum_of_origins(tag.codes)
            if len(tag.credits) > 1:  # several documents, and where they meet matters
                total += sum(tokens**2 for _, _, tokens in tag.credits)
    return total % _PRIME


def add_checks(first: int, second: int) -> int:
    """The check of two stretches of rows together. Either may be 0, for no rows."""
    if not first or not second:
        return first or second
    return (first // _ERAS + second // _ERAS) % _PRIME * _ERAS + first % _ERAS


class Checker(NamedTuple):
    changes: int  # of the state

    def check(self, total: int) -> int:
        """Never 0, which stands for none."""
        return total % _PRIME * _ERAS + 1 + self.changes % (_ERAS - 1)

    def compare(self, saved: int, check: int) -> None:
        self.holds(saved, check // _ERAS)

    def holds(self, saved: int, total: int | None) -> bool:
        """``total`` is None if the rows are too few. A check from before a ``strict=False`` may fail; others raise."""
        if total is not None and saved // _ERAS == total % _PRIME:
            return True
        if saved % _ERAS == self.check(0):
            raise StateMismatchError(
                "A map or filter gives other rows than when the state was saved: it was edited, or it draws on "
                "something that is not seeded. Restore it, or go on with load_state_dict(state, strict=False)."
            )
        return False
