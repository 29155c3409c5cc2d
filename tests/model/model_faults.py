"""The faults that the model has found and that are not yet mended.

Each excuses a few checks in the draws that its predicate picks, and has a small case that is expected to fail. When you
mend one, that case passes and so fails the suite. Then move the case to ``MENDED``, and delete the rest of its entry.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import model_checks as checks
from model_cases import Branch, Case, Cluster, Program, Restart, Steps
from model_files import File, Source
from model_steps import (
    AddIndex,
    AddNoise,
    AddPrevious,
    FilterByIndex,
    GroupTexts,
    Interleave,
    Map,
    Mix,
    Pack,
    Repeat,
    Shuffle,
    Skip,
    Take,
    Tokenize,
)

SMALL = Source(1, "parquet", (File(20), File(30), File(10)))
OTHER = Source(2, "parquet", (File(20),))
LARGE = Source(1, "parquet", (File(40),) * 4, filler=200)
UNEVEN = Source(1, "jsonl.gz", (File(600, words=1), File(50, words=20)), filler=70)  # large, and alike in bytes

ROW_CHECKS = (
    checks.only_the_programs_rows_come,
    checks.no_row_is_lost,
    checks.an_epoch_has_the_rows_of_one_process,
    checks.an_epoch_has_the_tokens_of_one_process,
    checks.dropped_tokens_are_counted,
)
"""These fail if a stage keeps other rows than it should."""

BATCH_CHECKS = (checks.a_batched_function_gets_neighbours, checks.small_data_has_the_batches_of_datasets)


@dataclass(frozen=True)
class KnownFault:
    name: str
    reason: str
    excuses: tuple[Callable, ...]
    applies_to: Callable
    example: Case

    def shows_in(self, trial, failures):
        return bool(failures.keys() & self.excuses) and self.applies_to(trial)


KNOWN_FAULTS = []
MENDED = {
    "explain() of a shuffled mixture": Case(
        Program((Branch(SMALL), Branch(OTHER)), Mix("samples", (1, 1), (1, 1)), Steps(recipe=(Shuffle(0, 10),)))
    ),
}
"""The examples of former faults, by name."""


def known_fault(reason, excuses, example):
    """Register a predicate that picks the trials in which the fault can show. Its name is the fault's."""

    def register(predicate):
        KNOWN_FAULTS.append(KnownFault(predicate.__name__, reason, tuple(excuses), predicate, example))
        return predicate

    return register


def unexplained(trial, failures):
    """Those of the failures that no known fault accounts for."""
    excused = {check for fault in KNOWN_FAULTS if fault.applies_to(trial) for check in fault.excuses}
    return {check: message for check, message in failures.items() if check not in excused}


def single(source, chain=(), recipe=(), lanes=None):
    return Program((Branch(source),), steps=Steps(tuple(chain), tuple(recipe)), lanes=lanes)


def is_followed_by(program, earlier, later):
    """Whether some rows pass a step of the first kind, and then one of the second."""
    for path in program.paths():
        places = [place for place, step in enumerate(path) if isinstance(step, earlier)]
        if places and any(isinstance(step, later) for step in path[places[0] + 1 :]):
            return True
    return False


def has_large_source_or_generator(trial):
    """Neither is read as a whole by each process."""
    has_generator = any(branch.source.format == "generator" for branch in trial.program.branches)
    return has_generator or bool(trial.large_sources())


def leaves_file_order(trial, kind):
    """Whether a step of this kind gets its rows dealt to lanes, or mixed for a later shuffle."""
    return trial.lanes > 1 or is_followed_by(trial.program, kind, Shuffle)


@known_fault(
    "On several ranks, the last step is filled up with repeats until every batch is whole.",
    [checks.fewer_than_one_sample_a_rank_is_repeated],
    Case(single(SMALL), Cluster(world_size=2, batch_size=29)),
)
def the_last_step_is_filled_up(trial):
    return any(job.padding and job.cluster.batch_size > 1 for job in trial.broken) and not trial.case.drop_last


@known_fault(
    "A recipe's map(with_indices=True) counts rows in each lane, and not in file order.",
    [checks.indices_are_those_of_one_process],
    Case(single(SMALL, recipe=[AddIndex()])),
)
def a_recipes_map_gets_other_indices(trial):
    return bool(trial.program.find_in_recipes(AddIndex)) and leaves_file_order(trial, AddIndex)


