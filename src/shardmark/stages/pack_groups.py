"""Documents that lie end to end in arrays, and the stretches of them that sequences are made of.

Nothing here makes an object for each document, which would take longer than copying its tokens.
"""

import bisect
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.pipeline.origins import NOWHERE, Credit, Tag, Trace, trace
from shardmark.pipeline.tokens import IGNORED

Arrays = dict[str, NDArray[Any]]


class Group:
    """``lengths`` and ``tags`` have an entry for each document, and none is empty.

    ``first_label`` is that of the first token, before the labels were shifted.
    """

    def __init__(self, arrays: Arrays, lengths: NDArray[Any], tags: Sequence[Tag], first_label: int = IGNORED) -> None:
        self.arrays = arrays
        self.tags = tags
        self.first_label = first_label
        self.lengths: list[int] = lengths.tolist()
        self.edges: list[int] = [0, *np.cumsum(lengths).tolist()]
        self.has_plain_tags = set(map(type, tags)) == {int}  # each document is one whole row

    def __len__(self) -> int:
        return len(self.tags)

    @property
    def tokens(self) -> int:
        return self.edges[-1]

    def between(self, start: int, stop: int) -> "Stretch":
        return Stretch(
            self, start, stop, bisect.bisect_right(self.edges, start) - 1, bisect.bisect_left(self.edges, stop)
        )

    def documents(self, most_tokens: int) -> Iterator["Stretch"]:
        """Each by itself, and a longer one in parts."""
        for number, (start, stop) in enumerate(pairwise(self.edges)):
            for low in range(start, stop, most_tokens):
                yield Stretch(self, low, min(stop, low + most_tokens), number, number + 1)

    def cut_to(self, most_tokens: int) -> "Group":
        """The same tokens, with each part of a longer document as one of its own."""
        parts = list(self.documents(most_tokens))
        tags = [self.tags[part.first] if part.begins_document else _uncredited(self.tags[part.first]) for part in parts]
        return Group(self.arrays, np.array([part.length for part in parts], int), tags, self.first_label)


class Stretch(NamedTuple):
    """Consecutive tokens of a group. They are of its documents from ``first`` up to ``after``."""

    group: Group
    start: int
    stop: int
    first: int
    after: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def begins_document(self) -> bool:
        return self.start == self.group.edges[self.first]

    @property
    def is_padding(self) -> bool:
        return self.group.tags[self.first] is NOWHERE

    def lengths(self) -> list[int]:
        """How many of its tokens each of its documents has."""
        group, start, stop, first, after = self
        lengths = group.lengths[first:after]
        lengths[0] -= start - group.edges[first]
        lengths[-1] -= group.edges[after] - stop
        return lengths


def trace_of(sequence: Sequence[Stretch]) -> Trace:
    """A document's row is credited to the sequence with its start, and its tokens to those that hold them."""
    codes: list[int] = []
    credits: list[Credit] = []
    for stretch in sequence:
        group, start, _, first, after = stretch
        tags: Any = group.tags[first:after]
        first_rows = start == group.edges[first]
        if group.has_plain_tags:
            codes += tags
            credits += zip(tags, [int(first_rows), *[1] * (after - first - 1)], stretch.lengths())
            continue
        for number, (origin, tokens) in enumerate(zip(map(trace, tags), stretch.lengths())):
            if origin.codes:
                codes += origin.codes
                credits.append((origin.codes[0], origin.rows if number or first_rows else 0, tokens))
    return Trace(tuple(dict.fromkeys(codes)), tuple(credits), sequence[-1].is_padding)


def all_lengths(sequence: Sequence[Stretch]) -> Iterator[int]:
    return chain.from_iterable(map(Stretch.lengths, sequence))


def _uncredited(tag: Tag) -> Trace:
    return Trace(trace(tag).codes, ())
