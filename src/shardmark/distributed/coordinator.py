"""How the ranks talk during one iteration: they compare plans, vote, and hand over samples.

A *vote* is a numbered round in which each rank first tells its news, and later hears everyone's. No rank tells more
than two votes ahead of what it has heard, so keys can be deleted two votes later.

It outlives an exception, so that a rank can try again while the others go on, or wait for it in a collective.
"""

import json
import socket
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
import torch.distributed as dist

from shardmark import timing
from shardmark.checkpoint.fingerprint import differences
from shardmark.checkpoint.state import Fingerprint
from shardmark.compat import store_of
from shardmark.distributed.courier import Address, Courier
from shardmark.distributed.interface import own_address
from shardmark.distributed.keys import KeySpace
from shardmark.distributed.ranks import DataRank
from shardmark.distributed.waiting import polls, timed_out
from shardmark.errors import StateMismatchError

RETRY_SECONDS = 5
"""How long the others wait for a rank that has failed to try again, before they raise too."""
_FAREWELL_SECONDS = 10
_POLLS_KEPT = 4


class Coordinator:
    """``hosts_store`` says that the store's server may live in this process."""

    def __init__(self, store: Any, rank: DataRank, timeout: float, hosts_store: bool) -> None:
        self.keys = KeySpace(store, rank.world_size)
        self._store = store
        self._data_rank = rank
        self._rank = rank.rank
        self._timeout = timeout
        self._hosts_store = hosts_store
        self._told = self._heard = 0  # votes
        self._polls: dict[Hashable, dict[int, Any]] = {}
        self._courier: Courier | None = None
        self._addresses: dict[int, Address] = {}

    def compare_plans(self, plan: Fingerprint) -> None:
        """Raise on each rank unless all have the same plan."""
        self.keys.owned |= {"plan", "mismatch", "troubles", "abandoned", "machine", "machines"}
        if self._store.compare_set("machine", "", socket.gethostname()).decode() != socket.gethostname():
            self._store.set("machines", "")
        first, their_plan = json.loads(self._store.compare_set("plan", "", json.dumps([self._rank, plan])))
        if found := differences(their_plan, plan, f"rank {first}", f"rank {self._rank}"):
            self._store.set("mismatch", "; ".join(found))
        self.poll("plan", {}, "to compare its recipe and state")
        if mismatch := self.keys.read("mismatch"):
            self.close(finished=True)
            raise StateMismatchError(
                f"The ranks disagree: {mismatch}. Give all of them the same files, recipe, seed and state. "
                "If each rank has its own part of the data, pass sharded=True."
            )

    def tell(self, news: dict[int, Any]) -> None:
        self._told = vote = self._told + 1
        if news:
            self._store.append(f"{vote}/news", "".join(f"{json.dumps(item)}," for item in news.items()))
        self.keys.put(f"at/{self._rank}", str(vote))
        self._store.add(f"{vote}/count", 1)
        self.keys.owned |= {f"{vote}/count", f"{vote}/news"}

    def hear(self, purpose: str) -> dict[int, Any]:
        """All ranks' news of the next vote. ``purpose`` completes the message of a time-out."""
        vote, ranks = self._heard + 1, range(self._data_rank.world_size)

        def all_have_told() -> bool:
            return bool(self._store.add(f"{vote}/count", 0) == len(ranks))

        def missing() -> list[int]:
            return [rank for rank in ranks if int(self.keys.read(f"at/{rank}") or 0) < vote]

        self._wait(all_have_told, missing, purpose)
        self._heard = vote
        news = self.keys.read(f"{vote}/news")
        self._forget(vote - 2)
        return dict(json.loads(f"[{news.removesuffix(',')}]"))

    def poll(self, question: Hashable, news: dict[int, Any], purpose: str) -> dict[int, Any]:
        """Tell and hear at once. A question that is asked again after a failure counts as one vote."""
        if question not in self._polls:
            if self._told == self._heard:
                self.tell(news)
            self._polls[question] = self.hear(purpose)
            self._polls = dict(list(self._polls.items())[-_POLLS_KEPT:])
        return self._polls[question]

    def open_courier(self) -> Courier:
        """Every rank must, before any can hand it samples."""
        if self._courier is None:
            is_one_machine = not self._store.check(["machines"])
            self._courier = Courier(self._rank, own_address(store_of(self._data_rank.group), is_one_machine))
            self.keys.put(f"address/{self._rank}", msgspec.json.encode(self._courier.address))
        return self._courier

    def give(self, receiver: int, position: int, message: bytes) -> None:
        self._check_courier()
        if receiver not in self._addresses:
            key = f"address/{receiver}"
            self._wait(lambda: self._store.check([key]), lambda: [receiver], "to listen for samples")
            self._addresses[receiver] = msgspec.json.decode(self.keys.read(key), type=Address)
        self.open_courier().send(receiver, self._addresses[receiver], position, message)

    def receive(self, sender: int, position: int) -> bytes:
        courier = self.open_courier()
        self._wait(lambda: courier.has(sender, position, within=0.2), lambda: [sender], "to hand over samples")
        return courier.take(sender, position)

    def report_failure(self, reason: str) -> None:
        with suppress(dist.DistError):
            self.keys.put(f"failed/{self._rank}", reason)
            self._store.add("troubles", 1)

    def try_again(self) -> bool:
        """Whether the iteration can go on after a failure here. It cannot once a rank has given it up."""
        self.keys.delete(f"failed/{self._rank}")
        return not self._store.check(["abandoned"])

    def close(self, finished: bool) -> None:
        """Leave. A rank that still needs this one will name the reason."""
        if self._courier:
            self._courier.close(self._timeout if finished else _FAREWELL_SECONDS)
        with suppress(dist.DistError):
            if not finished:
                self._store.set("abandoned", "")
            self.keys.put(f"left/{self._rank}", self.keys.read(f"failed/{self._rank}") or "it left its loop")
            self._store.add("troubles", 1)
            self.keys.leave()
            # This process may be about to exit while others still read from its store.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while finished and self._hosts_store and self.keys.is_being_left and time.monotonic() < deadline:
                time.sleep(0.002)

    def _forget(self, vote: int) -> None:
        """Every rank is past this vote."""
        for key in (f"{vote}/count", f"{vote}/news"):
            if self._rank == 0 and key in self.keys.owned:
                self.keys.delete(key)
            self.keys.owned.discard(key)

    def _check_courier(self) -> None:
        """A rank that has left needs no samples. It stops listening a moment before it says so."""
        failures = self._courier.failures if self._courier else {}
        for receiver, failure in list(failures.items()):
            waits = polls()
            while not self.keys.read(f"left/{receiver}"):
                if next(waits) > 1:
                    raise RuntimeError(f"Rank {self._rank} could not hand samples over to rank {receiver}: {failure}.")
            del failures[receiver]

    def _wait(self, is_ready: Callable[[], bool], missing: Callable[[], Iterable[int]], purpose: str) -> None:
        with timing.step(timing.WAITING_FOR_RANKS):
            self._poll_until(is_ready, missing, purpose)

    def _poll_until(self, is_ready: Callable[[], bool], missing: Callable[[], Iterable[int]], purpose: str) -> None:
        last_look = 0.0
        failed_since: dict[int, float] = {}
        for waited in polls(longest_sleep=0.05):
            if is_ready():
                return
            self._check_courier()
            is_late = waited > self._timeout
            if not is_late and waited - last_look < 1:
                continue
            last_look = waited
            if not is_late and not self._store.check(["troubles"]):
                continue
            ranks = list(missing())
            for rank in ranks:
                failure = self.keys.read(f"failed/{rank}")
                failed_since[rank] = failed_since.get(rank, waited) if failure else waited
                has_given_up = failure and (is_late or waited - failed_since[rank] >= RETRY_SECONDS)
                reason = failure if has_given_up else self.keys.read(f"left/{rank}")
                if reason and not is_ready():
                    raise RuntimeError(f"Rank {self._rank} needs rank {rank} to go on, but {reason}.")
            if is_late and ranks:
                raise timed_out(self._rank, self._timeout, ranks, purpose)
