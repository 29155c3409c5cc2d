"""Ranks leave their lanes' cursors in the store, so that any one rank's state resumes the whole job quickly.

Nothing here waits for another rank. An old or missing cursor costs a resume time, and changes no batch. But only a
cursor can show that a function was edited, so the ranks of a recipe that has such functions publish at every step.
"""

import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch.distributed as dist

from shardmark.checkpoint.state import LaneCursor, State, Totals
from shardmark.distributed.keys import KeySpace
from shardmark.distributed.ranks import DataRank
from shardmark.order.seeds import digest

_RECENT = 2  # snapshots that are read first; older ones only when a rank is further ahead
_OLDEST = 64  # so many snapshots back; before that, only the first is kept


class _Snapshot(msgspec.Struct, array_like=True, gc=False):
    validity: str
    position: int
    cursors: msgspec.Raw  # as JSON, so that only the snapshot that is chosen need be parsed


class _PackedCursor(msgspec.Struct, array_like=True, gc=False):
    """A ``LaneCursor`` whose bookmark stays JSON. It is nearly always just saved again."""

    count: int
    bookmark: msgspec.Raw
    totals: dict[str, Totals]
    first_draws: dict[int, int]
    done: dict[str, float]
    beyond: tuple[int, int]


_decode_snapshots = msgspec.json.Decoder(list[_Snapshot]).decode
_decode_cursors = msgspec.json.Decoder(dict[int, _PackedCursor]).decode


class CursorExchange:
    def __init__(self, store: Any, rank: DataRank) -> None:
        self.keys = KeySpace(store, rank.world_size)
        self._rank = rank
        self._snapshots: dict[int, _Snapshot] = {}  # by their number, from 1
        self._published = 0
        self._present: list[int] = []  # the other ranks that have published
        self._is_open = True
        weakref.finalize(self, _leave, os.getpid(), self.keys).atexit = False

    def publish(self, state: State, lanes: list[int]) -> None:
        """Leave these lanes' cursors. Older ones are kept ever more sparsely, for ranks that are behind."""
        self._published = newest = self._published + 1
        cursors = msgspec.json.encode({lane: state.cursors[lane] for lane in lanes if lane in state.cursors})
        self._snapshots[newest] = _Snapshot(_validity(state), state.known, msgspec.Raw(cursors))
        self._snapshots = {number: each for number, each in self._snapshots.items() if _is_kept(number, newest)}
        snapshots = list(self._snapshots.values())
        if self._is_open:
            with self._closing_on_error():
                self.keys.put(f"recent/{self._rank.rank}", msgspec.json.encode(snapshots[-_RECENT:]))
                self.keys.put(f"older/{self._rank.rank}", zlib.compress(msgspec.json.encode(snapshots[:-_RECENT]), 1))

    def collect(self, state: State) -> None:
        """Learn the other ranks' cursors that are not beyond the state."""
        if self._is_open:
            with self._closing_on_error():
                ranks_ahead = self._learn(state, "recent", self._publishers())
                self._learn(state, "older", ranks_ahead)

    def _publishers(self) -> list[int]:
        """Reading a key that is not there would wait for it."""
        if len(self._present) < self._rank.world_size - 1:
            store = self.keys.store
            others = [rank for rank in range(self._rank.world_size) if rank != self._rank.rank]
            everyone = store.check([f"older/{rank}" for rank in others])
            self._present = others if everyone else [rank for rank in others if store.check([f"older/{rank}"])]
        return self._present

    def _learn(self, state: State, part: str, ranks: list[int]) -> list[int]:
        """Returns the ranks that have no snapshot of use in this part."""
        if not ranks:
            return []
        validity = _validity(state)
        ranks_ahead = []
        for rank, value in zip(ranks, self.keys.store.multi_get([f"{part}/{rank}" for rank in ranks])):
            snapshots = _decode_snapshots(zlib.decompress(value) if part == "older" else value)
            usable = [each for each in snapshots if each.validity == validity and each.position <= state.known]
            if usable:
                _adopt(state, max(reversed(usable), key=lambda each: each.position))
            else:
                ranks_ahead.append(rank)
        return ranks_ahead

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:  # the store's process has left
            self._is_open = False


def _adopt(state: State, snapshot: _Snapshot) -> None:
    cursors = state.cursors
    for lane, packed in _decode_cursors(snapshot.cursors).items():
        if lane not in cursors or (packed.count, packed.beyond) >= (cursors[lane].count, cursors[lane].beyond):
            cursors[lane] = LaneCursor(*msgspec.structs.astuple(packed))


def _is_kept(number: int, newest: int) -> bool:
    """The first, and any whose age is at most twice the largest power of two that divides its number."""
    return number == 1 or newest - number <= min(_OLDEST, 2 * (number & -number))


def _validity(state: State) -> str:
    """Cursors are of use only to a state that has the same of these."""
    return digest(state.epoch, state.lanes, state.turn_length, state.weights, state.last_change)


def _leave(owner: int, keys: KeySpace) -> None:
    if os.getpid() == owner and dist.is_initialized():
        with suppress(dist.DistError):
            keys.leave()
