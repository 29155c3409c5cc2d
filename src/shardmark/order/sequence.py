"""The one sequence of samples that the lanes make together.

In each *round* it takes one *turn* of samples from each lane. It passes over lanes that have run dry, and puts their
short last turns at the end. Throughout, ``ends`` maps each lane that is known to be dry to its number of samples.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """Consecutive samples of one turn, numbered within their lane."""

    lane: int
    start: int
    stop: int


def count_samples(pieces: Iterable[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


def samples_before(position: int, lanes: Sequence[int], turn_length: int, ends: Mapping[int, int]) -> dict[int, int]:
    """How many samples of each lane lie before a position. ``ends`` must hold every lane that ran dry before it."""
    full_turns = {lane: ends[lane] // turn_length for lane in lanes if lane in ends}

    # Pass over whole rounds. Each time that a lane runs dry, the rounds get shorter.
    round_number, live_lanes, left = 0, len(lanes), position
    for last_round in sorted(full_turns.values()):
        samples = (last_round - round_number) * live_lanes * turn_length
        if samples > left:
            break
        left -= samples
        round_number = last_round
        live_lanes -= 1
    if live_lanes:
        rounds, left = divmod(left, live_lanes * turn_length)
        round_number += rounds

    # What is left is part of one round or, once all lanes are dry, of their short last turns.
    counts = {}
    for lane in lanes:
        if lane not in full_turns or full_turns[lane] > round_number:
            turns, extra = round_number, min(left, turn_length)
        elif live_lanes:
            turns, extra = full_turns[lane], 0
        else:
            turns, extra = full_turns[lane], min(left, ends[lane] % turn_length)
        counts[lane] = turns * turn_length + extra
        left -= extra
    return counts


def walk(
    counts: Mapping[int, int], turn_length: int, ends: Mapping[int, int], probe: Callable[[int, int], None]
) -> Iterator[Piece]:
    """The sequence from ``counts`` on. ``probe(lane, round)`` must add the lane to ``ends`` if that turn is short."""

    def last_turn_start(lane: int) -> int:
        return ends[lane] // turn_length * turn_length

    live = [lane for lane, count in counts.items() if lane not in ends or count < last_turn_start(lane)]
    round_number = min((counts[lane] // turn_length for lane in live), default=0)
    while live:
        stop = (round_number + 1) * turn_length
        still_live = []
        for lane in live:
            if counts[lane] < stop:
                probe(lane, round_number)
                if lane in ends and ends[lane] < stop:
                    continue
                yield Piece(lane, max(counts[lane], stop - turn_length), stop)
            still_live.append(lane)
        live = still_live
        round_number += 1

    for lane, count in counts.items():
        start = max(count, last_turn_start(lane))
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
