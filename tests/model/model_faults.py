"""The faults that the model has found and that are not yet mended.

Each excuses a few checks in the draws that its predicate picks, and has a small case that is expected to fail. When you
mend one, that case passes and so fails the suite. Then move the case to ``MENDED``, and delete the rest of its entry.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from model_cases import Branch, Case, Cluster, Program, Restart, Steps
from model_files import File, Source
from model_steps import (
    AddIndex,
    AddNoise,
    AddPrevious,
    FilterByIndex,
    GroupTexts,
    Interleave,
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


def single(source, chain=(), recipe=(), lanes=None):
    return Program((Branch(source),), steps=Steps(tuple(chain), tuple(recipe)), lanes=lanes)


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
    "the last step of several ranks": Case(single(SMALL), Cluster(world_size=2, batch_size=29)),
    "indices of a map": Case(single(SMALL, recipe=[AddIndex()])),
    "indices of a filter": Case(single(SMALL, recipe=[FilterByIndex()])),
    "batches on several lanes": Case(single(SMALL, chain=[AddPrevious(8)])),
    "batches under a shuffle": Case(single(SMALL, chain=[GroupTexts(8), Shuffle(0, 10)], lanes=1)),
    "the last tokens of each lane": Case(single(LARGE, recipe=[Tokenize(), Pack(16)])),
    "take on several lanes": Case(single(LARGE, recipe=[Shuffle(0, 10), Take(50)])),
    "skip on several lanes": Case(single(LARGE, recipe=[Shuffle(0, 10), Skip(50)])),
    "an interleave of uneven lanes": Case(
        Program((Branch(UNEVEN), Branch(replace(OTHER, files=(File(900, 1),)))), Interleave("first_exhausted"), lanes=2)
    ),
    "repeat(2) in a mixture": Case(
        Program((Branch(SMALL, Steps(recipe=(Repeat(2),))), Branch(OTHER)), Mix("samples", (1, 1), (None, 1)), lanes=1)
    ),
    "random numbers in a chain that datasets runs": Case(
        single(LARGE, chain=[AddNoise(), AddIndex(), Shuffle(0, 10)]), restarts=(Restart(0.3), Restart(0.6))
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
