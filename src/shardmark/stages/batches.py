"""Cuts a function's input into batches. Where a lane reads several places, each batch is of one place.

A shuffled source gives its open places' rows in turns. They then wait here until their place has a whole batch.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmark.checkpoint.cursor import Bookmark, Count, Cursor, require
from shardmark.checkpoint.plan import Batching
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block, Skip, join, no_rows
from shardmark.pipeline.origins import place_of
from shardmark.pipeline.stream import RowStream

_LEAST_CHUNK_ROWS = 64
_MOST_CHUNK_ROWS = 1024
_RECENT_CHUNKS = 1  # so many last chunks' rows may wait for the next round; more would pile up at the end of the pass
PATIENCE = 1.25
"""A place may take so many times as long to fill a batch as it would if all went at one pace."""


class Waiting(Cursor, frozen=True):
    """Which of the rows after a bookmark have been taken, and are not yet in a batch."""

    chunks: Count  # that have been taken
    rows: tuple[Count, ...]  # so many last ones of each place in those chunks, in the order of the places' first rows
    check: Count  # of the chunks


class Batches:
    """The input as it comes. If it ``ends_with_places``, a batch is short where the next row is of another place."""

    def __init__(self, rows: RowStream, size: int, ends_with_places: bool = False) -> None:
        self._rows = rows
        self._size = size
        self._ends_with_places = ends_with_places

    def next(self) -> Block | None:
        return self._rows.next_of_one_place(self._size) if self._ends_with_places else self._rows.next(self._size)

    def end_round(self) -> Iterator[Block]:
        """The batches that are due, and short ones of the rows that would otherwise fall behind the others."""
        return iter(())

    def cursor(self) -> tuple[Bookmark, Waiting | None]:
        return self._rows.bookmark(), None

    def reached(self) -> tuple[Bookmark, float]:
        """Where the input would stand, and its gauge, if no row had to wait for its batch."""
        return self._rows.bookmark(), self._rows.done


class _Chunk(NamedTuple):
    """A fixed number of input rows, of which some may still wait."""

    number: int
    start: Bookmark
    done: float  # the input's gauge at that bookmark
    rows: int
    places: list[int]
    check: int


class _Part(NamedTuple):
    """The waiting rows of one place in one chunk."""

    chunk: int
    block: Block


def count_chunk_rows(batch_size: int) -> int:
    return min(_MOST_CHUNK_ROWS, max(_LEAST_CHUNK_ROWS, batch_size))


class BatchesByPlace(Batches):
    """A place that is slow or has ended gives a short batch, once it has waited longer than equal places would."""

    def __init__(self, rows: RowStream, size: int, plan: Batching, saved: Waiting | None) -> None:
        super().__init__(rows, size)
        self._chunk_rows = count_chunk_rows(size)
        self._plan = plan
        self._saved = saved  # until the first batch
        self._chunks: deque[_Chunk] = deque()  # from the oldest that has waiting rows on
        self._taken = 0  # chunks
        self._parts: dict[int, list[_Part]] = {}  # by place
        self._has_ended = False

    def next(self) -> Block | None:
        if self._saved:
            self._restore(self._saved)
            self._saved = None
        skips: tuple[Skip, ...] = ()
        while not (due := self._due(self._most_chunks())):
            if self._has_ended:
                return no_rows(*skips) if skips else None
            skips += self._take_chunk()
            if len(skips) >= self._chunk_rows:  # so that they are counted, even if no good row follows
                return no_rows(*skips)
        return join([no_rows(*skips), self._remove_first(due[0], self._size)])

    def end_round(self) -> Iterator[Block]:
        while due := self._due(_RECENT_CHUNKS):
            yield self._remove_first(due[0], self._size)

    def cursor(self) -> tuple[Bookmark, Waiting | None]:
        self._forget_chunks()
        if not self._chunks:
            return super().cursor()
        rows = tuple(map(self._count_waiting, self._places()))
        return self._chunks[0].start, Waiting(len(self._chunks), rows, self._check())

    def reached(self) -> tuple[Bookmark, float]:
        self._forget_chunks()
        waiting = sum(map(self._count_waiting, self._parts))
        for chunk in reversed(self._chunks):
            waiting -= chunk.rows
            if waiting <= 0:
                return chunk.start, chunk.done
        return super().reached()

    def _most_chunks(self) -> int:
        self._forget_chunks()
        patience = max(self._plan.least_wait, PATIENCE * len(self._places()) * self._size)
        return math.ceil(min(patience, self._plan.most_rows_waiting) / self._chunk_rows)

    def _due(self, most_chunks: int) -> list[int]:
        """The places that have a whole batch or have waited for more chunks, from the one that waits longest on."""
        due = []
        for place, parts in self._parts.items():
            is_overdue = self._has_ended or self._taken - parts[0].chunk > most_chunks
            if is_overdue or self._count_waiting(place) >= self._size:
                due.append((parts[0].chunk, place))
        return [place for _, place in sorted(due)]

    def _take_chunk(self) -> tuple[Skip, ...]:
        start, done = self._rows.bookmark(), self._rows.done
        block = self._rows.next(self._chunk_rows)
        if block is None:
            self._has_ended = True
            return ()
        by_place: dict[int, list[int]] = {}
        for index, place in enumerate(map(place_of, block.tags)):
            by_place.setdefault(place, []).append(index)
        skips, block = block.skips, Block(block.data, block.tags, (), block.features, block.decode)
        nbytes = None if block.table is None else block.nbytes
        for place, own in by_place.items():
            is_in_one_piece = own[-1] - own[0] + 1 == len(own)
            part = block.cut(own[0], own[-1] + 1) if is_in_one_piece else block.pick(np.array(own), nbytes)
            self._parts.setdefault(place, []).append(_Part(self._taken, part))
        check = self._rows.check_of(block.tags)
        self._chunks.append(_Chunk(self._taken, start, done, len(block), list(by_place), check))
        self._taken += 1
        return skips

    def _remove_first(self, place: int, rows: int) -> Block:
        parts, removed = self._parts[place], []
        while rows > 0 and parts:
            chunk, block = parts.pop(0)
            removed.append(block.cut(0, rows))
            if rows < len(block):
                parts.insert(0, _Part(chunk, block.cut(rows, len(block))))
            rows -= len(block)
        if not parts:
            del self._parts[place]
        return join(removed)

    def _restore(self, saved: Waiting) -> None:
        """Read the chunks again, and let go of the rows that have been in a batch."""
        most_chunks = self._plan.most_rows_waiting / self._chunk_rows + 2
        require(saved.chunks <= most_chunks, "a cursor has too many rows waiting for a batch")
        for _ in range(saved.chunks):
            self._take_chunk()
        if self._rows.has_checks:
            checks.compare(saved.check, self._check())
        places = self._places()
        require(len(places) == len(saved.rows), "a cursor's waiting rows do not fit the data")
        for place, waiting in zip(places, saved.rows):
            self._remove_first(place, self._count_waiting(place) - waiting)

    def _forget_chunks(self) -> None:
        oldest = min((parts[0].chunk for parts in self._parts.values()), default=self._taken)
        while self._chunks and self._chunks[0].number < oldest:
            self._chunks.popleft()

    def _places(self) -> list[int]:
        return list(dict.fromkeys(place for chunk in self._chunks for place in chunk.places))

    def _count_waiting(self, place: int) -> int:
        return sum(len(part.block) for part in self._parts.get(place, ()))

    def _check(self) -> int:
        total = 0
        for chunk in self._chunks:
            total = checks.add(total, chunk.check)
        return total
