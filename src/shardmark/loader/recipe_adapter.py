"""The adapters of our own recipes: what they share, and the one for a dataset that is iterated alone."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.encoding import parse_state
from shardmark.checkpoint.fingerprint import check_same_recipe
from shardmark.checkpoint.state import State
from shardmark.distributed.ranks import RankAndSize
from shardmark.errors import StateMismatchError
from shardmark.order.sequence import samples_before, walk
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.node import AnyNode
from shardmark.planning.planner import Cluster, is_unshuffled
from shardmark.planning.resuming import resume_strictly
from shardmark.reports.memory import MemoryPlan
from shardmark.runtime.adapter import DatasetAdapter, Iteration, Settings, Step
from shardmark.runtime.length import Length
from shardmark.runtime.notices import Reports
from shardmark.runtime.recipe import Recipe
from shardmark.runtime.turns import TurnBuffer

_LONG_LANE_TURNS = 10  # shorter lanes differ by chance alone
_NOTABLE_TAIL = 0.1


class Definition(NamedTuple):
    """What a dataset holds. ``lanes`` is None unless the user has pinned it."""

    root: AnyNode
    lanes: int | None
    length: Length | None


class RecipeAdapter(DatasetAdapter):
    """``workers`` is the number of another loader's workers that share the lanes of a rank."""

    def __init__(self, dataset: object, definition: Definition, settings: Settings, workers: int = 1) -> None:
        super().__init__(dataset, settings)
        root, self._lanes, self._length = definition
        self._processes = settings.rank.world_size * max(workers, settings.num_workers)
        cluster = Cluster(lanes_are_pinned=bool(self._lanes), has_one_process=self._processes == 1)
        self.work = self.recipe = Recipe(root, settings.function_seed, settings.collator.collate_block, cluster)
        self.origins = self.recipe.origins

    def fresh(self) -> State:
        lanes = LANES_PER_RANK * self.settings.rank.world_size
        if self._processes == 1 and not self._lanes and self.recipe.is_large_and_unshuffled:
            lanes = 1
        if self.settings.prefers_file_order and is_unshuffled(self.recipe.described.simplified()):
            lanes = 1
        return self.recipe.fresh(self._lanes or lanes, self.settings.batch_size, self.settings.seeds)

    def fresh_after(self, saved: State) -> State:
        """The same, but with the date of a saved state, and on its lanes unless the user has pinned others."""
        fresh = self.fresh()
        date = saved.plan.date or fresh.plan.date
        fresh.plan = msgspec.structs.replace(fresh.plan, lanes=self._lanes or saved.lanes, date=date)
        return fresh

    def accept(self, saved: Mapping[str, Any]) -> State:
        state = parse_state(saved)
        fresh = self.fresh_after(state)
        if fresh.lanes != state.lanes:
            raise StateMismatchError(
                f"The state has {state.lanes} lanes, and this loader has lanes={fresh.lanes}. Leave lanes= out."
            )
        self.adopt(state, fresh)
        with self.recipe.planning(state) as planner:
            return resume_strictly(state, fresh, planner)

    def prepare(self, state: State) -> None:
        self.recipe.prepare(state)

    def count_samples(self, state: Callable[[], State]) -> int:
        """Of an epoch, on all ranks together."""
        if self._length is None:
            raise TypeError("A stream has no len(): its rows are not counted ahead. with_length() gives it one.")
        return self._length.of(self.recipe, state())

    def warn_at_start(self, state: State, lanes: list[int], reports: Reports) -> None:
        memory = MemoryPlan(self.recipe, lanes, max(1, self.settings.num_workers))
        if message := memory.warning(is_resumed=state.position > 0):
            reports.warn_once(message)
        for name, source in self.recipe.sources:
            if source.reader.files and not any(source.reader.sizes()):
                reports.warn_once(
                    f"{f'Source {name!r}' if name else 'The stream'} has only empty files, and so no rows."
                )
        for _, node in self.recipe.root.nodes():
            if_repeated = node.warning_if_repeated(self._processes, self.recipe.root.endless)
            for message in filter(None, (node.warning_at_start(), if_repeated)):
                reports.warn_once(message)

    def warn_at_end(self, state: State, reports: Reports) -> None:
        """Of what the plan could not prevent, or was not allowed to."""
        for number, (_, node) in enumerate(self.recipe.root.nodes()):
            if message := node.warning_at_end(state):
                reports.warn_once(message, topic=f"stage {number} at the end")
        is_shuffled = any(use.plan.shuffling and use.source.has_sizes for use in self.recipe.uses)
        lengths = np.array(list(state.ends.values()))
        if is_shuffled and (typical := np.median(lengths)) >= _LONG_LANE_TURNS * state.turn_length:
            tail = np.maximum(0, lengths - typical).sum() / lengths.sum()
            if tail > _NOTABLE_TAIL:
                reports.warn_once(
                    f"The lanes had from {lengths.min():,} to {lengths.max():,} samples, so the last {tail:.0%} of the "
                    "epoch came from under half of them. Use more files or row groups, or fewer lanes=.",
                    topic="uneven lanes",
                )


class SampleAdapter(RecipeAdapter):
    """Each step is one sample, from the lanes of this rank and this worker of another loader. It talks to nobody."""

    def __init__(self, definition: Definition, settings: Settings, worker: RankAndSize) -> None:
        rank, world_size, _ = settings.rank
        worker_id, num_workers = worker
        super().__init__(None, definition, settings, num_workers)
        self._part = rank + world_size * worker_id
        self._parts = world_size * num_workers

    def fresh(self) -> State:
        state = super().fresh()
        state.fingerprint[""].append(f"iterated alone, as part {self._part} of {self._parts}")
        return state

    def adopt(self, saved: State, fresh: State) -> None:
        check_same_recipe(saved, fresh)
        require(saved.turn_length == 1 and saved.known == saved.position, "it does not count single samples")
        if saved.weights != fresh.weights and self._parts > 1:
            raise StateMismatchError("Only a StatefulDataLoader can change a mixture's weights in workers.")

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state = iteration.state
        counts = samples_before(
            state.position - state.shift, range(self._part, state.lanes, self._parts), 1, state.ends
        )
        turns = TurnBuffer(iteration.executor, state, counts, iteration.reports, self.recipe.policies, collates=False)

        def look_for_end(lane: int, sample: int) -> None:
            if lane not in state.ends and not (turn := turns.get(lane, sample)).size:
                state.end_lane(lane, sample, turn.cursor.dropped_tokens)

        self.warn_at_start(state, list(counts), iteration.reports)
        for piece in walk(counts, 1, state.ends, look_for_end):
            turn = turns.holding(piece)
            yield Step(turn.payload[0], turn.tags, 1, 1, 0, turns.release([piece]))
        iteration.last_cursors = turns.finish(counts)
        if counts:
            self.warn_at_end(state, iteration.reports)
