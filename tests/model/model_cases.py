"""A case is plain data: a program, and the clusters that run it one after another. Its ``repr`` is valid Python."""

import math
from dataclasses import dataclass

from model_files import Source
from model_steps import Interleave, Mix, Repeat, Step

from shardmark import StatefulIterableDataset


@dataclass(frozen=True)
class Steps:
    """The steps that are chained onto a stream of datasets, and then those that are added to it as a recipe."""

    chain: tuple[Step, ...] = ()
    recipe: tuple[Step, ...] = ()

    def __iter__(self):
        return iter(self.chain + self.recipe)


@dataclass(frozen=True)
class Branch:
    source: Source
    steps: Steps = Steps()

    @property
    def name(self):
        return f"source-{self.source.number}"


@dataclass(frozen=True)
class Program:
    """One branch, or several and their combination. ``steps`` come after that."""

    branches: tuple[Branch, ...]
    combination: Step | None = None
    steps: Steps = Steps()
    lanes: int | None = None

    def build(self, folder):
        """Make new objects, as a restarted job does."""
        branches = {
            each.name: self._add(each.steps, each.source.for_shardmark(folder, self.lanes)) for each in self.branches
        }
        if isinstance(self.combination, Mix):
            branches = {name: self._as_recipe(data) for name, data in branches.items()}
        data = self.combination.add_to(branches) if self.combination else branches[self.branches[0].name]
        data = self._add(self.steps, data)
        return self._as_recipe(data) if self.lanes else data

    def find(self, *kinds):
        """The steps of these classes, wherever they are."""
        steps = [step for branch in self.branches for step in branch.steps] + [self.combination, *self.steps]
        return [step for step in steps if isinstance(step, kinds)]

    def find_in_recipes(self, *kinds):
        """The same, without those that are chained onto a stream of datasets."""
        steps = [step for branch in self.branches for step in branch.steps.recipe] + list(self.steps.recipe)
        return [step for step in steps if isinstance(step, kinds)]

    def paths(self):
        """For each branch, the steps that its rows go through, in order."""
        combination = [self.combination] if self.combination else []
        return [[*branch.steps, *combination, *self.steps] for branch in self.branches]

    @property
    def is_endless(self):
        if isinstance(self.combination, Mix):
            for branch, max_passes in zip(self.branches, self.combination.max_passes):
                retires = max_passes or any(isinstance(step, Repeat) for step in branch.steps)
                if not retires:
                    return True
        return Repeat(None) in self.find(Repeat)

    @property
    def has_stopping_interleave(self):
        """Whether one branch decides when the others end."""
        return any(step.strategy in ("first_exhausted", "all_exhausted") for step in self.find(Interleave))

    def passes_after(self, step):
        """How often the output of a step is repeated, in a finite program."""
        path = self.paths()[0]
        return math.prod(later.times for later in path[path.index(step) :] if isinstance(later, Repeat))

    def _add(self, steps, data):
        for step in steps.chain:
            data = step.add_to(data)
        for step in steps.recipe:
            data = step.add_to(self._as_recipe(data))
        return data

    def _as_recipe(self, data):
        return data if isinstance(data, StatefulIterableDataset) else StatefulIterableDataset(data, lanes=self.lanes)


@dataclass(frozen=True)
class Cluster:
    world_size: int = 1
    batch_size: int = 4
    workers: int = 0
    has_group: bool = False  # whether the ranks are processes in a gloo group, or loaders that are told their rank

    @property
    def step_size(self):
        return self.world_size * self.batch_size


@dataclass(frozen=True)
class Restart:
    """The job stops, and another goes on from the state of one of its ranks."""

    after: float  # the share of the epoch's samples that is delivered by then, rounded down to a step
    cluster: Cluster = Cluster()  # of the new job
    saving_rank: int = 0  # modulo the old job's world size


@dataclass(frozen=True)
class Case:
    program: Program
    cluster: Cluster = Cluster()
    restarts: tuple[Restart, ...] = ()
    drop_last: bool = False
    epoch: int = 0
    seed: int = 0  # torch's in the first job; later ones have others, and take this from the state
    megabyte: int = 1024  # a source of over 64 of these is a large one
