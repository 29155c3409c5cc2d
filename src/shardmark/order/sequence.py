"""The one sequence of samples that the lanes make together.

It takes one run from each lane in turn, passes over lanes that have run dry, and puts their short last runs at the
end. Throughout, ``ends`` maps each lane that is known to be dry to its number of samples.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """Consecutive samples of one run, numbered within their lane."""

    lane: int
    start: int
    stop: int


def count_samples(pieces: Iterable[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


def samples_before(position: int, lanes: Sequence[int], run: int, ends: Mapping[int, int]) -> dict[int, int]:
    """How many samples of each lane lie before a position. ``ends`` must hold every lane that ran dry before it."""
    full_runs = {lane: ends[lane] // run for lane in lanes if lane in ends}

    # Pass over whole turns. Each time that a lane runs dry, the turns get shorter.
    turn, live_lanes, left = 0, len(lanes), position
    for last_turn in sorted(full_runs.values()):
        samples = (last_turn - turn) * live_lanes * run
        if samples > left:
            break
        left -= samples
        turn = last_turn
        live_lanes -= 1
    if live_lanes:
        turns, left = divmod(left, live_lanes * run)
        turn += turns

    # What is left is part of one turn or, once all lanes are dry, of their short last runs.
    counts = {}
    for lane in lanes:
        if lane not in full_runs or full_runs[lane] > turn:
            runs, extra = turn, min(left, run)
        elif live_lanes:
            runs, extra = full_runs[lane], 0
        else:
            runs, extra = full_runs[lane], min(left, ends[lane] % run)
        counts[lane] = runs * run + extra
        left -= extra
    return counts


def walk(
    counts: Mapping[int, int], run: int, ends: Mapping[int, int], probe: Callable[[int, int], None]
) -> Iterator[Piece]:
    """The sequence from ``counts`` on. ``probe(lane, turn)`` must add the lane to ``ends`` if that run is not full."""

    def last_run_start(lane: int) -> int:
        return ends[lane] // run * run

    live = [lane for lane, count in counts.items() if lane not in ends or count < last_run_start(lane)]
    turn = min((counts[lane] // run for lane in live), default=0)
    while live:
        stop = (turn + 1) * run
        still_live = []
        for lane in live:
            if counts[lane] < stop:
                probe(lane, turn)
                if lane in ends and ends[lane] < stop:
                    continue
                yield Piece(lane, max(counts[lane], stop - run), stop)
            still_live.append(lane)
        live = still_live
        turn += 1

    for lane, count in counts.items():
        start = max(count, last_run_start(lane))
        if start < ends[lane]:
            yield Piece(lane, start, ends[lane])


class PieceQueue:
    """Takes any number of samples off the front of some pieces, looking no further than it must."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = iter(pieces)
        self._remainder: Piece | None = None

    def take(self, count: int) -> list[Piece]:
        taken = []
        while count and (piece := self._remainder or next(self._pieces, None)):
            lane, start, stop = piece
            self._remainder = None
            if start + count < stop:
                piece = Piece(lane, start, start + count)
                self._remainder = Piece(lane, start + count, stop)
            taken.append(piece)
            count -= piece.stop - start
        return taken

    def rest(self) -> list[Piece]:
        first = [self._remainder] if self._remainder else []
        return first + list(self._pieces)
