"""The adapter of our own recipes. It decides which lanes a rank reads, and warns where that will be slow."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from typing import Any

import msgspec

from shardmark.checkpoint.encoding import parse_state
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import DataError, StateMismatchError, warn
from shardmark.loader.adapter import SAY_IF_SHARDED, LoaderAdapter
from shardmark.loader.first_rows import pickers_of, sign_first_rows
from shardmark.loader.recipe_adapter import RecipeAdapter
from shardmark.order.sequence import PieceQueue, walk
from shardmark.order.topology import Topology, divisors
from shardmark.pipeline.forking import can_fork, copy_with_same_models
from shardmark.planning.change import ChangeReport, in_new_turns
from shardmark.planning.resuming import resume_changed
from shardmark.planning.shapes import may_give_other_rows
from shardmark.reports import explain
from shardmark.runtime.adapter import Gather, Iteration, Step
from shardmark.runtime.delivery import Delivery, Ending
from shardmark.runtime.handover import Receiver
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports
from shardmark.runtime.recipe import Recipe
from shardmark.runtime.turns import TurnBuffer
from shardmark.runtime.workers import WorkerPool

_NOTABLE_REPEATS = 1.25


class StreamAdapter(RecipeAdapter, LoaderAdapter):
    _copy_for_peek: Executor | None = None

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        """Functions run in a copy of this process, or one that remembers rows would take them for delivered."""
        if not self.recipe.root.runs_user_code():
            return super().peek_executor(state, reports)
        if not can_fork() and not self.settings.num_workers:
            return InlineExecutor(copy_with_same_models(self.work))
        context = self.settings.multiprocessing_context if self.settings.num_workers else get_context("fork")
        init = self.settings.worker_init_fn if self.settings.num_workers else None
        self._copy_for_peek = WorkerPool.of(
            self,
            state,
            reports,
            num_workers=1,
            prefetch_factor=1,
            persistent_workers=False,
            multiprocessing_context=context,
            worker_init_fn=init,
        )
        return self._copy_for_peek

    def length(self, state: Callable[[], State]) -> int:
        return self.count_steps(self.count_samples(state), self.settings.rank.world_size)

    def reshuffles(self) -> bool:
        return self.recipe.described.simplified().reshuffles()

    def has_own_data(self, state: State, gather: Gather) -> bool:
        """Ranks that have other files say so when they meet."""
        if not pickers_of(self.recipe.described):
            return False
        if self.settings.rank.group is None:
            warn(
                "Without a process group, the ranks cannot check that their filters and generators give the same rows, "
                f"and the loader splits the stream. {SAY_IF_SHARDED}"
            )
            return False
        self.prepare(state)
        for signatures in zip(*gather(sign_first_rows(self.recipe.described, self.recipe.seed))):
            if len(set(signatures) - {None}) > 1:
                raise ValueError(
                    f"A filter, a batched map or a generator gives other rows on each rank. {SAY_IF_SHARDED}"
                )
        return False

    def accept(self, saved: Mapping[str, Any]) -> State:
        try:
            return super().accept(saved)
        except StateMismatchError as error:
            if not self._could_change(saved):
                raise
            raise StateMismatchError(f"{error} To go on under this recipe, load it with strict=False.") from None

    def accept_changed(self, saved: Mapping[str, Any], gather: Gather) -> tuple[State, ChangeReport]:
        return self._go_on(parse_state(saved), partial(self._has_same_functions, gather))

    def take_over(self, state: State, gather: Gather) -> tuple[State, ChangeReport]:
        self._gather_cursors(state, gather)
        changed, report = self._go_on(state.copy(), partial(self._has_same_functions, gather))
        if _digest_of_change(changed) != _digest_of_change(state):
            self._require_all_cursors(state)

        batch_size = self.settings.batch_size
        if state.plan.batch_size != batch_size:
            report = ChangeReport((*report.changes, f"the batch size is now {batch_size}"), report.max_repeated_rows)
        if changed.plan.batch_size == batch_size:
            return changed, report
        if not changed.position:
            return self.fresh_after(state).at_start(state.epoch), report
        return in_new_turns(changed, changed.plan.with_batch_size(batch_size, changed.plan.turns_in_batch)), report

    def _require_all_cursors(self, state: State) -> None:
        """Without a group, ranks that read only their own lanes would each make another plan."""
        _, world_size, group = self.settings.rank
        if world_size > 1 and group is None and not _has_latest_cursors(state):
            raise ValueError(
                "This change needs the cursors of all ranks, and they share no process group. "
                "Call torch.distributed.init_process_group first."
            )

    def _go_on(self, state: State, has_same_functions: Callable[[State], bool]) -> tuple[State, ChangeReport]:
        with self.recipe.planning(state) as planner:
            return resume_changed(state, self.fresh_after(state), planner, has_same_functions)

    def _gather_cursors(self, state: State, gather: Gather) -> None:
        """So that all ranks have the same cursors, and none is behind."""
        rank, world_size, group = self.settings.rank
        if group is None:
            return
        own = {lane: cursor for lane, cursor in state.cursors.items() if lane % world_size == rank}
        news = gather([state.epoch, state.position, msgspec.json.encode(own).decode()])
        if len(places := sorted({(epoch, position) for epoch, position, _ in news})) > 1:
            raise RuntimeError(f"All ranks must call change() at the same step. Their epochs and samples are {places}.")
        state.cursors = {}
        for _, _, cursors in news:
            state.cursors |= msgspec.json.decode(cursors, type=dict[int, LaneCursor])

    def _has_same_functions(self, gather: Gather, state: State) -> bool:
        """The ranks of a group share the lanes out for this."""
        if not state.position or not may_give_other_rows(state.plan.tree):
            return True
        rank, world_size, group = self.settings.rank
        lanes = range(rank, state.lanes, world_size) if group else range(state.lanes)
        checker = Recipe(self.recipe.described, self.recipe.seed, None, self.recipe.cluster)
        return all(gather(checker.passes_checks(state, lanes)))

    def _could_change(self, saved: Mapping[str, Any]) -> bool:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return bool(self._go_on(parse_state(saved), lambda state: True)[1].changes)
        except StateMismatchError:
            return False

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        self.prepare(state)
        lanes = self._lanes_to_read(state, self._topology(state), has_peers=self.settings.rank.group is not None)
        return explain.stream(self.recipe, state, self.settings, lanes, steps)

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state, rank = iteration.state, self.settings.rank.rank
        topology, has_peers = self._topology(state), iteration.coordinator is not None
        all_counts = state.lane_counts()
        counts = {lane: all_counts[lane] for lane in self._lanes_to_read(state, topology, has_peers)}
        for message in self._warnings(state, topology, counts):
            iteration.reports.warn_once(message)
        self.warn_at_start(state, list(counts), iteration.reports)

        iteration.owned_lanes = [lane for lane in counts if topology.owner(lane) == rank]
        batches_are_turns = (
            self.settings.batch_size == state.turn_length and (state.position - state.shift) % state.turn_length == 0
        )
        collates = batches_are_turns and iteration.executor is not self._copy_for_peek
        has_last_step = not self.recipe.described.endless
        may_share_out = topology.world_size > 1 and (has_last_step or not topology.divides)
        policies, turns_in_batch = self.recipe.policies, self.settings.batch_size // state.turn_length
        turns = TurnBuffer(
            iteration.executor, state, counts, iteration.reports, policies, collates, may_share_out, turns_in_batch
        )
        with closing(Receiver(state, self.work, policies, iteration.reports)) as receiver:
            steps = Delivery(iteration, turns, topology, rank, self.settings, receiver).steps(self._ending(has_peers))
            yield from self._length.checked(steps, self.recipe, state, iteration.reports) if self._length else steps

        faults = (totals.faults for cursor in iteration.last_cursors.values() for totals in cursor.totals.values())
        if not any(state.ends.values()) and any(faults) and not state.last_change:  # which numbers the samples anew
            raise DataError("Everything in the data was bad and skipped. The log names each fault.")
        self.warn_at_end(state, iteration.reports)

    def _topology(self, state: State) -> Topology:
        _, world_size, group = self.settings.rank
        position = state.position - state.shift
        return Topology(
            state.lanes, state.turn_length, world_size, self.settings.batch_size, position, group is not None
        )

    def _ending(self, has_peers: bool) -> Ending:
        if self.recipe.described.endless:
            return Ending.NEVER
        return Ending.VOTING if has_peers else Ending.LOOKING

    def _lanes_to_read(self, state: State, topology: Topology, has_peers: bool) -> list[int]:
        if self._ending(has_peers) is Ending.LOOKING:
            return list(range(state.lanes))
        if has_peers or not topology.hands_over:
            return topology.lanes_of(self.settings.rank.rank)
        # A peek reads for itself what it would have been handed.
        step = PieceQueue(walk(state.lane_counts(), state.turn_length, {}, lambda lane, round_number: None)).take(
            topology.step_size
        )
        return sorted({piece.lane for piece in topology.batches(step, {})[self.settings.rank.rank]})

    def _warnings(self, state: State, topology: Topology, counts: dict[int, int]) -> Iterator[str]:
        """``counts`` has the lanes that this rank reads."""
        _, world_size, group = self.settings.rank
        if world_size > 1 and not self.recipe.described.endless and group is None:
            yield (
                f"Without a process group, each of the {world_size} ranks reads all of a finite stream, to end it in "
                "step. Call torch.distributed.init_process_group first, or use repeat(None)."
            )
        elif group is None and len(counts) * world_size > _NOTABLE_REPEATS * state.lanes:
            yield _repeated_reads(topology, len(counts))
        if self.settings.num_workers > len(counts):
            yield (
                f"This rank has {len(counts)} lanes, so of its {self.settings.num_workers} workers some idle. "
                "Raise lanes=. A saved run goes on with more lanes under load_state_dict(state, strict=False)."
            )
        live = [lane for lane, count in counts.items() if count > state.turn_length and count != state.ends.get(lane)]
        if any(lane not in state.cursors for lane in live):
            yield (
                "Some lanes have no cursor at or before the position, and are replayed from the start of the epoch. "
                "That is exact, but slow. A checkpoint nearer by, or merge_states over all ranks' states, avoids it."
            )
        for name, source, *_ in self.recipe.uses:
            if state.position and source.reader.access() == "replaying":
                yield (
                    f"{f'Source {name!r}' if name else 'The stream'} is read through datasets, so a resume replays "
                    "its current shards. Most formats seek unless they are compressed; see explain()."
                )


def _digest_of_change(state: State) -> str:
    return state.last_change.digest if state.last_change else ""


def _has_latest_cursors(state: State) -> bool:
    """Whether each lane's cursor lies after its last whole turn."""
    cursors = {lane: cursor.count for lane, cursor in state.cursors.items()}
    return all(count - cursors.get(lane, 0) < state.turn_length for lane, count in state.lane_counts().items())


def _repeated_reads(topology: Topology, lanes_read: int) -> str:
    lanes, turn_length, world_size = topology.lanes, topology.turn_length, topology.world_size
    nearest = min(divisors(lanes), key=lambda size: (abs(size - world_size), size))
    return (
        f"{world_size} ranks with batch_size={topology.batch_size} do not divide {lanes} lanes with turns of "
        f"{turn_length}, so the data is read {lanes_read * world_size / lanes:.3g} times over. The order is kept. To "
        f"read it once, call torch.distributed.init_process_group first, or use {nearest} ranks "
        f"with batch_size={max(1, round(topology.batch_size / turn_length)) * turn_length}."
    )
