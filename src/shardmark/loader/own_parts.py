"""Ranks that each have their own part of the data. Each reads all of its part, and they only keep in step."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.encoding import parse_state
from shardmark.checkpoint.state import Fingerprint, State
from shardmark.distributed.ranks import DataRank
from shardmark.errors import StateMismatchError, warn
from shardmark.loader.adapter import LoaderAdapter
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.origins import Origin, Tag
from shardmark.planning.change import NO_CHANGE, ChangeReport
from shardmark.runtime.adapter import Gather, Iteration, Settings, Step
from shardmark.runtime.jobs import Executor
from shardmark.runtime.notices import Reports
from shardmark.runtime.progress import Objects

OWN_PART = "own part"
"""A state's finding: the rank that saved it, the world size and the batch size."""

Steps = Callable[[Iteration], Generator[Step, None, None]]


def for_own_part(settings: Settings) -> Settings:
    """Those with which a rank reads its part: as the only rank, and with random numbers of its own."""
    collator = replace(settings.collator, seed=derive_seed(settings.function_seed, settings.rank.rank))
    return replace(settings, rank=DataRank(), collator=collator)


class OwnPartAdapter(LoaderAdapter):
    """``part`` is the adapter of this rank's stream or map-style data, which knows nothing of other ranks."""

    def __init__(self, part: LoaderAdapter, settings: Settings, is_endless: bool) -> None:
        super().__init__(part.dataset, replace(settings, batch_size=part.settings.batch_size))
        self._part = part
        self._is_endless = is_endless
        self._finding = [settings.rank.rank, settings.rank.world_size, part.settings.batch_size]
        self.work, self.origins = part.work, part.origins

    def fresh(self) -> State:
        state = self._part.fresh()
        state.findings[OWN_PART] = self._finding
        return state

    def accept(self, saved: Mapping[str, Any]) -> State:
        state = parse_state(saved)
        return self._part.accept(saved) if self._is_own(state) else self._at_step_of(state)

    def accept_changed(self, saved: Mapping[str, Any], gather: Gather) -> tuple[State, ChangeReport]:
        if not self._is_own(state := parse_state(saved)):
            return self._at_step_of(state), NO_CHANGE
        return self._marked(*self._part.accept_changed(saved, lambda value: [value]))

    def take_over(self, state: State, gather: Gather) -> tuple[State, ChangeReport]:
        return self._marked(*self._part.take_over(state, lambda value: [value]))

    def _marked(self, state: State, report: ChangeReport) -> tuple[State, ChangeReport]:
        state.findings = state.findings | {OWN_PART: self._finding}
        return state, report

    def _is_own(self, state: State) -> bool:
        return state.findings.get(OWN_PART, [])[:2] == self._finding[:2]

    def _at_step_of(self, other: State) -> State:
        """Of another rank's state only the step holds here, and this rank's part is replayed up to that."""
        state = self.fresh().at_start(other.epoch)
        if not other.position:
            return state
        if OWN_PART not in other.findings:
            warn(
                "The state was saved while the loader split each rank's part again, and so left rows out. The epoch "
                f"starts again, and its first {other.position:,} samples come twice."
            )
            return state
        require(len(other.findings[OWN_PART]) == len(self._finding), "it does not say whose part of the data it has")
        _, world_size, batch_size = other.findings[OWN_PART]
        if world_size != self.settings.rank.world_size:
            raise StateMismatchError(
                f"The state is of {world_size} ranks that each had their own part of the data, and there are now "
                f"{self.settings.rank.world_size}. Use as many, or a state from the start of an epoch."
            )
        is_in_step = batch_size == self.settings.batch_size and other.position <= other.step * batch_size
        if other.last_change or not is_in_step or (self._is_endless and other.position != other.step * batch_size):
            raise StateMismatchError(
                "The recipe or the batch size has changed, and each rank has its own part of the data. "
                "Give each rank the state that it has saved itself."
            )
        state.step, state.position = other.step, other.step * batch_size
        state.known = state.position if self._is_endless else 0
        return state

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        if self._is_endless:
            iteration = replace(iteration, coordinator=None)
        yield from in_step(iteration, self._part.steps, self.settings)

    def agreement(self, state: State) -> Fingerprint:
        return {"": [f"epoch {state.epoch}, step {state.step}", "sharded=True"]}

    def step_size(self, state: State) -> int:
        return self.settings.batch_size

    # The rest is up to the part.

    def prepare(self, state: State) -> None:
        self._part.prepare(state)

    def length(self, state: Callable[[], State]) -> int:
        return self._part.length(state)

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        return self._part.explain(state, steps) | {"ranks": f"{self.settings.rank.world_size}, each with its own data"}

    def provenance(self, tags: list[Tag]) -> list[list[Origin]]:
        return self._part.provenance(tags)

    def reshuffles(self) -> bool:
        return self._part.reshuffles()

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        return self._part.peek_executor(state, reports)

    def with_own_states(self, state: State) -> State:
        return self._part.with_own_states(state)

    def refreshed(self, state: State) -> State:
        return self._part.refreshed(state)


def in_step(iteration: Iteration, steps_of: Steps, settings: Settings) -> Generator[Step, None, None]:
    """A rank whose own part has run out begins it again, until all have run out."""
    alone = replace(iteration, coordinator=None)
    own_steps = steps_of(alone)
    repeats: Iterator[Step] | None = None
    first_step = iteration.state.step
    if iteration.coordinator is None:
        yield from own_steps
    for number in itertools.count(first_step) if iteration.coordinator else ():
        assert iteration.coordinator
        step = next(own_steps, None)
        own_size = {settings.rank.rank: step.samples if step else 0}
        sizes = list(iteration.coordinator.poll(number, own_size, "to fetch its next batch").values())
        if not any(sizes):
            break
        if not all(sizes):
            iteration.reports.warn_once(
                "The ranks' parts of the data differ in length, so the shorter ones begin again."
            )
        if step is None:
            repeats = repeats or _again_and_again(iteration, steps_of, first_step if number == first_step else 0)
            step = structs.replace(next(repeats), advance=0, cursors={}, learned=None)
        yield structs.replace(step, samples=sum(sizes), padding=settings.batch_size * sizes.count(0))

    iteration.last_cursors, iteration.next_cursors = alone.last_cursors, alone.next_cursors
    iteration.is_idle = alone.is_idle and repeats is None
    iteration.objects = alone.objects if repeats is None else Objects.TO_RESTORE


def _again_and_again(iteration: Iteration, steps_of: Steps, skipped: int) -> Iterator[Step]:
    """The epoch's steps without end, from number ``skipped`` on."""
    while True:
        iteration.executor.release(is_idle=False)
        steps = 0
        from_the_top = Iteration(iteration.state.at_start(iteration.state.epoch), iteration.executor, iteration.reports)
        for steps, step in enumerate(steps_of(from_the_top), 1):
            if steps > skipped:
                yield step
        if not steps:
            raise RuntimeError("This rank's part of the data is empty, and those of other ranks are not.")
        skipped = skipped % steps if skipped >= steps else 0
