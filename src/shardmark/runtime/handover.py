"""What one rank hands another for a step: the samples, or else where the receiver can read them itself."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardmark.checkpoint.state import LaneCursor, State
from shardmark.distributed import messages
from shardmark.order.sequence import Piece
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.origins import Tag, Trace
from shardmark.runtime.jobs import InlineExecutor, Work
from shardmark.runtime.notices import Reports
from shardmark.runtime.turns import TurnBuffer

_MOST_TURNS_PASSED = 256  # to get to a piece in a lane that is open, before it is opened anew


Part = tuple[list[Any], list[Tag]]
"""The samples of a piece, and their tags."""


class _Entry(msgspec.Struct, array_like=True):
    piece: Piece
    samples: bytes | None  # as a message, if they can be one
    cursor: bytes = b""  # or else one in front of them, as JSON


def part_of(turns: TurnBuffer, piece: Piece) -> Part:
    turn = turns.holding(piece)
    if piece.stop - piece.start == turn.size:
        return turn.samples(), turn.tags
    within = slice(piece.start - turn.start, piece.stop - turn.start)
    return turn.samples()[within], turn.tags[within]


def pack(turns: TurnBuffer, pieces: list[Piece]) -> bytes:
    entries = []
    for piece in pieces:
        message = None
        if turns.holding(piece).has_samples:
            samples, tags = part_of(turns, piece)
            message = messages.encode(
                [samples, [tag if isinstance(tag, int) else [list(tag.codes), list(tag.credits)] for tag in tags]]
            )
        cursor = msgspec.json.encode(turns.delivered_cursor(piece.lane)) if message is None else b""
        entries.append(_Entry(piece, message, cursor))
    return msgspec.msgpack.encode(entries)


class Receiver:
    """``work`` reads the lanes of other ranks here, for samples that hold objects which no message can carry."""

    def __init__(self, state: State, work: Work, policies: Mapping[str, FaultPolicy], reports: Reports) -> None:
        self._state = state
        self._work = work
        self._policies = policies
        self._reports = reports
        self._open: dict[int, tuple[InlineExecutor, TurnBuffer, int]] = {}  # by lane, with the last sample asked for

    def unpack(self, data: bytes) -> dict[Piece, Part]:
        try:
            entries = msgspec.msgpack.decode(data, type=list[_Entry])
            parts = {entry.piece: _as_part(messages.decode(entry.samples)) for entry in entries if entry.samples}
            cursors = {
                entry.piece: msgspec.json.decode(entry.cursor, type=LaneCursor)
                for entry in entries
                if not entry.samples
            }
        except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise RuntimeError(
                f"This rank could not unpack the samples that were handed to it: {type(error).__name__}."
            ) from None
        return parts | {piece: self._read(piece, cursor) for piece, cursor in cursors.items()}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].release(is_idle=False)

    def _read(self, piece: Piece, cursor: LaneCursor) -> Part:
        self._reports.warn_once(
            "Ranks can hand each other only plain data, arrays, tensors and images, so this rank makes some samples "
            "again in its main process. To spare that, decode or wrap them in the collator."
        )
        executor, turns, last = self._open.pop(piece.lane, (None, None, 0))
        if (
            executor is None
            or turns is None
            or not 0 <= piece.start - last <= _MOST_TURNS_PASSED * self._state.turn_length
        ):
            if executor:
                executor.release(is_idle=False)
            state, executor = self._state.copy(), InlineExecutor(self._work)
            state.cursors[piece.lane] = cursor
            turns = TurnBuffer(executor, state, {piece.lane: piece.start}, Reports(), self._policies, collates=False)
        self._open[piece.lane] = executor, turns, piece.start
        part = part_of(turns, piece)
        turns.forget_before(piece)
        return part


def _as_part(value: Any) -> Part:
    part: Part = msgspec.convert(value, tuple[list[Any], list[int | Trace]])
    return part
