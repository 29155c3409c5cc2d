"""The adapters of our own recipes: what they share, and the one for a dataset that is iterated alone."""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

import numpy as np

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import State
from shardmark.distributed.ranks import RankAndSize
from shardmark.errors import StateMismatchError
from shardmark.order.sequence import samples_before, walk
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.node import AnyNode
from shardmark.reports.memory import MemoryPlan
from shardmark.runtime.adapter import DatasetAdapter, Iteration, Settings, Step
from shardmark.runtime.length import Length
from shardmark.runtime.notices import Reports
from shardmark.runtime.recipe import Recipe
from shardmark.runtime.runs import RunBuffer
from shardmark.sources.by_progress import ByProgress
from shardmark.stages.file_order import FileOrder
from shardmark.stages.pack import ConcatPack
from shardmark.stages.reweighting import current_weights

_LONG_LANE_RUNS = 10  # shorter lanes differ by chance alone
_NOTABLE_TAIL = 0.1


class Definition(NamedTuple):
    """What a dataset holds. ``lanes`` and ``order`` are None unless the user has pinned them."""

    root: AnyNode
    lanes: int | None
    order: Literal[1, 2] | None
    length: Length | None


class RecipeAdapter(DatasetAdapter):
    def __init__(self, dataset: object, definition: Definition, settings: Settings) -> None:
        super().__init__(dataset, settings)
        root, self._lanes, self._order, self._length = definition
        self.work = self.recipe = Recipe(root, settings.seed, settings.collator.collate_block, bool(self._lanes))
        self.origins = self.recipe.origins

    def fresh(self) -> State:
        lanes = self._lanes or LANES_PER_RANK * self.settings.rank.world_size
        return self.recipe.fresh(lanes, self.settings.batch_size, self._order or 2)

    def adopt(self, saved: State, fresh: State) -> None:
        self.check_pins(saved)
        self.recipe.adopt(saved, fresh)

    def check_pins(self, saved: State) -> None:
        if self._lanes not in (None, saved.lanes):
            raise StateMismatchError(
                f"The state has {saved.lanes} lanes, and this dataset has lanes={self._lanes}. Leave lanes= out. "
                "They cannot change in mid-run, since each lane is at its own point in its own part of the data."
            )
        if self._order not in (None, saved.order):
            raise StateMismatchError(
                f"The state is in order {saved.order}, and this dataset has order={self._order}. Leave order= out."
            )

    def prepare(self, state: State) -> None:
        self.recipe.prepare(state)

    def count_samples(self, state: Callable[[], State]) -> int:
        """Of an epoch, on all ranks together."""
        if self._length is None:
            raise TypeError("A stream has no len(): its rows are not counted ahead. with_length() gives it one.")
        return self._length.of(self.recipe, state())

    def warn_at_start(self, state: State, lanes: list[int], reports: Reports) -> None:
        if message := MemoryPlan(self.recipe, state, lanes, max(1, self.settings.num_workers)).warning():
            reports.warn_once(message)
        for name, source in self.recipe.sources:
            if source.reader.files and not any(source.reader.sizes()):
                reports.warn_once(
                    f"{f'Source {name!r}' if name else 'The stream'} has only empty files, and so no rows."
                )
        for node in self.recipe.root.find(FileOrder):
            reports.warn_once(
                f"{node.cause} needs its input in one piece, so each worker of each rank runs the chain up to there, "
                "your functions included. Put that step first in the chain, or the costly ones after it."
            )

    def warn_at_end(self, state: State, reports: Reports) -> None:
        """Of what the plan could not prevent, or was not allowed to."""
        seq_len = max((node.packing.seq_len for node in self.recipe.root.find(ConcatPack)), default=0)
        dropped = state.count_dropped_tokens()
        tokens = dropped + state.position * seq_len
        if dropped > max(seq_len, tokens / 100):
            reports.warn_once(
                f"pack dropped {dropped:,} of about {tokens:,} tokens ({dropped / tokens:.1%}) in this epoch, at the "
                f'ends of {state.lanes} lanes. Use pack(..., remainder="pad"), or fewer lanes=.',
                topic="dropped tokens",
            )
        lengths = np.array(list(state.ends.values()))
        if self.recipe.root.find(ByProgress) and (typical := np.median(lengths)) >= _LONG_LANE_RUNS * state.run:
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
        super().__init__(None, definition, settings)
        rank, world_size, _ = settings.rank
        worker_id, num_workers = worker
        self._part = rank + world_size * worker_id
        self._parts = world_size * num_workers

    def fresh(self) -> State:
        state = super().fresh()
        state.fingerprint[""].append(f"iterated alone, as part {self._part} of {self._parts}")
        return state

    def adopt(self, saved: State, fresh: State) -> None:
        require(saved.run == 1 and saved.known == saved.position, "it does not count single samples")
        if current_weights(saved) != current_weights(fresh) and self._parts > 1:
            raise StateMismatchError("Only a StatefulDataLoader can change a mixture's weights in workers.")
        super().adopt(saved, fresh)

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state = iteration.state
        counts = samples_before(state.position, range(self._part, state.lanes, self._parts), 1, state.ends)
        runs = RunBuffer(iteration.executor, state, counts, iteration.reports, self.recipe.policies, collates=False)

        def look_for_end(lane: int, sample: int) -> None:
            if lane not in state.ends and not (run := runs.get(lane, sample)).size:
                state.end_lane(lane, sample, run.cursor.dropped_tokens)

        self.warn_at_start(state, list(counts), iteration.reports)
        for piece in walk(counts, 1, state.ends, look_for_end):
            run = runs.holding(piece)
            yield Step(run.payload[0], run.tags, 1, 1, 0, runs.release([piece]))
        iteration.last_cursors = runs.finish(counts)
        if counts:
            self.warn_at_end(state, iteration.reports)
