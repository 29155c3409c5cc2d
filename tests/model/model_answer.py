"""What a program means, from plain datasets in one process and plain Python. Nothing here runs shardmark."""

from dataclasses import dataclass, replace

from model_cases import Steps
from model_steps import (
    AddPrevious,
    Apply,
    Concatenate,
    Filter,
    FilterByIndex,
    GroupTexts,
    Interleave,
    Mix,
    Repeat,
    Shuffle,
    Skip,
    Split,
    SplitRows,
    Take,
)


class NoAnswer(Exception):
    """The case has no meaning to compare with, as when it repeats an empty stream for ever."""


@dataclass(frozen=True)
class Answer:
    """Most programs have one right set of rows. The others leave shardmark a choice, within these bounds."""

    required: list  # the rows that must come
    allowed: list  # the rows that may come
    may_repeat: bool  # whether a row may come more often than it is in ``allowed``
    count: tuple[float, float] | None  # the least and the most rows, unless it is endless

    @property
    def is_exact(self):
        return self.required is self.allowed


def plain_answer(program, folder):
    if isinstance(program.combination, Interleave) and _shuffles_files_below_indices(program):
        raise NoAnswer("Which rows may come depends on how datasets permutes the files.")
    if any(map(_splits_repeated_rows, program.paths())):
        raise NoAnswer("Both parts of the split would hold the same rows, so it is refused.")
    if program.combination or program.is_endless:
        branch_rows = [len(list(_plain_branch(branch, folder))) for branch in program.branches]
        if not all(branch_rows):
            raise NoAnswer("A branch has no rows.")
    if program.is_endless:
        allowed = plain_rows(_widest(program), folder)
        if not allowed:
            raise NoAnswer("An endless program has no rows.")
        return Answer([], allowed, may_repeat=True, count=None)

    rows = plain_rows(program, folder)
    if program.has_stopping_interleave:
        allowed = plain_rows(_widest(program), folder)
        restarts = program.combination.strategy == "all_exhausted"
        return Answer(list(allowed) if restarts else [], allowed, restarts, _interleaved(program, branch_rows, rows))
    if open_slices(program):
        allowed = plain_rows(_widest(program), folder)
        count = (0, len(allowed)) if _count_depends_on_our_choice(program) else (len(rows), len(rows))
        return Answer([], allowed, may_repeat=False, count=count)
    return Answer(rows, rows, may_repeat=False, count=(len(rows), len(rows)))


def plain_rows(program, folder):
    branches = {branch.name: _plain_branch(branch, folder) for branch in program.branches}
    combination = program.combination
    stream = combination.add_plainly(branches) if combination else branches[program.branches[0].name]
    return list(_add_plainly(program.steps, stream))


def open_slices(program):
    """Each ``take`` and ``skip`` of a recipe that follows a change of order. Which rows they keep is our choice."""
    in_recipes = program.find_in_recipes(Take, Skip, Split)
    found = []
    for path in program.paths():
        for place, step in enumerate(path):
            is_slice = any(step is each for each in in_recipes)
            if is_slice and any(isinstance(each, Shuffle | Apply | Split) for each in path[: place + 1]):
                found.append(step)
    return found


def input_of_batches(program, folder):
    """The rows that ``AddPrevious`` or ``GroupTexts`` is given, if they come in file order."""
    step = program.find(AddPrevious, GroupTexts)[0]
    if program.combination not in (None, Concatenate()) or _shuffles_files_below_indices(program):
        return None
    is_shuffled_by_datasets = any(isinstance(each, Shuffle) for each in program.steps.chain)
    has_sliced_branch = any(isinstance(each, Take | Skip) for branch in program.branches for each in branch.steps)
    if program.combination and has_sliced_branch and is_shuffled_by_datasets:
        return None  # datasets permutes the files inside a concatenation, so the slice keeps other rows
    earlier = [each for path in program.paths() for each in path[: path.index(step)]]
    if any(isinstance(each, Shuffle | Apply | Split) for each in earlier):
        return None
    steps = list(program.steps)
    return plain_rows(replace(program, steps=Steps(tuple(steps[: steps.index(step)]))), folder)


def _splits_repeated_rows(path):
    places = [place for place, step in enumerate(path) if isinstance(step, Split)]
    return bool(places) and any(map(_repeats_rows, path[: places[-1]]))


def _repeats_rows(step):
    if isinstance(step, Mix):
        return any(passes != 1 for passes in step.max_passes)
    if isinstance(step, Interleave):
        return step.strategy == "all_exhausted"
    return isinstance(step, Repeat) and step.times != 1


def _count_depends_on_our_choice(program):
    """A branch keeps rows of our choice, and a step after the combination makes more or fewer by what they hold."""
    slices = open_slices(program)
    is_in_branch = any(step is each for branch in program.branches for step in branch.steps for each in slices)
    return is_in_branch and any(isinstance(step, Filter | SplitRows | Apply) for step in program.steps)


def _shuffles_files_below_indices(program):
    """A shuffle of datasets permutes the files first, so a filter by index below it keeps other rows than without."""
    in_chain = len(program.find(FilterByIndex)) > len(program.find_in_recipes(FilterByIndex))
    return in_chain and any(isinstance(step, Shuffle) for step in program.steps.chain)


def _plain_branch(branch, folder):
    return _add_plainly(branch.steps, branch.source.stream(folder))


def _add_plainly(steps, stream):
    for step in steps.chain:
        stream = step.add_plainly(stream)
    for step in steps.recipe:
        # datasets' shuffle also permutes the files below it, and so changes indices. A recipe's count in file order.
        if not isinstance(step, Shuffle):
            stream = step.add_plainly(stream)
    return stream


def _widest(program):
    """The program without its choices and without an endless repeat. It gives every row that the original may give."""
    slices = open_slices(program)

    def is_kept(step):
        return step != Repeat(None) and not any(step is each for each in slices)

    def widen(steps):
        return Steps(tuple(filter(is_kept, steps.chain)), tuple(filter(is_kept, steps.recipe)))

    branches = tuple(replace(branch, steps=widen(branch.steps)) for branch in program.branches)
    combination = program.combination
    if isinstance(combination, Interleave):
        # No concatenation will do: if datasets shuffles one, a ``take`` inside it keeps other rows.
        once = (1,) * len(branches)
        combination = Mix("samples", weights=once, max_passes=once)
    return replace(program, branches=branches, combination=combination, steps=widen(program.steps))


def _interleaved(program, branch_rows, rows):
    """Our draws are not datasets' own. So the count may be datasets', or that of perfectly even draws, or between.

    To that come 2%, and two turns of the rarest branch.
    """
    interleave = program.combination
    weights = interleave.weights or [1] * len(branch_rows)
    lifetimes = [count * sum(weights) / weight for count, weight in zip(branch_rows, weights)]
    passes = program.passes_after(interleave)
    even = passes * (min(lifetimes) if interleave.strategy == "first_exhausted" else max(lifetimes))
    slack = 0.02 * even + 2 * passes * sum(weights) / min(weights)
    return min(even, len(rows)) - slack, max(even, len(rows)) + slack
