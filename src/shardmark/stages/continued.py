"""The nodes with which a run goes on after a change: first the rest of the pass that was under way, and then others."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import Bookmark, Count, Cursor, parse_cursor, require
from shardmark.checkpoint.plan import OldLane
from shardmark.pipeline.block import no_rows
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.node import AnyNode, Blocks, Node
from shardmark.pipeline.stream import RowStream


class RestCursor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A cursor in the rest of a pass. It is the only one that is saved as an object, which tells it from others."""

    rest: object


def is_in_rest(saved: object, is_continued: bool) -> bool:
    """Whether a lane with this cursor, in its first pass or a later one, reads the rest of an old pass."""
    return is_continued if saved is None else isinstance(saved, RestCursor | dict)


def cursor_in_rest(saved: object) -> object:
    cursor = parse_cursor(RestCursor, saved)
    return cursor and cursor.rest


class Continued(Node[object]):
    """In a lane's first pass it gives the rows of ``rest``, and in later ones those of ``ordinary``."""

    cursor_type = object

    def __init__(self, rest: AnyNode, ordinary: AnyNode) -> None:
        self._rest = rest
        self._ordinary = ordinary
        self.policy = ordinary.policy
        self.endless = ordinary.endless

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self._ordinary}

    def input_cursors(self, cursor: object) -> list[tuple[AnyNode, object]]:
        return [(self._rest, cursor_in_rest(cursor))] if is_in_rest(cursor, True) else [(self._ordinary, cursor)]

    def open(self, lane: Lane, cursor: object) -> Blocks[object]:
        if not is_in_rest(cursor, lane.is_continued):
            return self._ordinary.resume(lane, cursor)
        blocks = self._rest.resume(lane, cursor_in_rest(cursor))
        return ((block, RestCursor(after)) for block, after in blocks)


class OldLanesCursor(Cursor, frozen=True):
    old_lane: Count  # which of the lane's old lanes it is in
    within: Bookmark | None  # None where that stood at the change


def as_old_lane(lane: Lane, old: OldLane) -> Lane:
    """What the nodes of an earlier plan are told, so that they go on with the same rows."""
    return replace(
        lane,
        index=old.number,
        count=old.lanes,
        key=(lane.key[0] if old.epoch is None else old.epoch, *old.key),
        neighbours=lane.neighbours if old.lanes == lane.count else (old.number,),
        passes=old.passes,
        is_continued=old.is_continued,
    )


class OldLanes(Node[OldLanesCursor]):
    """Takes the lanes of an earlier plan to their ends. ``nodes`` are the stages that they ran, as built from it."""

    cursor_type = OldLanesCursor

    def __init__(self, nodes: Sequence[AnyNode], by_lane: Sequence[Sequence[OldLane]]) -> None:
        self._nodes = nodes
        self._by_lane = by_lane
        self.policy = nodes[0].policy
        self.endless = nodes[0].endless

    def inputs(self) -> dict[str, AnyNode]:
        return {"": self._nodes[0]}

    def input_cursors(self, cursor: OldLanesCursor) -> list[tuple[AnyNode, object]]:
        """A cursor does not say which lane it is of. So where there are several nodes, it is checked when opened."""
        return [(self._nodes[0], cursor.within.cursor)] if cursor.within and len(self._nodes) == 1 else []

    def open(self, lane: Lane, cursor: OldLanesCursor | None) -> Blocks[OldLanesCursor]:
        own = self._by_lane[lane.index]
        require(cursor is None or cursor.old_lane < len(own), "a cursor names an old lane that is not there")
        cursor = cursor or OldLanesCursor(0, None)
        if lane.only_verifies:
            for old in own[cursor.old_lane + 1 :]:
                self._open(lane, old, None).load()
        if not own:
            return iter(())
        return self._blocks(lane, own, cursor, self._open(lane, own[cursor.old_lane], cursor.within))

    def _open(self, lane: Lane, old: OldLane, bookmark: Bookmark | None) -> RowStream:
        rows = self._nodes[old.node].stream(as_old_lane(lane, old), bookmark or old.bookmark)
        if bookmark is None:  # its rows are those of several stages, and may even reach into the next pass
            rows.may_end_early, rows.max_blocks_behind = True, sys.maxsize
        return rows

    def _blocks(
        self, lane: Lane, own: Sequence[OldLane], cursor: OldLanesCursor, rows: RowStream
    ) -> Blocks[OldLanesCursor]:
        for number in range(cursor.old_lane, len(own)):
            if number > cursor.old_lane:
                yield no_rows(), OldLanesCursor(number, None)  # so that a bookmark's rows are of its cursor's old lane
                rows = self._open(lane, own[number], None)
            if number > cursor.old_lane or cursor.within is None:
                rows.pass_over(own[number].rows_after)
            yield from _to_the_end(rows, number, lane.gauge, number / own[number].lanes)


def _to_the_end(rows: RowStream, number: int, gauge: Gauge, done_before: float) -> Blocks[OldLanesCursor]:
    while rows.load():
        gauge.before = done_before + rows.done
        block = rows.take(max(1, rows.rows_at_hand()))
        gauge.after = done_before + rows.done
        yield block, OldLanesCursor(number, rows.bookmark())