@known_fault(
    "A recipe's filter(with_indices=True) counts rows in each lane, and so keeps other rows than in one process.",
    [*ROW_CHECKS, *BATCH_CHECKS, checks.indices_are_those_of_one_process, checks.lanes_do_not_decide_a_holdout],
    Case(single(SMALL, recipe=[FilterByIndex()])),
)
def a_recipes_filter_gets_other_indices(trial):
    return bool(trial.program.find_in_recipes(FilterByIndex)) and leaves_file_order(trial, FilterByIndex)


@known_fault(
    "Lanes take a batched function's rows from all over the data, or by stride.",
    BATCH_CHECKS,
    Case(single(SMALL, chain=[AddPrevious(8)])),
)
def lanes_decide_what_is_in_a_functions_batch(trial):
    return trial.lanes > 1


@known_fault(
    "A shuffle mixes the rows before an earlier batched function gets them, even in one lane.",
    [checks.a_batched_function_gets_neighbours],
    Case(single(SMALL, chain=[GroupTexts(8), Shuffle(0, 10)], lanes=1)),
)
def a_later_shuffle_mixes_a_functions_batch(trial):
    return is_followed_by(trial.program, AddPrevious | GroupTexts, Shuffle)


@known_fault(
    "Each lane drops its own last tokens, which add up to more than one sequence and 0.5%.",
    [checks.an_epoch_has_the_tokens_of_one_process],
    Case(single(LARGE, recipe=[Tokenize(), Pack(16)])),
)
def each_lane_drops_its_last_tokens(trial):
    """The loss is still under one sequence a lane in each pass."""
    packs = trial.program.find(Pack)
    if not packs or trial.program.is_endless:
        return False
    most = trial.lanes * packs[0].seq_len * trial.program.passes_after(packs[0])
    return trial.lanes > 1 and checks.count_lost(trial) < most


@known_fault(
    "On large data and generators, each lane applies its share of a recipe's take or skip that follows another stage.",
    [*ROW_CHECKS, *BATCH_CHECKS, checks.indices_are_those_of_one_process, checks.lanes_do_not_decide_a_holdout],
    Case(single(LARGE, recipe=[Shuffle(0, 10), Take(50)])),
)
def each_lane_takes_and_skips_for_itself(trial):
    if trial.lanes == 1 or not has_large_source_or_generator(trial):
        return False
    slices = trial.program.find_in_recipes(Take, Skip)
    for path in trial.program.paths():
        for place, step in enumerate(path):
            only_bounds_files = all(isinstance(earlier, Take | Skip | Map | AddNoise) for earlier in path[:place])
            if step in slices and not only_bounds_files:
                return True
    return False


@known_fault(
    "An interleave of large sources or generators stops in each lane by itself, so uneven lanes change its length.",
    [checks.an_epoch_has_the_rows_of_one_process],
    Case(
        Program((Branch(UNEVEN), Branch(replace(OTHER, files=(File(900, 1),)))), Interleave("first_exhausted"), lanes=2)
    ),
)
def an_interleave_stops_in_each_lane(trial):
    """With under 200 rows a lane it runs in one piece, and is right."""
    if not trial.program.has_stopping_interleave or trial.program.is_endless or trial.lanes == 1:
        return False
    return has_large_source_or_generator(trial) and len(trial.answer.allowed) >= 400


@known_fault(
    "A mixture starts a source with repeat(2) again and again, where it should retire it after two passes.",
    [checks.an_epoch_ends_if_its_program_does, *ROW_CHECKS],
    Case(
        Program((Branch(SMALL, Steps(recipe=(Repeat(2),))), Branch(OTHER)), Mix("samples", (1, 1), (None, 1)), lanes=1)
    ),
)
def a_repeat_in_a_mixture_never_ends(trial):
    program = trial.program
    if not isinstance(program.combination, Mix) or program.is_endless:
        return False
    return None in program.combination.max_passes


@known_fault(
    "Where datasets runs a chain, a random map below its shuffle runs in threads, and gives other numbers each time.",
    [checks.restarts_change_no_sample],
    Case(single(LARGE, chain=[AddNoise(), AddIndex(), Shuffle(0, 10)]), restarts=(Restart(0.3), Restart(0.6))),
)
def random_numbers_in_datasets_threads_do_not_resume(trial):
    """A chain is left to datasets if it shuffles, and has with_indices or a take or skip after that shuffle."""
    program = trial.program
    chain = program.steps.chain
    if AddNoise() not in chain or not any(isinstance(step, Shuffle) for step in chain[chain.index(AddNoise()) :]):
        return False
    has_indices = len(program.find(AddIndex, FilterByIndex)) > len(program.find_in_recipes(AddIndex, FilterByIndex))
    return has_indices or is_followed_by(program, Shuffle, Take | Skip)
