"""Which data rank this process is, and how the ranks of one loader leave cursors for each other."""

import os
import weakref
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shardmark.loader.meeting import Meeting, Room
from shardmark.order import consumed
from shardmark.randomness import digest
from shardmark.state import Cursor, Fingerprint, State

_RECENT = 3  # snapshots that are read first; older ones only when a rank is further ahead
_decode = msgspec.json.Decoder(list[tuple[str, dict[int, Cursor]]]).decode


class Seat(NamedTuple):
    rank: int
    world_size: int
    group: Any = None  # a process group in which every data rank has the same number of members


def find_seat(told: tuple[int, int] | None, group: Any) -> Seat:
    if hasattr(group, "mesh_dim_names"):
        told, group = _on_mesh(group) if group.ndim > 1 else (told, group.get_group())
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    rank, world_size = told or ((group.rank(), group.size()) if group else (0, 1))
    return Seat(rank, world_size, group if group and world_size > 1 and group.size() % world_size == 0 else None)


def _on_mesh(mesh: Any) -> tuple[tuple[int, int], None]:
    rank, world_size = 0, 1
    names = [name for name in mesh.mesh_dim_names or () if name.startswith(("dp", "fsdp", "data"))]
    if not names:
        raise ValueError(f"No dimension of {mesh.mesh_dim_names} is named dp...: pass the data one, as mesh[name].")
    for name in names:
        rank, world_size = rank * mesh[name].size() + mesh.get_local_rank(name), world_size * mesh[name].size()
    return (rank, world_size), None


class Team:
    """One process of each data rank, for the n-th loader that each of them iterates. Replicas form other teams."""

    def __init__(self, seat: Seat, store: Any, member: int, replicas: int = 1) -> None:
        self.seat = seat
        name = f"shardmark/{store.add(f'shardmark/loaders/{member}', 1)}"
        if replicas > 1:
            claim = f"{name}/claims/{seat.rank}"
            team = store.add(claim, 1)
            name += f".{team}"
            if team == replicas:
                store.delete_key(claim)
        self._store, self._serves = PrefixStore(name, store), member == 0
        self._room: Room | None = Room(PrefixStore("cursors", self._store), seat.rank, seat.world_size)
        self._history: dict[int, bytes] = {}
        self._meetings = self._published = 0
        self._present: list[int] = []
        leaving = weakref.finalize(self, _leave, os.getpid(), self._room)
        leaving.atexit = False

    @classmethod
    def of(cls, seat: Seat) -> "Team":
        return cls(seat, seat.group.get_group_store(), seat.group.rank(), seat.group.size() // seat.world_size)

    def meet(self, plan: Fingerprint, timeout: float) -> Meeting:
        self._meetings += 1
        store = PrefixStore(f"pass{self._meetings}", self._store)
        return Meeting(store, self.seat.rank, self.seat.world_size, plan, timeout, self._serves)

    def publish(self, state: State, lanes: list[int]) -> None:
        """Leave our lanes' cursors. Older ones are kept ever more sparsely, for ranks that are behind."""
        self._published = newest = self._published + 1
        cursors = {lane: state.cursors[lane] for lane in lanes if lane in state.cursors}
        self._history[newest] = msgspec.json.encode((_validity(state), cursors))
        self._history = {n: s for n, s in self._history.items() if n == 1 or newest - n <= 2 * (n & -n)}
        snapshots = list(self._history.values())
        for key, part in (("recent", snapshots[-_RECENT:]), ("older", snapshots[:-_RECENT])):
            self._try(lambda room: room.put(f"{key}/{room.rank}", zlib.compress(b"[%b]" % b",".join(part), 1)))  # noqa: B023

    def collect(self, state: State) -> None:
        """Learn the other ranks' cursors that are not beyond the state. It waits for none of them."""
        self._try(lambda room: self._collect(room.store, state))

    def _collect(self, store: Any, state: State) -> None:
        counts, validity = consumed(range(state.lanes), state.run, state.ends, state.known), _validity(state)
        ranks = [rank for rank in range(self.seat.world_size) if rank != self.seat.rank]
        if len(self._present) < len(ranks):  # reading a key that is not there would wait for it
            everyone = store.check([f"older/{rank}" for rank in ranks])
            self._present = ranks if everyone else [rank for rank in ranks if store.check([f"older/{rank}"])]
        ranks = self._present
        for key in ("recent", "older"):
            ahead = []
            for rank, value in zip(ranks, store.multi_get([f"{key}/{rank}" for rank in ranks]) if ranks else []):
                snapshots = [cursors for valid, cursors in _decode(zlib.decompress(value)) if valid == validity]
                for cursors in snapshots:
                    state.learn(cursors, counts)
                if not snapshots or any(cursor.count > counts[lane] for lane, cursor in snapshots[0].items()):
                    ahead.append(rank)
            ranks = ahead

    def _try(self, action: Any) -> None:
        try:
            if self._room:
                action(self._room)
        except dist.DistError:  # the store's process has left; cursors are only shortcuts
            self._room = None


def _validity(state: State) -> str:
    return digest(state.epoch, state.lanes, state.run, [(era.position, era.schedule) for era in state.eras[-1:]])


def _leave(owner: int, room: Room) -> None:
    if os.getpid() == owner and dist.is_initialized():
        with suppress(dist.DistError):
            room.leave()
