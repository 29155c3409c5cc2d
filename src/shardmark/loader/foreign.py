"""The adapter of any other torch iterable. Each worker's copy of it is a lane.

Whether it splits itself, by worker and by rank, is found by comparing its copies. A batch is left out only if another
worker or rank has been seen to have the same, so the comparison goes on for as long as they are copies.
"""

import copy
import itertools
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from msgspec import structs

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.plan import Plan
from shardmark.checkpoint.state import LaneCursor, LastChange, State
from shardmark.errors import warn
from shardmark.loader import foreign_findings as found
from shardmark.loader import identity, own_state
from shardmark.loader.adapter import SAY_IF_SHARDED, LoaderAdapter
from shardmark.loader.foreign_reader import ForeignReader, parse_own_states
from shardmark.loader.own_parts import in_step
from shardmark.order.seeds import derive_seed, digest
from shardmark.order.sequence import Piece
from shardmark.order.topology import Topology
from shardmark.pipeline.origins import Origin, Tag
from shardmark.runtime.adapter import Gather, Iteration, Settings, Step
from shardmark.runtime.delivery import Delivery, Ending
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports
from shardmark.runtime.progress import Learned, Objects
from shardmark.runtime.turns import TurnBuffer
from shardmark.runtime.workers import WorkerPool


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
        self.work = ForeignReader(dataset, settings.collator, self._sharded, goes_on)

    def fresh(self) -> State:
        workers, batch_size, seeds = self.settings.num_workers, self.settings.batch_size, self.settings.seeds
        lines = [
            f"the iterable {type(self.dataset).__name__}",
            f"num_workers={workers}, batch_size={batch_size}, world_size={self._world_size}",
            f"seed={seeds.loader}",
        ]
        findings = {found.RANK: [self._rank]}
        if self._sharded is not None:
            findings[found.WE_SPLIT] = [int(not self._sharded)]
        if self._sharded:
            findings[found.TOLD] = [1]
        return State(plan=Plan(max(1, workers), batch_size, seeds), fingerprint={"": lines}, findings=findings)

    def adopt(self, saved: State, fresh: State) -> None:
        has_shape = found.RANK in saved.findings and all(len(finding) == 1 for finding in saved.findings.values())
        lanes = saved.findings.get(found.DISTINCT_LANES, [1])
        require(has_shape and lanes in ([1], [saved.lanes]), "it does not say how the iterable splits")
        fits = (
            (saved.lanes, saved.turn_length) == (fresh.lanes, fresh.turn_length)
            and not saved.weights
            and not saved.plan.tree
        )
        require(fits, "its lanes do not fit the loader's workers and batches")
        for cursor in saved.cursors.values():
            require(cursor.count % saved.turn_length == 0 or saved.ends, "a cursor lies within a batch")
            parse_own_states(cursor)

        if saved.known:  # the old formats went on without a finding where the ranks could not compare
            saved.findings.setdefault(found.WE_SPLIT, [1])
        if self._sharded is not None and saved.findings.get(found.WE_SPLIT) != fresh.findings[found.WE_SPLIT]:
            self._start_again(saved, fresh)
        elif saved.findings[found.RANK] != [self._rank] and not found.we_split(saved):  # only its step holds here
            saved.position = saved.step * self.settings.batch_size
            saved.known, saved.ends, saved.cursors, saved.last_change = 0, {}, {}, None
            saved.findings.pop(found.DISTINCT_LANES, None)
            saved.findings.pop(found.PARTED, None)
        saved.findings[found.RANK] = [self._rank]

    def _start_again(self, saved: State, fresh: State) -> None:
        if saved.position:
            warn(
                f"The state was saved while the iterable was taken for sharded={not self._sharded}. The epoch starts "
                f"again, and its first {saved.position:,} samples come twice."
            )
        saved.position = saved.known = saved.step = 0
        saved.ends, saved.cursors, saved.last_change, saved.findings = {}, {}, None, fresh.findings

    def has_own_data(self, state: State, gather: Gather) -> bool:
        """An iterable is compared as it runs."""
        if self.settings.rank.group is None:
            raise ValueError(f"Without a process group, the ranks cannot compare their iterables. {SAY_IF_SHARDED}")
        return False

    def step_size(self, state: State) -> int:
        return self.settings.batch_size * (self._world_size if found.we_split(state) else 1)

    def worker_seed(self, state: State) -> int:
        return derive_seed(self.settings.function_seed, state.epoch, self._rank if self._sharded else 0) >> 2

    def shared_settings(self, state: State) -> list[str]:
        return [f"epoch {state.epoch}, step {state.step}", f"sharded={self._sharded}"]

    def length(self, state: Callable[[], State]) -> int:
        return self.count_steps(len(self.dataset), self._world_size if found.we_split(state()) else 1)

    def reshuffles(self) -> bool:
        return hasattr(self.dataset, "set_epoch") or hasattr(self.dataset, "generator")

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        if self.settings.num_workers:
            return WorkerPool.of(self, state, reports, persistent_workers=False)
        return InlineExecutor(copy.deepcopy(self.work))

    def with_own_states(self, state: State) -> State:
        """Workers start from this process's iterable, which stays as it is, or else they persist."""
        state = state.copy()
        if not self.settings.num_workers and (cursor := self.work.first_cursor(state)):
            state.cursors = {0: cursor}
        return state

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        raise TypeError(f"A {type(self.dataset).__name__} does not tell where its samples come from.")

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        has_state = own_state.has_state(self.dataset)
        return {
            "data": state.fingerprint[""],
            "read by": "its own state_dict" if has_state else "replaying",
            "repeated reads (1 is none)": self._world_size if found.we_split(state) else 1,
            "resume": "on the same topology only" + ("" if has_state else "; replays the epoch"),
        }

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state = iteration.state
        if not iteration.restores_objects:
            state.cursors = self.with_own_states(state).cursors
        started = [self._start(iteration)]

        def own_steps(alone: Iteration) -> Generator[Step, None, None]:
            return self._own_steps(alone, started.pop() if started else self._start(alone))

        if not found.we_split(state):
            yield from in_step(iteration, own_steps, self.settings)
            return
        turns = started[0]
        is_verified = self._sharded is None and iteration.coordinator is not None
        yield from self._verified(iteration, turns) if is_verified else own_steps(iteration)
        length, samples = identity.count(self.dataset), sum(state.ends.values())
        if length not in (None, samples) and not state.last_change:
            iteration.reports.warn_once(
                f"The iterable's __len__ is wrong: it says {length}, and an epoch gave {samples} samples. "
                "All were delivered and nothing was skipped, but len(loader) is wrong too.",
                topic="wrong length",
            )

    def _start(self, iteration: Iteration) -> TurnBuffer:
        """Start all copies, and compare their first batches if that is yet to be done."""
        state, to_read = iteration.state, iteration.state.copy()
        _end_copies(state)
        counts = state.lane_counts()
        if found.are_copies(state):  # they are read beside the first
            counts = dict.fromkeys(counts, counts[0])
            to_read.ends = dict.fromkeys(counts, state.ends[0]) if 0 in state.ends else {}
        iteration.objects = Objects.TO_RESTORE if counts[0] == state.ends.get(0) else Objects.BETWEEN_EPOCHS
        require(not (found.is_undecided(state) and state.known), "it does not say how the iterable splits")
        may_share_out = self._world_size > 1 and found.we_split(state)
        turns = TurnBuffer(iteration.executor, to_read, counts, iteration.reports, {}, True, may_share_out)
        if found.is_undecided(state):
            signatures = [turns.get(lane, 0).signature for lane in range(state.lanes)]
            self._compare_ranks(iteration, signatures)
            self._compare_workers(iteration, signatures)
            turns.go_on_with(state.findings)
        return turns

    def _compare_workers(self, iteration: Iteration, signatures: list[str | None]) -> None:
        state = iteration.state
        state.findings.setdefault(found.DISTINCT_LANES, [1 if _are_equal(signatures) else state.lanes])
        if found.are_copies(state):
            _end_copies(state)
            iteration.reports.warn_once(
                "Every worker's copy of the iterable gives the same rows, so only the first worker's are delivered. "
                "Split it by torch.utils.data.get_worker_info() to use them all."
            )

    def _compare_ranks(self, iteration: Iteration, signatures: list[str | None]) -> None:
        state, coordinator = iteration.state, iteration.coordinator
        if found.WE_SPLIT in state.findings or coordinator is None:  # as in a peek
            state.findings.setdefault(found.WE_SPLIT, [1])
            return
        beginnings = list(
            coordinator.poll("beginning", {self._rank: _joined(signatures)}, "to begin its iterable").values()
        )
        if None in beginnings:
            raise ValueError(f"The ranks cannot compare the iterable's samples, which do not pickle. {SAY_IF_SHARDED}")
        state.findings[found.WE_SPLIT] = [int(_are_equal(beginnings))]
        if found.we_split(state):
            iteration.reports.warn_once(
                "The iterable begins alike on all ranks, so each reads all of it, keeps its own batches, and waits at "
                "each step to compare them. Pass sharded=False to spare that, or sharded=True if it splits itself."
            )
        else:
            iteration.reports.warn_once(
                "The iterable begins differently on the ranks, so we assume that it splits itself. If it does not, "
                "every row is delivered on every rank: seed it, and pass sharded=False. Pass sharded=True to confirm."
            )

    def _verified(self, iteration: Iteration, turns: TurnBuffer) -> Generator[Step, None, None]:
        """Each step, once all ranks are known to have read the same for it."""
        assert iteration.coordinator
        turns.signatures = []
        steps = self._own_steps(iteration, turns)
        for number in itertools.count(iteration.state.step):
            step = next(steps, None)
            own = {self._rank: _joined(turns.signatures) if step else "the end"}
            turns.signatures = []
            if not _are_equal(list(iteration.coordinator.poll(number, own, "to fetch its next batch").values())):
                raise ValueError(
                    f"The iterable began alike on all ranks, and differs at step {number}. No row has been left out. "
                    + SAY_IF_SHARDED
                )
            if step is None:
                return
            yield step

    def _own_steps(self, iteration: Iteration, turns: TurnBuffer) -> Generator[Step, None, None]:
        """They are worked out on a copy of the state, which runs ahead of what is delivered."""
        state, ahead = iteration.state, iteration.state.copy()
        ahead.position, position = state.known, state.position  # the steps in between are passed over
        rank, world_size = (self._rank, self._world_size) if found.we_split(state) else (0, 1)
        topology = Topology(1, state.turn_length, world_size, self.settings.batch_size)  # as one lane: ranks take turns

        def deliver() -> Generator[Step, None, None]:
            alone = Iteration(ahead, iteration.executor, iteration.reports)
            return Delivery(alone, turns, topology, rank, self.settings).steps(Ending.LOOKING)

        steps = deliver()
        cursors: dict[int, LaneCursor] = {}
        while True:
            copies = _copies_of_step(ahead, turns, topology.step_size) if found.are_copies(ahead) else []
            if copies is None:
                _part_ways(ahead, iteration.reports)
                steps = deliver()
            if (step := next(steps, None)) is None:
                break
            cursors |= step.cursors | turns.release(copies or [])
            ahead.position = ahead.known = ahead.position + step.advance
            if ahead.position > position:
                learned = Learned(dict(ahead.ends), dict(ahead.findings), ahead.last_change)
                yield structs.replace(step, cursors=cursors, learned=learned)
                cursors = {}

        if state.last_change == ahead.last_change:
            state.ends = state.ends | ahead.ends
        iteration.is_idle = turns.is_idle
        if self.settings.persistent_workers or not self.settings.num_workers:
            last = turns.last_cursors.items()
            iteration.next_cursors = {lane: LaneCursor(0, each.bookmark) for lane, each in last if each.bookmark}
        else:
            iteration.objects = Objects.BETWEEN_EPOCHS


