"""How the ranks talk during one pass: on the side, through the process group's key-value store."""

import json
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardmark.errors import StateMismatchError
from shardmark.loader.wire import dumps
from shardmark.state import Fingerprint, differences

_FAREWELL_SECONDS = 10


class Room:
    """Keys under one prefix. The last rank to leave deletes what is left of them."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.keys: dict[str, float] = {}  # that this rank answers for, each with the vote after which it is stale

    def put(self, key: str, value: bytes | str, stale: float = float("inf")) -> None:
        self.keys[key] = stale
        self.store.set(key, value)

    def leave(self) -> None:
        self.store.append("keys", "".join(f"{key} " for key in self.keys))
        if self.store.add("left", 1) == self.size:
            for key in [*set(self.store.get("keys").decode().split()), "left", "keys"]:
                self.store.delete_key(key)


class Meeting(Room):
    """Votes are numbered, and each rank tells before it hears. None tells more than two votes ahead."""

    def __init__(self, store: Any, rank: int, size: int, plan: Fingerprint, timeout: float, serves: bool) -> None:
        super().__init__(store, rank, size)
        self._timeout, self._serves = timeout, serves
        self._told = self._heard = 0
        self.keys |= dict.fromkeys(("plan", "mismatch"), float("inf"))
        first, theirs = json.loads(store.compare_set("plan", "", json.dumps([rank, plan])))
        if found := differences(theirs, plan, f"rank {first}", f"rank {rank}"):
            store.set("mismatch", "; ".join(found))
        self.tell({})
        self.hear("to start its loop over this loader; one that only some ranks use needs rank=0, world_size=1")
        if store.check(["mismatch"]):
            found = [store.get("mismatch").decode()]
            self.close("", finished=True)
            raise StateMismatchError(
                f"The ranks disagree: {found[0]}. Give all of them the same files, recipe, seed and state "
                "(an unseeded shuffle() differs between ranks)."
            )

    def tell(self, news: dict[int, Any]) -> None:
        self._told = vote = self._told + 1
        if news:
            self.store.append(f"{vote}/news", json.dumps(list(news.items()))[1:-1] + ",")
        self.put(f"at/{self.rank}", str(vote))
        self.store.add(f"{vote}/count", 1)
        self.keys |= dict.fromkeys((f"{vote}/count", f"{vote}/news"), vote + 2 if not self.rank else float("inf"))

    def hear(self, purpose: str = "to say which of its lanes are dry") -> dict[int, Any]:
        self._heard = vote = self._heard + 1

        def missing() -> list[int]:
            told = (self._read(f"at/{rank}") for rank in range(self.size))
            return [rank for rank, count in enumerate(told) if int(count or 0) < vote]

        self._await(lambda: self.store.add(f"{vote}/count", 0) == self.size, missing, purpose)
        news = self._read(f"{vote}/news")
        for key in [key for key, stale in self.keys.items() if stale <= vote]:  # everyone is past these
            self.store.delete_key(key)
            del self.keys[key]
        for name in ("count", "news") if self.rank else ():
            self.keys.pop(f"{vote - 2}/{name}", None)
        return dict(json.loads(f"[{news[:-1]}]"))

    def give(self, key: str, value: Any) -> None:
        data = dumps(value)
        parts = [data[at : at + (4 << 20)] for at in range(0, len(data), 4 << 20)]  # the store refuses large values
        for number, part in enumerate(parts):
            self.put(f"run/{key}/{number}", part, self._heard + 2)
        self.put(f"run/{key}", str(len(parts)), self._heard + 2)

    def receive(self, key: str, sender: int) -> Any:
        self._await(lambda: self.store.check([f"run/{key}"]), lambda: [sender], "to hand over a batch")
        parts = range(int(self.store.get(f"run/{key}")))
        return pickle.loads(b"".join(self.store.get(f"run/{key}/{number}") for number in parts))

    def close(self, reason: str, finished: bool) -> None:
        with suppress(dist.DistError):
            self.put(f"left/{self.rank}", reason or "it left its loop")
            self.leave()
            # The store lives in this process, which may be about to exit while others still read from it.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while finished and self._serves and self.store.check(["keys"]) and time.monotonic() < deadline:
                time.sleep(0.002)

    def _read(self, key: str) -> str:
        return str(self.store.get(key).decode()) if self.store.check([key]) else ""

    def _await(self, ready: Callable[[], bool], missing: Callable[[], Iterable[int]], purpose: str) -> None:
        start = looked = time.monotonic()
        while not ready():
            now = time.monotonic()
            time.sleep(min(0.1, 0.0001 + (now - start) / 10))
            late = now - start > self._timeout
            if late or (now - looked > 1 and self.store.check(["left"])):
                looked, ranks = now, list(missing())
                gone = [(rank, reason) for rank in ranks if (reason := self._read(f"left/{rank}"))]
                if gone and not ready():
                    raise RuntimeError(f"Rank {self.rank} needs rank {gone[0][0]} to go on, but {gone[0][1]}.")
                if late and ranks:
                    names = ", ".join(f"rank {rank}" for rank in ranks[:20])
                    raise TimeoutError(f"Rank {self.rank} waited {self._timeout:g} s for {names} {purpose}.")
