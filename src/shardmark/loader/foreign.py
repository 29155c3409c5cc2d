"""The adapter of any other torch iterable. Each worker's copy of it is a lane.

Whether it splits itself, by worker and by rank, is found by comparing how its copies begin. The state keeps that.
"""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.plan import Plan
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.loader import own_state
from shardmark.loader.adapter import LoaderAdapter
from shardmark.loader.foreign_reader import SAME_AS_FIRST, ForeignReader, parse_own_states
from shardmark.order.seeds import derive_seed
from shardmark.order.topology import Topology
from shardmark.pipeline.origins import Origin, Tag
from shardmark.runtime.adapter import Iteration, Settings, Step
from shardmark.runtime.delivery import Delivery, Ending
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports
from shardmark.runtime.progress import Objects
from shardmark.runtime.runs import RunBuffer
from shardmark.runtime.workers import WorkerPool

# The state's findings, each a list of one number.
_RANK = "rank"  # that saved it
_DISTINCT_LANES = "lanes"  # how many workers have data of their own
_WE_SPLIT = "stride"  # 1 if all ranks have the same data, and each keeps its own batches of it


class ForeignAdapter(LoaderAdapter):
    """``sharded`` says whether the iterable splits itself by rank. None means that we find out."""

    work: ForeignReader

    def __init__(self, dataset: Any, settings: Settings, sharded: bool | None) -> None:
        self._rank, self._world_size, _ = settings.rank
        goes_on = self._world_size == 1  # ranks that compare or share their copies cannot leave out a batch alone
        if goes_on:
            settings = replace(settings, collator=replace(settings.collator, returns_failures=True))
        super().__init__(dataset, settings)
        self._sharded = sharded if self._world_size > 1 else False
        self._salt = self._rank if self._sharded else 0
        self.work = ForeignReader(dataset, settings.collator, self._salt, goes_on)

    def fresh(self) -> State:
        workers, batch_size = self.settings.num_workers, self.settings.batch_size
        lines = [
            f"the iterable {type(self.dataset).__name__}",
            f"num_workers={workers}, batch_size={batch_size}, world_size={self._world_size}",
            f"seed={self.settings.seed}",
        ]
        findings = {_RANK: [self._rank]}
        if self._sharded is not None:
            findings[_WE_SPLIT] = [int(not self._sharded)]
        return State(plan=Plan(max(1, workers), batch_size), fingerprint={"": lines}, findings=findings)

    def adopt(self, saved: State, fresh: State) -> None:
        has_shape = _RANK in saved.findings and all(len(finding) == 1 for finding in saved.findings.values())
        require(has_shape and _distinct_lanes(saved) in (1, saved.lanes), "it does not say how the iterable splits")
        fits = (saved.lanes, saved.run) == (fresh.lanes, fresh.run) and not saved.weights and not saved.plan.tree
        require(fits, "its lanes do not fit the loader's workers and batches")
        for cursor in saved.cursors.values():
            require(cursor.count % saved.run == 0 or saved.ends, "a cursor lies within a batch")
            parse_own_states(cursor)
        if saved.findings[_RANK] != [self._rank] and not _we_split(saved):  # only its step holds for this rank
            saved.position = saved.step * self.settings.batch_size
            saved.known, saved.ends, saved.cursors = 0, {}, {}
            saved.findings.pop(_DISTINCT_LANES, None)
        saved.findings[_RANK] = [self._rank]

    def step_size(self, state: State) -> int:
        return self.settings.batch_size * (self._world_size if _we_split(state) else 1)

    def worker_seed(self, state: State) -> int:
        return derive_seed(self.settings.seed, state.epoch, self._salt) >> 2

    def shared_settings(self, state: State) -> list[str]:
        return [f"epoch {state.epoch}, step {state.step}", f"sharded={self._sharded}"]

    def length(self, state: Callable[[], State]) -> int:
        return self.count_steps(len(self.dataset), 1 if self._sharded else self._world_size)

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        if self.settings.num_workers:
            return WorkerPool(self, state, reports, persistent=False)
        return InlineExecutor(copy.deepcopy(self.work))

    def with_own_states(self, state: State) -> State:
        """Workers start from this process's iterable, which stays as it is, or else they persist."""
        state = state.copy()
        if not self.settings.num_workers and (cursor := self.work.first_cursor(state.epoch)):
            state.cursors = {0: cursor}
        return state

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        raise TypeError(f"A {type(self.dataset).__name__} does not tell where its samples come from.")

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        has_state = own_state.has_state(self.dataset)
        return {
            "data": state.fingerprint[""],
            "read by": "its own state_dict" if has_state else "replaying",
            "repeated reads (1 is none)": self._world_size if _we_split(state) else 1,
            "resume": "on the same topology only" + ("" if has_state else "; replays the epoch"),
        }

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state = iteration.state
        _end_copies(state)
        if not iteration.restores_objects:
            state.cursors = self.with_own_states(state).cursors
        is_opened = state.lane_counts()[0] != state.ends.get(0)
        runs = RunBuffer(iteration.executor, state, state.lane_counts(), iteration.reports, {}, collates=True)
        if not state.known and _DISTINCT_LANES not in state.findings:
            self._compare_workers(iteration, runs)
        if not state.known and _WE_SPLIT not in state.findings:
            self._compare_ranks(iteration, runs)

        rank, world_size = (self._rank, self._world_size) if _we_split(state) else (0, 1)
        topology = Topology(1, state.run, world_size, self.settings.batch_size)  # as one lane: ranks take turns
        steps = Delivery(iteration, runs, topology, rank, self.settings).steps(Ending.LOOKING)
        if _we_split(state):
            yield from steps
            self._check_length(sum(state.ends.values()), iteration.reports)
        else:
            yield from self._in_step(iteration, steps) if iteration.coordinator else steps
        if self.settings.persistent_workers or not self.settings.num_workers:
            last = runs.last_cursors.items()
            iteration.next_cursors = {lane: LaneCursor(0, each.bookmark) for lane, each in last if each.bookmark}
            iteration.objects = Objects.BETWEEN_EPOCHS if is_opened else Objects.TO_RESTORE

    def _compare_workers(self, iteration: Iteration, runs: RunBuffer) -> None:
        state = iteration.state
        first, *others = (runs.get(lane, 0).signature for lane in range(state.lanes))
        are_alike = bool(others) and all(signature in (SAME_AS_FIRST, first) for signature in others)
        state.findings[_DISTINCT_LANES] = [1 if are_alike else state.lanes]
        if are_alike:
            _end_copies(state)
            iteration.reports.warn_once(
                "Every worker's copy of the iterable gives the same rows, so only the first worker is used. "
                "Split it by torch.utils.data.get_worker_info() to use them all."
            )

    def _compare_ranks(self, iteration: Iteration, runs: RunBuffer) -> None:
        coordinator, warn = iteration.coordinator, iteration.reports.warn_once
        if coordinator is None:
            warn("Without a process group we assume that all ranks' iterables are alike: pass sharded=.")
            return
        signatures = coordinator.poll("beginning", {self._rank: runs.get(0, 0).signature}, "to begin its iterable")
        are_alike = len(set(signatures.values())) == 1
        iteration.state.findings[_WE_SPLIT] = [int(are_alike)]
        if are_alike:
            warn(
                "The iterable begins alike on all ranks, so each reads all of it and keeps its own batches. "
                "Pass sharded=False to confirm that, or split it by rank and pass sharded=True."
            )
        else:
            warn(
                "The iterable begins differently on the ranks, so we assume that it splits itself. If it does not, "
                "every row is delivered on every rank: seed it, and pass sharded=False. Pass sharded=True to confirm."
            )

    def _check_length(self, samples: int, reports: Reports) -> None:
        try:
            length = len(self.dataset)
        except (TypeError, NotImplementedError):
            return
        if length != samples:
            reports.warn_once(
                f"The iterable's __len__ is wrong: it says {length}, and an epoch gave {samples} samples. "
                "All were delivered and nothing was skipped, but len(loader) is wrong too.",
                topic="wrong length",
            )

    def _in_step(self, iteration: Iteration, steps: Iterator[Step]) -> Iterator[Step]:
        """A rank whose own part has run out repeats its last batch, until all have."""
        coordinator = iteration.coordinator
        assert coordinator
        repeat = None
        for number in itertools.count(iteration.state.step):
            step = next(steps, None)
            own_size = {self._rank: step.samples if step else 0}
            sizes = list(coordinator.poll(number, own_size, "to fetch its next batch").values())
            if not any(sizes):
                return
            if not all(sizes):
                iteration.reports.warn_once(
                    "The ranks' iterables differ in length, so the shorter ones repeat a batch."
                )
            step = step or repeat or self._first_batch(iteration)
            repeat = step._replace(advance=0, cursors={})
            yield step._replace(samples=sum(sizes), padding=self.settings.batch_size * sizes.count(0))

    def _first_batch(self, iteration: Iteration) -> Step:
        """A batch to repeat, for a rank that resumes with nothing left."""
        state = iteration.state.at_start(iteration.state.epoch)
        iteration.executor.release(is_idle=False)
        iteration.is_idle = False
        run = RunBuffer(iteration.executor, state, {0: 0}, iteration.reports, {}, collates=True).get(0, 0)
        if not run.size:
            raise RuntimeError(f"The iterable of rank {self._rank} is empty, and those of other ranks are not.")
        batch = run.payload if run.is_collated else self.settings.collator(run.payload, state.epoch, 0, 0)
        return Step(batch, [], 0, 0, 0, {})


def _we_split(state: State) -> bool:
    return bool(state.findings.get(_WE_SPLIT, [1])[0])


def _distinct_lanes(state: State) -> int:
    return state.findings.get(_DISTINCT_LANES, [state.lanes])[0]


def _end_copies(state: State) -> None:
    """Lanes that only repeat the first count as empty."""
    state.ends |= dict.fromkeys(range(_distinct_lanes(state), state.lanes), 0)
