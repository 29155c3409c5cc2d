"""The adapters of our own recipes: what they share, and the one for a dataset that is iterated alone."""

from collections.abc import Generator

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import State
from shardmark.distributed.ranks import RankAndSize
from shardmark.errors import StateMismatchError
from shardmark.order.sequence import samples_before, walk
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.node import AnyNode
from shardmark.runtime.adapter import DatasetAdapter, Iteration, Settings, Step
from shardmark.runtime.recipe import Recipe
from shardmark.runtime.runs import RunBuffer
from shardmark.stages.reweighting import current_weights


class RecipeAdapter(DatasetAdapter):
    """``lanes`` is None unless the user has pinned them."""

    def __init__(self, dataset: object, root: AnyNode, lanes: int | None, settings: Settings) -> None:
        super().__init__(dataset, settings)
        self.work = self.recipe = Recipe(root, settings.seed, settings.collator.collate_block)
        self.origins = self.recipe.origins
        self._lanes = lanes

    def fresh(self) -> State:
        lanes = self._lanes or LANES_PER_RANK * self.settings.rank.world_size
        return self.recipe.fresh(lanes, self.settings.batch_size)

    def adopt(self, saved: State, fresh: State) -> None:
        if self._lanes not in (None, saved.lanes):
            raise StateMismatchError(
                f"The state has {saved.lanes} lanes, and this dataset has lanes={self._lanes}. Leave lanes= out."
            )
        self.recipe.adopt(saved, fresh)

    def prepare(self, state: State) -> None:
        self.recipe.prepare(state)


class SampleAdapter(RecipeAdapter):
    """Each step is one sample, from the lanes of this rank and this worker of another loader. It talks to nobody."""

    def __init__(self, root: AnyNode, lanes: int | None, settings: Settings, worker: RankAndSize) -> None:
        super().__init__(None, root, lanes, settings)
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
            if lane not in state.ends and not runs.get(lane, sample).size:
                state.ends[lane] = sample

        for piece in walk(counts, 1, state.ends, look_for_end):
            run = runs.holding(piece)
            yield Step(run.payload[0], run.tags, 1, 1, 0, runs.release([piece]))
        iteration.last_cursors = runs.finish(counts)
