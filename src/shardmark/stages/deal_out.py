"""Runs its input as fewer lanes, called teams, and deals each team's rows out to the lanes that belong to it.

Lane ``i`` belongs to team ``i % teams``. Each process that has a lane of a team runs that team once, so this is for
little data: where lanes by themselves would be no fair samples, or would each lose a remainder.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import START, Bookmark, Count, require
from shardmark.order.seeds import GOLDEN, derive_seed, random_keys
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks, SingleInput, StageCursor
from shardmark.pipeline.tee import Tee, TeeReader

_CHUNK_ROWS = 512


class DealCursor(StageCursor, frozen=True):
    """``input`` is where a chunk of the team's rows begins."""

    chunk: Count  # its number


class _Chunk(NamedTuple):
    block: Block
    stop: int  # the number of the next chunk
    nbytes: int
    after: Bookmark


class DealOut(SingleInput[DealCursor]):
    """``by_runs`` deals whole runs in turn. If each row then becomes one sample, the order is that of the teams.

    Otherwise single rows are dealt, starting at a random lane in each round, so that no pattern falls to one lane.
    """

    cursor_type = DealCursor

    def __init__(self, parent: AnyNode, teams: int, by_runs: bool) -> None:
        super().__init__(parent, "")
        self.teams = teams
        self._by_runs = by_runs

    def input_cursors(self, cursor: DealCursor) -> list[tuple[AnyNode, object]]:
        require(cursor.chunk < 1 << 40, "a cursor lies beyond any data")
        return [(self.parent, cursor.input.cursor)]

    def open(self, lane: Lane, cursor: DealCursor | None) -> Blocks[DealCursor]:
        cursor = cursor or DealCursor(START, 0)
        team = replace(lane, index=lane.index % self.teams, count=self.teams)

        def make_tee() -> Tee[_Chunk]:
            return Tee(sum(index % self.teams == team.index for index in lane.neighbours()))

        tee = lane.context.share((id(self), lane.key, team.index), make_tee)
        return self._blocks(lane, team, TeeReader(tee, cursor.chunk, partial(self._chunks, team, cursor)), cursor)

    def _blocks(self, lane: Lane, team: Lane, chunks: TeeReader[_Chunk], cursor: DealCursor) -> Blocks[DealCursor]:
        while True:
            rows = self._next_rows(lane, cursor.chunk * _CHUNK_ROWS)
            number, indices = int(rows[0] // _CHUNK_ROWS), rows % _CHUNK_ROWS
            chunk = chunks.item_at(number, partial(self._chunks, team, cursor))
            if chunk is None:
                return
            block = chunk.block.pick(indices[indices < len(chunk.block)], chunk.nbytes)
            if indices[0]:  # the lane with a chunk's first row counts its skips
                block.skips = ()
            cursor = DealCursor(chunk.after, chunk.stop)
            yield block, cursor

    def _chunks(self, team: Lane, cursor: DealCursor) -> Iterator[_Chunk]:
        rows = self.parent.stream(team, cursor.input)
        number = cursor.chunk
        while block := rows.next(_CHUNK_ROWS):
            number += 1
            yield _Chunk(block, number, block.nbytes, rows.bookmark())

    def _next_rows(self, lane: Lane, start: int) -> NDArray[np.intp]:
        """The numbers of the lane's rows in the first chunk from row ``start`` on that has some."""
        members, member = lane.count // self.teams, lane.index // self.teams
        if self._by_runs:
            round_rows = members * lane.run
            into_run = (start - member * lane.run) % round_rows
            first = start if into_run < lane.run else start + round_rows - into_run
            rows: NDArray[np.intp] = np.arange(first, first - first % _CHUNK_ROWS + _CHUNK_ROWS)
            return np.extract(rows // lane.run % members == member, rows)
        rounds = np.arange(start // members, (start + _CHUNK_ROWS) // members + 3)
        seed = (derive_seed("deal", lane.passes) + int(rounds[0]) * int(GOLDEN)) % 2**64
        shifts = (random_keys(len(rounds), seed) % np.uint64(members)).astype(np.intp)
        rows = rounds * members + (member + shifts) % members
        rows = rows[rows >= start]
        return np.extract(rows // _CHUNK_ROWS == rows[0] // _CHUNK_ROWS, rows)
