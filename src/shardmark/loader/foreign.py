"""The feed of any other torch iterable. Each worker's copy is a lane, and its own ``state_dict`` is the cursor.

Whether it splits itself is found by comparing how its copies begin, and then kept in the state.
"""

import hashlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from shardmark.errors import StateMismatchError
from shardmark.lanes import Job, Run
from shardmark.loader import plain
from shardmark.loader.delivery import Delivery
from shardmark.loader.feed import Collator, Feed, Pass, Step, align
from shardmark.loader.ranks import Seat
from shardmark.loader.wire import dumps
from shardmark.loader.worker import Info
from shardmark.order import Topology, consumed
from shardmark.origins import Origin, Tag
from shardmark.randomness import derive, seeded
from shardmark.runs import Runs
from shardmark.state import Cursor, State


@dataclass(frozen=True)
class _Iterate:
    dataset: Any
    collator: Collator
    salt: int  # the rank, if we were told that the ranks' copies differ

    def __call__(self, job: Job) -> Iterator[Run]:
        state, [(lane, start)] = job.state, job.starts.items()
        cursor, news = state.cursors.get(lane), list[str | None]()
        saved = plain.decode(cursor.mark) if cursor and cursor.mark else None
        count = cursor.count if cursor and saved else 0
        with seeded(derive(self.collator.seed, state.epoch, self.salt)):
            align(self.dataset, state.epoch, derive(self.collator.seed, self.salt))
            if saved and saved[0] is not None:
                self.dataset.load_state_dict(saved[0])
            samples = iter(self.dataset)
            if saved and saved[1] is not None:
                samples.load_state_dict(saved[1])
        if count < start:
            news.append("The iterable has no state to resume from, and is replayed. Give it state_dict methods.")
        while True:
            # All copies begin under one seed, so that one that shuffles and then splits itself covers the data.
            with seeded(derive(self.collator.seed, state.epoch, self.salt, count and lane, count)):
                taken = list(islice(samples, state.run))
            first, count = count, count + len(taken)
            if first < start and len(taken) < state.run:
                raise StateMismatchError(f"The iterable ends after {count} samples, and the state has it at {start}.")
            if first >= start:
                sign = None if first else _sign(taken, lane)
                whole = len(taken) == state.run
                payload = self.collator(taken, state.epoch, lane, first) if whole else taken
                cursor = Cursor(count, self._snapshot(samples, news))
                yield Run(lane, first, len(taken), payload, whole, [], cursor, (), tuple(news), sign)
                news = []
            if len(taken) < state.run:
                return

    def _snapshot(self, samples: Any, news: list[str | None]) -> Any:
        owners: Any = (self.dataset, None if samples is self.dataset else samples)
        states = [owner.state_dict() if hasattr(owner, "load_state_dict") else None for owner in owners]
        try:
            return plain.encode(states) if any(state is not None for state in states) else None
        except TypeError as error:
            news.append(f"The iterable's state holds a {error}, which is not plain data, so a resume replays it.")
            return None


def _sign(samples: list[Any], lane: int) -> str:
    if lane and get_worker_info() and not Info.asked:
        return ""  # it cannot have split itself
    try:
        return hashlib.blake2b(dumps(samples), digest_size=8).hexdigest()
    except Exception:
        return repr(samples)[:1000]