def _joined(signatures: list[str | None]) -> str | None:
    return None if None in signatures else digest(signatures)


def _are_equal(signatures: list[str | None]) -> bool:
    return len(set(signatures)) == 1 and None not in signatures


def _end_copies(state: State) -> None:
    """Lanes that only repeat the first count as empty."""
    if found.are_copies(state):
        state.ends |= dict.fromkeys(range(1, state.lanes), 0)


def _copies_of_step(state: State, turns: TurnBuffer, step_size: int) -> list[Piece] | None:
    """What the other lanes have in place of the first one's next samples. None if that is not the same."""
    pieces = []
    for start in range(state.position, state.position + step_size, state.turn_length):
        if start == state.ends.get(0):
            break
        first, *others = (turns.get(lane, start) for lane in range(state.lanes))
        if not _are_equal([turn.signature for turn in (first, *others)]):
            return None
        pieces += [Piece(turn.lane, turn.start, turn.stop) for turn in others if turn.size]
        if first.size < state.turn_length:
            break
    return pieces


def _part_ways(state: State, reports: Reports) -> None:
    """From here on all lanes take turns, as if each had delivered as many samples as the first."""
    state.findings[found.PARTED], state.ends = [state.epoch], {}
    state.last_change = LastChange(state.position, shift=state.position - state.lanes * state.position)
    reports.warn_once("The workers' copies of the iterable no longer give the same rows, so all of them are delivered.")
