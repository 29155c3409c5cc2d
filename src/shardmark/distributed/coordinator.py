"""How the ranks talk during one iteration: they compare plans, vote, and hand over samples.

A *vote* is a numbered round in which each rank first tells its news, and later hears everyone's. No rank tells more
than two votes ahead of what it has heard, so keys can be deleted two votes later.
"""

import json
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardmark.checkpoint.fingerprint import differences
from shardmark.checkpoint.state import Fingerprint
from shardmark.distributed.keys import KeySpace
from shardmark.distributed.ranks import DataRank
from shardmark.distributed.wire import dumps
from shardmark.errors import StateMismatchError

_FAREWELL_SECONDS = 10
_VALUE_BYTES = 4 << 20  # the store refuses large values


class Coordinator:
    """``hosts_store`` says that the store's server may live in this process."""

    def __init__(self, store: Any, rank: DataRank, timeout: float, hosts_store: bool) -> None:
        self._keys = KeySpace(store, rank.world_size)
        self._store = store
        self._rank = rank.rank
        self._world_size = rank.world_size
        self._timeout = timeout
        self._hosts_store = hosts_store
        self._told = self._heard = 0  # votes
        self._given: dict[int, list[str]] = {}  # the keys of hand-overs, by the last vote heard

    def compare_plans(self, plan: Fingerprint) -> None:
        """Wait for all ranks, and raise on each of them unless all have the same plan."""
        self._keys.owned |= {"plan", "mismatch"}
        first, their_plan = json.loads(self._store.compare_set("plan", "", json.dumps([self._rank, plan])))
        if found := differences(their_plan, plan, f"rank {first}", f"rank {self._rank}"):
            self._store.set("mismatch", "; ".join(found))
        self.tell({})
        self.hear("to start its loop over this loader; one that only some ranks use needs rank=0, world_size=1")
        if mismatch := self._keys.read("mismatch"):
            self.close("", finished=True)
            raise StateMismatchError(
                f"The ranks disagree: {mismatch}. Give all of them the same files, recipe, seed and state "
                "(an unseeded shuffle() differs between ranks)."
            )

    def tell(self, news: dict[int, Any]) -> None:
        self._told = vote = self._told + 1
        if news:
            self._store.append(f"{vote}/news", "".join(f"{json.dumps(item)}," for item in news.items()))
        self._keys.put(f"at/{self._rank}", str(vote))
        self._store.add(f"{vote}/count", 1)
        self._keys.owned |= {f"{vote}/count", f"{vote}/news"}

    def hear(self, purpose: str) -> dict[int, Any]:
        """All ranks' news of the next vote. ``purpose`` completes the message of a time-out."""
        self._heard = vote = self._heard + 1

        def all_have_told() -> bool:
            return bool(self._store.add(f"{vote}/count", 0) == self._world_size)

        def missing() -> list[int]:
            return [rank for rank in range(self._world_size) if int(self._keys.read(f"at/{rank}") or 0) < vote]

        self._wait(all_have_told, missing, purpose)
        news = self._keys.read(f"{vote}/news")
        self._forget(vote - 2)
        return dict(json.loads(f"[{news.removesuffix(',')}]"))

    def give(self, key: str, value: Any) -> None:
        data = dumps(value)
        starts = range(0, len(data), _VALUE_BYTES)
        parts: dict[str, bytes | str] = {
            f"run/{key}/{number}": data[start : start + _VALUE_BYTES] for number, start in enumerate(starts)
        }
        parts[f"run/{key}"] = str(len(starts))  # last, since the receiver waits for it
        for name, part in parts.items():
            self._keys.put(name, part)
        for keys in self._given.values():  # a run may be given again for a later step
            keys[:] = [name for name in keys if name not in parts]
        self._given.setdefault(self._heard, []).extend(parts)

    def receive(self, key: str, sender: int) -> Any:
        self._wait(lambda: self._store.check([f"run/{key}"]), lambda: [sender], "to hand over a batch")
        numbers = range(int(self._store.get(f"run/{key}")))
        return pickle.loads(b"".join(self._store.get(f"run/{key}/{number}") for number in numbers))

    def close(self, reason: str, finished: bool) -> None:
        """Leave. A rank that still needs this one will name the reason."""
        with suppress(dist.DistError):
            self._keys.put(f"left/{self._rank}", reason or "it left its loop")
            self._keys.leave()
            # This process may be about to exit while others still read from its store.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while finished and self._hosts_store and self._keys.is_being_left and time.monotonic() < deadline:
                time.sleep(0.002)

    def _forget(self, vote: int) -> None:
        """Every rank is past this vote."""
        for key in self._given.pop(vote, []):
            self._keys.delete(key)
        for key in (f"{vote}/count", f"{vote}/news"):
            if self._rank == 0 and key in self._keys.owned:
                self._keys.delete(key)
            self._keys.owned.discard(key)

    def _wait(self, is_ready: Callable[[], bool], missing: Callable[[], Iterable[int]], purpose: str) -> None:
        started = last_look = time.monotonic()
        while not is_ready():
            now = time.monotonic()
            time.sleep(min(0.1, 0.0001 + (now - started) / 10))
            is_late = now - started > self._timeout
            if not is_late and not (now - last_look > 1 and self._keys.someone_has_left):
                continue
            last_look = now
            ranks = list(missing())
            for rank in ranks:
                reason = self._keys.read(f"left/{rank}")
                if reason and not is_ready():
                    raise RuntimeError(f"Rank {self._rank} needs rank {rank} to go on, but {reason}.")
            if is_late and ranks:
                names = ", ".join(f"rank {rank}" for rank in ranks[:20])
                raise TimeoutError(f"Rank {self._rank} waited {self._timeout:g} s for {names} {purpose}.")