class Foreign(Feed):
    """``facts["lanes"]`` holds the number of workers that have data of their own, and ``facts["stride"]`` whether we
    split it over the ranks."""

    def __init__(self, loader: DataLoader[Any], seat: Seat, seed: int, sharded: bool | None) -> None:
        super().__init__(loader, seat, seed)
        self.sharded = sharded if seat.world_size > 1 else False
        self.work = _Iterate(self.dataset, self.collator, seat.rank if self.sharded else 0)

    def fresh(self) -> State:
        topology = f"num_workers={self.workers}, batch_size={self.batch_size}, world_size={self.seat.world_size}"
        lines = [f"the iterable {type(self.dataset).__name__}", topology, f"seed={self.seed}"]
        facts = {"rank": [self.seat.rank]} | ({} if self.sharded is None else {"stride": [int(not self.sharded)]})
        return State(lanes=max(1, self.workers), run=self.batch_size, fingerprint={"": lines}, facts=facts)

    def adopt(self, saved: State, fresh: State) -> None:
        if saved.facts["rank"] != [self.seat.rank] and not self._strides(saved):  # only its step holds for this rank
            saved.position, saved.known, saved.ends, saved.cursors = saved.step * self.batch_size, 0, {}, {}
            saved.facts.pop("lanes", None)
        saved.facts["rank"] = [self.seat.rank]

    def step_size(self, state: State) -> int:
        return self.batch_size * (self.seat.world_size if self._strides(state) else 1)

    def worker_seed(self, state: State) -> int:
        return derive(self.seed, state.epoch, self.seat.rank if self.sharded else 0) >> 2

    def plan(self, state: State) -> list[str]:
        return [f"epoch {state.epoch}, step {state.step}", f"sharded={self.sharded}"]

    def length(self) -> int:
        steps, rest = divmod(len(self.dataset), self.batch_size * (1 if self.sharded else self.seat.world_size))
        return steps + bool(rest and not self.drop_last)

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        raise TypeError(f"A {type(self.dataset).__name__} does not tell where its samples come from.")

    def explain(self, state: State) -> dict[str, Any]:
        own = hasattr(self.dataset, "load_state_dict")
        return {
            "data": state.fingerprint[""],
            "read by": "its own state_dict" if own else "replaying",
            "repeated reads (1 is none)": self.seat.world_size if self._strides(state) else 1,
            "resume": "on the same topology only" + ("" if own else "; replays the epoch"),
        }

    def steps(self, turn: Pass) -> Generator[Step, None, None]:
        state = turn.state
        state.ends |= dict.fromkeys(range(state.facts.get("lanes", [state.lanes])[0], state.lanes), 0)
        counts = consumed(range(state.lanes), state.run, state.ends, state.known)
        runs = Runs(turn.hosts, state, counts, True, {}, turn.reports)
        if not state.known:
            self._inspect(turn, runs)
        strides = self._strides(state)
        rank, world_size = self.seat[:2] if strides else (0, 1)
        topology = Topology(1, state.run, world_size, self.batch_size)  # one lane: batches go to the ranks in turn
        steps = Delivery(turn, runs, counts, topology, rank, self.collator).steps("looking", self.drop_last)
        yield from steps if strides else self._in_step(turn, steps)
        total = sum(state.ends.values())
        if hasattr(self.dataset, "__len__") and strides and total != (length := _length(self.dataset, total)):
            if not turn.reports.counts["wrong_lengths"]:
                turn.reports.once(
                    f"The iterable's __len__ is wrong: it says {length}, and an epoch gave {total} samples. "
                    "All were delivered and nothing was skipped, but len(loader) is wrong too."
                )
            turn.reports.counts["wrong_lengths"] += 1

    def _strides(self, state: State) -> bool:
        return bool(state.facts.get("stride", [1])[0])

    def _inspect(self, turn: Pass, runs: Runs) -> None:
        state = turn.state
        if "lanes" not in state.facts:
            first, *others = (runs.get(lane, 0) for lane in range(state.lanes))
            alike = bool(others) and all(run.sign in ("", first.sign) for run in others)
            state.facts["lanes"] = [1 if alike else state.lanes]
            if alike:
                state.ends |= dict.fromkeys(range(1, state.lanes), 0)
                turn.reports.once(
                    "Every worker's copy of the iterable gives the same rows, so only the first worker is used. "
                    "Split it by torch.utils.data.get_worker_info() to use them all."
                )
        if "stride" in state.facts:
            return
        if not turn.meeting:
            turn.reports.once("Without a process group we assume that all ranks' iterables are alike: pass sharded=.")
            return
        turn.meeting.tell({self.seat.rank: runs.get(0, 0).sign})
        alike = len(set(turn.meeting.hear("to begin its iterable").values())) == 1
        state.facts["stride"] = [int(alike)]
        turn.reports.once(
            "The iterable begins alike on all ranks, so each reads all of it and keeps its own batches. "
            "Pass sharded=False to confirm that, or split it by rank and pass sharded=True."
            if alike
            else "The iterable begins differently on the ranks, so we assume that it splits itself. If it does not, "
            "every row is delivered on every rank: seed it, and pass sharded=False. Pass sharded=True to confirm."
        )

    def _in_step(self, turn: Pass, steps: Iterator[Step]) -> Iterator[Step]:
        """A rank whose own part has run out repeats its last batch, until all have."""
        last = None
        while turn.meeting:
            step = next(steps, None)
            turn.meeting.tell({self.seat.rank: step.real if step else 0})
            sizes = turn.meeting.hear("to fetch its next batch").values()
            if not any(sizes):
                return
            last = step or (last and last._replace(size=0, cursors={})) or self._first(turn)
            if not all(sizes):
                turn.reports.once("The ranks' iterables differ in length, so the shorter ones repeat a batch.")
            yield last._replace(real=sum(sizes), padding=self.batch_size * sum(not size for size in sizes))
        yield from steps

    def _first(self, turn: Pass) -> Step:
        """A batch to repeat, for a rank that resumes with nothing left."""
        state = turn.state.at_start(turn.state.epoch)
        turn.hosts.release(idle=False)
        run = Runs(turn.hosts, state, {0: 0}, True, {}, turn.reports).get(0, 0)
        turn.idle = False
        if not run.size:
            raise RuntimeError(f"The iterable of rank {self.seat.rank} is empty, and those of other ranks are not.")
        return Step(run.payload if run.collated else self.collator(run.payload, state.epoch, 0, 0), [], 0, 0, 0, {})


def _length(dataset: Any, otherwise: int) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return otherwise
