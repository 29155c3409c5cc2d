"""A shuffled source. It reads all open places at the pace of their sizes, so that they end together.

Each row gets a time. A place is open for a stretch of the pass, its pieces divide that by their sizes, and the rows
of a piece lie evenly over its part. The lane's stream is its rows by time, so a time is its cursor.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.checkpoint.cursor import Bookmark, Count, Cursor, parse_cursor, require
from shardmark.checkpoint.plan import SourcePlan
from shardmark.formats.compact import expanded
from shardmark.formats.reader import FILE_START, FULL, FilePiece, Offset
from shardmark.order.layout import Place
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.block import Block, Skip, join, no_rows
from shardmark.pipeline.lane import Gauge, Lane
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.read_ahead import ReadAhead
from shardmark.sources.places import Files, PlaceReader, Unfinished
from shardmark.sources.source import Source

_PASS = 1 << 44  # the length of a pass, in ticks
_INTERVAL_ROWS = 1024
_LEAST_UNSORTED_WINDOW = _INTERVAL_ROWS // 2
_FINE_ROWS = 32
_MOST_SORTED_ROWS = 128  # in a block. A change of lanes goes back to the start of a block, so its rows may come again.
_SMALL_INTERVAL_BYTES = 1 << 20
_MOST_OFFSETS = 12
_NO_TIMES = np.zeros(0, np.int64)


class TimeCursor(Cursor, frozen=True):
    time: Count  # the rows before it are out
    overdue: tuple[Count, ...]  # the lane's places that are open past their stretch, since their size was a guess
    offsets: tuple[tuple[Count, Offset], ...] = ()  # of those open places that cannot be found without


class ByTime(PlaceReader[TimeCursor]):
    """An interval that has the size of the shuffle's window above it, or of a batch, need not be sorted."""

    cursor_type = TimeCursor

    def __init__(self, source: Source, plan: SourcePlan, number: int, leftovers: Files | None = None) -> None:
        super().__init__(source, plan, number, leftovers)
        window = min(plan.consecutive.rows, _INTERVAL_ROWS) if plan.consecutive else plan.window
        self._sorts = plan.is_fine or window < _LEAST_UNSORTED_WINDOW
        self._interval_rows = _INTERVAL_ROWS if self._sorts else window
        self._block_rows = _FINE_ROWS if plan.is_fine else max(_FINE_ROWS, window or _MOST_SORTED_ROWS)

    def time_of(self, saved: object) -> float:
        cursor = parse_cursor(TimeCursor, saved)
        return cursor.time / _PASS if cursor else 0.0

    def open(self, lane: Lane, cursor: TimeCursor | None) -> Blocks[TimeCursor]:
        merge = _Merge(self, lane, cursor or TimeCursor(0, ()))
        return self._blocks(merge, lane.gauge, self.files.done_before / lane.count)

    def unfinished(self, lane: Lane, places: Sequence[Place], bookmark: Bookmark) -> list[Unfinished]:
        cursor = parse_cursor(TimeCursor, bookmark.cursor) or TimeCursor(0, ())
        offsets = dict(cursor.offsets)
        return [
            Unfinished(
                places[place.number],
                place.piece_at(cursor.time),
                offsets.get(place.number, FILE_START),
                partial(place.rows_since, cursor.time),
            )
            for place in self.places_left(lane, places, cursor)
        ]

    def places_left(self, lane: Lane, places: Sequence[Place], cursor: TimeCursor) -> list["_TimedPlace"]:
        require(all(index < len(places) for index in cursor.overdue), "a cursor names a place that is not there")
        assert self.plan_of_reading.shuffling
        seed = derive_seed(self.plan_of_reading.shuffling.seed, lane.key, lane.index)
        timed = (_TimedPlace.of(index, place, seed) for index, place in enumerate(places))
        return [place for place in timed if place.closes > cursor.time or place.number in cursor.overdue]

    def _blocks(self, merge: "_Merge", gauge: Gauge, done_before: float) -> Blocks[TimeCursor]:
        while interval := merge.next_interval(self._interval_rows, may_be_short=self._sorts):
            block, times = interval.rows()
            order, nbytes = None, 0
            if self._sorts and block.tags:
                order, nbytes = np.argsort(times, kind="stable"), 0 if block.table is None else block.nbytes
                times = times[order]
                # A larger interval is sorted a part at a time, and so never held twice.
                if nbytes <= _SMALL_INTERVAL_BYTES:
                    block, order = block.pick(order), None
            start, after = 0, interval.start
            while after < interval.stop:
                before, stop = after, start + self._block_rows
                after = int(times[stop - 1]) + 1 if self._sorts and stop < len(times) else interval.stop
                stop = int(np.searchsorted(times, after)) if after < interval.stop else len(times)
                part = block.cut(start, stop) if order is None else block.pick(order[start:stop], nbytes)
                part = Block(part.data, part.tags, interval.skips(before, after), part.features)
                gauge.before = done_before + merge.share_of_data * min(1, before / _PASS)
                gauge.after = done_before + merge.share_of_data * min(1, after / _PASS)
                yield part, TimeCursor(after, interval.overdue(after), merge.offsets(after))
                start = stop


