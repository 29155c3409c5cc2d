"""Runs its input as fewer lanes, called teams, and deals each team's rows out to the lanes that belong to it.

Lane ``i`` belongs to team ``i % teams``. Each process that has a lane of a team runs that team once, so it is for
where lanes by themselves would be no fair samples, would each lose a remainder, or would give other rows than datasets.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import START, Count, parse_cursor, require
from shardmark.checkpoint.plan import DealPlan
from shardmark.order.seeds import GOLDEN, derive_seed, random_keys
from shardmark.pipeline import checks
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import SingleInput, StageCursor
from shardmark.pipeline.tee import Tee, TeeReader
from shardmark.sources.source import Source

_MOST_CHUNK_ROWS = 512
_CHUNK_ROWS_A_MEMBER = 16
_MOST_MEMBERS_FOR_TURNS = 64
_NOTABLE_REPEATS = 16


def count_members(plan: DealPlan, lane: int, lanes: int) -> int:
    """Of the team that a lane belongs to."""
    return len(range(lane % plan.teams, lanes, plan.teams))


def count_chunk_rows(plan: DealPlan, members: int) -> int:
    """A cursor points between two chunks. Small ones place it exactly, and large ones are quicker to pass over."""
    if plan.turn_length and members <= _MOST_MEMBERS_FOR_TURNS:
        return plan.turn_length
    return min(_MOST_CHUNK_ROWS, _CHUNK_ROWS_A_MEMBER * max(4, members))


class DealCursor(StageCursor, frozen=True):
    """``input`` is where a chunk of the team's rows begins."""

    chunk: Count  # its number
    check: Count = 0  # of all the team's rows before it


class _Chunk(NamedTuple):
    block: Block
    stop: int  # the number of the next chunk
    nbytes: int
    after: DealCursor
    check_before: int
    gauge: Gauge
    done: dict[str, float]


class _TeamsHere(list[int]):
    """The teams of a process's lanes. There may be thousands of those, so they share one such list."""

    def __init__(self, lanes: Sequence[int], teams: int) -> None:
        self.lanes = lanes  # which keeps their id, under which this is shared, from being used again
        self.members = Counter(index % teams for index in lanes)
        super().__init__(self.members)


class DealOut(SingleInput[DealCursor]):
    """A plan with a turn length deals whole turns. If each row is then one sample, the order is the teams'.

    Otherwise single rows are dealt, starting at a random lane in each round, so that no pattern falls to one lane.
    """

    cursor_type = DealCursor

    def __init__(self, parent: AnyNode, plan: DealPlan) -> None:
        super().__init__(parent, "")
        self._plan = plan

    def count_input_lanes(self, lanes: int) -> int:
        return self._plan.teams

    def warning_if_repeated(self, processes: int, is_endless: bool) -> str | None:
        """Repeating the work on small data costs little, unless that goes on for ever on many processes."""
        teams = self._plan.teams
        cause = next((node for node in self.parent.main_line() if node.remedy), None)
        is_large = any(not source.is_small for source in self.find(Source))
        if is_large and cause and processes > teams:
            pieces = "one piece" if teams == 1 else f"only {teams} pieces"
            return (
                f"{cause.label} must run in {pieces} to give the right rows, so the {processes} processes repeat "
                f"each other's work up to there, your functions included. {cause.remedy}"
            )
        if is_endless and not is_large and self.parent.calls_functions() and processes >= _NOTABLE_REPEATS * teams:
            return (
                f"A small source is mapped by {processes // teams} processes alike in every pass, to give the right "
                "rows. If that is slow, shuffle it before your functions, or map it once as a Dataset and pass that."
            )
        return None

    def input_cursors(self, cursor: DealCursor) -> list[tuple[AnyNode, object]]:
        require(cursor.chunk < 1 << 40, "a cursor lies beyond any data")
        return [(self.parent, cursor.input.cursor)]

    def time_of(self, saved: object) -> float:
        cursor = parse_cursor(DealCursor, saved)
        return self.parent.time_at(cursor.input) if cursor else 0.0

    def open(self, lane: Lane, cursor: DealCursor | None) -> Blocks[DealCursor]:
        cursor = cursor or DealCursor(START, 0)
        teams = self._plan.teams
        here = lane.context.share((id(lane.neighbours), teams), partial(_TeamsHere, lane.neighbours, teams))
        team = replace(lane, index=lane.index % teams, count=teams, neighbours=here, done={})
        key = id(self), lane.scope, lane.key, team.index
        tee: Tee[_Chunk] = lane.context.share(key, partial(Tee, here.members[team.index]))
        size = count_chunk_rows(self._plan, count_members(self._plan, lane.index, lane.count))
        open_at = partial(self._chunks, team, size)
        return self._blocks(lane, size, open_at, TeeReader(tee, cursor.chunk, partial(open_at, cursor)), cursor)

    def _blocks(
        self,
        lane: Lane,
        size: int,
        open_at: Callable[[DealCursor], Iterator[_Chunk]],
        chunks: TeeReader[_Chunk],
        cursor: DealCursor,
    ) -> Blocks[DealCursor]:
        members = count_members(self._plan, lane.index, lane.count)
        if cursor.check and (first := chunks.item_at(cursor.chunk, partial(open_at, cursor))):
            # The team may have been opened at the cursor of a lane that is further behind.
            checks.compare(cursor.check, first.check_before)
        while True:
            rows = self._next_rows(lane, cursor.chunk * size, size)
            chunk = chunks.item_at(int(rows[0] // size), partial(open_at, cursor))
            if chunk is None:
                return
            indices = rows % size
            is_whole = len(indices) == size
            block = (
                replace(chunk.block)
                if is_whole
                else chunk.block.pick(indices[indices < len(chunk.block)], chunk.nbytes)
            )
            if indices[0]:  # the lane with a chunk's first row counts its skips
                block.skips = ()
            lane.gauge.before, lane.gauge.after = chunk.gauge.before / members, chunk.gauge.after / members
            lane.done.update({name: share / members for name, share in chunk.done.items()})
            cursor = chunk.after
            yield block, cursor

    def _chunks(self, team: Lane, size: int, cursor: DealCursor) -> Iterator[_Chunk]:
        rows = self.parent.stream(team, cursor.input)
        rows.load()
        done = rows.done
        while block := rows.next(size):
            after = DealCursor(rows.bookmark(), cursor.chunk + 1, checks.add(cursor.check, rows.check_of(block.tags)))
            yield _Chunk(block, after.chunk, block.nbytes, after, cursor.check, Gauge(done, rows.done), dict(team.done))
            cursor, done = after, rows.done

    def _next_rows(self, lane: Lane, start: int, size: int) -> NDArray[np.intp]:
        """The numbers of the lane's rows in the first chunk from row ``start`` on that has some."""
        members, member = count_members(self._plan, lane.index, lane.count), lane.index // self._plan.teams
        if turn_length := self._plan.turn_length:
            round_rows = members * turn_length
            into_turn = (start - member * turn_length) % round_rows
            first = start if into_turn < turn_length else start + round_rows - into_turn
            rows: NDArray[np.intp] = np.arange(first, first - first % size + size)
            return np.extract(rows // turn_length % members == member, rows)
        rounds = np.arange(start // members, (start + size) // members + 3)
        seed = (derive_seed("deal", lane.passes) + int(rounds[0]) * int(GOLDEN)) % 2**64
        shifts = (random_keys(len(rounds), seed) % np.uint64(members)).astype(np.intp)
        rows = rounds * members + (member + shifts) % members
        rows = rows[rows >= start]
        return np.extract(rows // size == rows[0] // size, rows)