class _TimedPlace(NamedTuple):
    """When the rows of a place are due."""

    number: int  # among the lane's places
    opens: int
    closes: int
    seed: int

    @classmethod
    def of(cls, number: int, place: Place, seed: int) -> "_TimedPlace":
        opens = int(place.opens * _PASS)
        return cls(number, opens, max(opens + 1, int(place.closes * _PASS)), seed)

    def piece_at(self, time: int) -> int:
        """A position that is not beyond the piece that holds a time."""
        return max(0, (time - self.opens) * FULL // (self.closes - self.opens) - 1)

    def stretch_of(self, piece: FilePiece) -> tuple[int, int]:
        """The times at which a piece begins and ends."""
        start, stop = (self.opens + edge * (self.closes - self.opens) // FULL for edge in (piece.start, piece.stop))
        return start, max(start + 1, stop)

    def times_of(self, piece: FilePiece) -> NDArray[np.int64]:
        start, stop = self.stretch_of(piece)
        phase = derive_seed(self.seed, self.number, piece.start) / 2.0**64
        steps = (np.arange(piece.rows) + phase) * ((stop - start) / max(1, piece.rows))
        return np.minimum(start + steps.astype(np.int64), stop - 1)

    def rows_since(self, time: int, piece: FilePiece) -> Block:
        """The rows of a piece that are due from a time on. Its skips are due at its start."""
        block, first = piece.load_with_skips(), int(np.searchsorted(self.times_of(piece), time))
        skips = block.skips if self.stretch_of(piece)[0] >= time else ()
        return Block(block.data[first:], block.tags[first:], skips, block.features)


class _OpenPlace:
    """A place that is being read, and those of its loaded rows that are not out yet."""

    def __init__(self, timed: _TimedPlace) -> None:
        self.timed = timed
        self.index, self.opens, self.closes, _ = timed
        self.horizon = self.opens  # all its rows before this time are loaded
        self.is_read = False
        self.pieces: ReadAhead[FilePiece] | None = None
        self.loaded: deque[tuple[Block, NDArray[np.int64]]] = deque()
        self.skips: list[tuple[int, Skip]] = []
        self.prefetch_at: int | None = None
        self.offsets: list[tuple[int, Offset]] = []  # each with the time from which on reading may begin there
        self._piece_ticks, self._piece_bytes = 1, 0  # of the last piece

    def load(self, since: int, own_rows: Callable[[FilePiece], FilePiece]) -> int:
        """Load the next piece, less what lies before a time. Returns how many rows that adds.

        Its rows are parsed only here. A thread would need the interpreter's lock for that, and so gain nothing.
        """
        assert self.pieces
        piece = next(self.pieces, None)
        if piece is None:
            self.is_read = True
            return 0
        piece = own_rows(piece)
        start, self.horizon = self.timed.stretch_of(piece)
        self.prefetch_at = (start + self.horizon) // 2
        self._piece_ticks, self._piece_bytes = self.horizon - start, piece.nbytes
        if piece.after != FILE_START:
            passed = sum(time <= since for time, _ in self.offsets)
            self.offsets = [*self.offsets[max(0, passed - 1) :], (self.horizon, piece.after)]
        block, times = piece.load(None), self.timed.times_of(piece)
        self.skips += [(start, skip) for skip in piece.skips if start >= since]
        first = int(times.searchsorted(since))
        if first < len(times):
            self.loaded.append((Block(block.data[first:], block.tags[first:], (), block.features), times[first:]))
        return len(times) - first

    def prefetch(self, until: int, is_urgent: bool = False) -> None:
        """Start on the next piece, and on the others up to a time, if they are like the last one."""
        assert self.pieces
        needed = math.ceil((until - self.horizon) / self._piece_ticks)
        self.pieces.prefetch(max(1, needed), self._piece_bytes, is_urgent)

    def take_before(self, time: int) -> list[tuple[Block, NDArray[np.int64]]]:
        taken = []
        while self.loaded and self.loaded[0][1][0] < time:
            block, times = self.loaded.popleft()
            count = int(times.searchsorted(time))
            if count < len(times):
                self.loaded.appendleft((block, times[count:]))
                block = block.split_off(count)
            taken.append((block, times[:count]))
        return taken


class _Interval:
    """The rows and the skips of some places, from one time up to another."""

    def __init__(self, places: list[_OpenPlace], start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self._parts = [part for place in places for part in place.take_before(stop)]
        self._skips = [(time, skip) for place in places for time, skip in place.skips if time < stop]
        self._late = [place for place in places if place.closes <= stop]
        for place in places:
            place.skips = [(time, skip) for time, skip in place.skips if time >= stop]

    def rows(self) -> tuple[Block, NDArray[np.int64]]:
        if not self._parts:
            return no_rows(), _NO_TIMES
        blocks, times = zip(*self._parts)
        return join(list(map(expanded, blocks))), np.concatenate(times)

    def skips(self, start: int, stop: int) -> tuple[Skip, ...]:
        return tuple(skip for time, skip in self._skips if start <= time < stop)

    def overdue(self, time: int) -> tuple[int, ...]:
        late = (place for place in self._late if place.closes <= time)
        return tuple(place.index for place in late if not place.is_read or place.horizon > time)


class _Merge:
    """One lane's places. It loads no more than it must to know which rows come next."""

    def __init__(self, node: ByTime, lane: Lane, cursor: TimeCursor) -> None:
        self._node = node
        self._lane = lane
        self._layout = node.layout(lane)
        self._places = self._layout.places(lane.share(lane.index))
        self._time = cursor.time
        self.share_of_data = sum(map(node.share_of_samples, self._places))
        left = list(map(_OpenPlace, node.places_left(lane, self._places, cursor)))
        saved_offsets = dict(cursor.offsets)
        for place in left:
            place.offsets = [(0, saved_offsets[place.index])] if place.index in saved_offsets else []
        self._with_offsets = {place.index: place for place in left if place.offsets}
        self._unread = [(place.horizon, place.index, place) for place in left]  # a heap, since places are in order
        self._unstarted = deque(left)
        self._active: list[_OpenPlace] = []  # that have been loaded from
        self._rows = 0  # loaded and not out
        self._start_up_to(cursor.time)

    def next_interval(self, rows: int, may_be_short: bool) -> _Interval | None:
        """So many rows, or the last ones. A short interval ends with a piece, so that large rows do not pile up."""
        stop = self._time_after(rows)
        while self._unread and (stop is None or self._unread[0][0] < stop):
            horizon, _, place = self._unread[0]
            if may_be_short and max(self._time, place.opens) < horizon < place.closes:
                stop = min(horizon, self._time_after(rows) or horizon)
                break
            self._load_earliest(rows)
            if not self._unread or self._unread[0][0] > horizon:  # places that are due together are loaded together
                stop = self._time_after(rows)
        if stop is None:
            stop = max((place.horizon for place in self._active if place.loaded or place.skips), default=None)
        if stop is None:
            return None
        self._active.sort(key=lambda place: place.index)
        interval = _Interval(self._active, self._time, stop)
        self._time = stop
        self._active = [each for each in self._active if each.loaded or each.skips or not each.is_read]
        self._rows = sum(len(times) for place in self._active for _, times in place.loaded)
        self._prefetch(stop - interval.start)
        return interval

    def offsets(self, time: int) -> tuple[tuple[int, Offset], ...]:
        """Those that save the most reading. A state has no room for all the places of little data."""
        found = []
        for index, place in list(self._with_offsets.items()):
            if place.is_read and max(place.closes, place.horizon) <= time:
                del self._with_offsets[index]
            elif reached := [offset for start, offset in place.offsets if start <= time]:
                found.append((index, reached[-1]))
        return tuple(sorted(found, key=lambda each: (each[1], each[0]))[-_MOST_OFFSETS:])

    def _time_after(self, rows: int) -> int | None:
        """Of the loaded rows; None if they are too few."""
        if self._rows < rows:
            return None
        times = np.concatenate([times[:rows] for place in self._active for _, times in place.loaded])
        return int(np.partition(times, rows - 1)[rows - 1]) + 1

    def _load_earliest(self, rows_wanted: int) -> None:
        _, index, place = heapq.heappop(self._unread)
        self._start_up_to(place.opens)
        if place.prefetch_at is None and place not in self._active:
            self._active.append(place)
        added = place.load(self._time, partial(self._node.own_rows, self._lane, self._places[index]))
        self._rows += added
        if not place.is_read and added * self._node.plan_of_reading.open_places < rows_wanted - self._rows:
            place.prefetch(place.horizon, is_urgent=True)  # this interval will need its next piece too
        if place.offsets:
            self._with_offsets[index] = place
        if not place.is_read:
            heapq.heappush(self._unread, (place.horizon, index, place))

    def _start_up_to(self, time: int) -> None:
        while self._unstarted and self._unstarted[0].opens <= time:
            place = self._unstarted.popleft()
            start, offset = place.timed.piece_at(self._time), place.offsets[0][1] if place.offsets else FILE_START
            pieces = self._node.pieces_of(self._lane, self._layout, self._places[place.index], offset, start)
            place.pieces = self._node.source.read_ahead(self._lane, pieces)

    def _prefetch(self, interval_ticks: int) -> None:
        """Start on a place's next pieces halfway through a piece, or if that ends soon. Then start on new places.

        A place is due for that if it opens soon, or where a piece ends that has been started on.
        """
        soon = self._time + 2 * interval_ticks
        for place in sorted(self._active, key=lambda place: place.horizon):
            is_due = place.prefetch_at is not None and (place.prefetch_at <= self._time or place.horizon <= soon)
            if place.pieces and is_due and not place.is_read:
                place.prefetch_at = None
                place.prefetch(self._time + interval_ticks)
                self._start_up_to(min(place.horizon, place.closes))
        self._start_up_to(soon)
