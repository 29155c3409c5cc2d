"""Draws cases. Each function takes a ``random.Random``. A value that is listed twice is drawn twice as often."""

import inspect
import itertools
import math
import random
from dataclasses import replace

import model_steps as steps
from datasets import interleave_datasets
from model_cases import Branch, Case, Cluster, Program, Restart, Steps
from model_files import FORMATS, MOST_ROWS, MOST_WORDS, File, Source

REAL_MEGABYTE = 1 << 20
STRATEGIES = ["first_exhausted", "all_exhausted"]
if "without_replacement" in inspect.getdoc(interleave_datasets):  # the oldest datasets lacks it
    STRATEGIES.append("all_exhausted_without_replacement")


def draw_numbered_case(number, really_large=False):
    """The same number gives the same case, until this file changes."""
    return draw_case(random.Random(number), really_large)


def quick_numbers(count):
    """The numbers of the first cases that should each take about a second."""
    return list(
        itertools.islice((number for number in itertools.count() if is_quick(draw_numbered_case(number))), count)
    )


def is_quick(case):
    return _effort(case) < 800


def _effort(case):
    """A rough measure of time. Without a process group, each rank reads all the data.

    It goes by the rows of an average source, or hardly any combination of sources would count as quick.
    """
    program = case.program
    sources = [branch.source for branch in program.branches]
    cost_of_a_row = 0.2 if case.megabyte == REAL_MEGABYTE else 1  # lowered sizes make many more pieces
    rows = cost_of_a_row * _count_rows(sources) + 10 * sum(len(source.files) for source in sources)
    passes = 2 ** len(program.find(steps.Repeat))
    clusters = [case.cluster, *(restart.cluster for restart in case.restarts)]
    return rows / len(sources) * passes * sum(cluster.world_size + cluster.workers for cluster in clusters)


def draw_case(rng, really_large):
    """With ``really_large``, the first source has over 64 MB, and no size of shardmark's is lowered."""
    has_large_data = really_large or rng.random() < 0.45
    lowers_sizes = not really_large and (has_large_data or rng.random() < 0.15)
    restarts = [draw_restart(rng) for _ in range(rng.choice([1, 1, 2, 3]))]
    program = draw_program(rng, has_large_data, really_large)
    if not lowers_sizes and not really_large and rng.random() < 0.7:
        program = _with_long_lanes(program, lanes=rng.choice([1, 2]))
    return Case(
        program=program,
        cluster=draw_cluster(rng),
        restarts=tuple(sorted(restarts, key=lambda restart: restart.after)),
        drop_last=rng.random() < 0.3,
        epoch=rng.choice([0, 0, 0, 1]),
        megabyte=1024 if lowers_sizes else REAL_MEGABYTE,
        seed=rng.choice([0, 1, 2**63 + 5]),
    )


def _with_long_lanes(program, lanes):
    """Stages save a cursor only after a block of up to 64 rows. A resume replays a shorter lane, and uses none."""
    branches = []
    for branch in program.branches:
        factor = math.ceil(300 * lanes / len(program.branches) / _count_rows([branch.source]))
        files = tuple(replace(file, rows=file.rows * factor) for file in branch.source.files)
        branches.append(replace(branch, source=replace(branch.source, files=files, group=50)))
    return replace(program, branches=tuple(branches), lanes=lanes)


def draw_cluster(rng):
    world_size = rng.choice([1, 1, 1, 1, 2, 2, 3])
    return Cluster(
        world_size=world_size,
        batch_size=rng.choice([1, 2, 3, 4, 8, 16]),
        workers=rng.choice([1, 2, 3]) if rng.random() < 0.15 else 0,
        has_group=world_size > 1 and rng.random() < 0.15,
    )


def draw_restart(rng):
    """Many come late in the epoch, when some lanes are dry."""
    anywhere = rng.random()
    late = 0.999 - 0.05 * rng.random() ** 4
    after = rng.choice([anywhere, anywhere, anywhere, late, late, rng.choice([0, 1])])
    return Restart(round(after, 3), draw_cluster(rng), saving_rank=rng.randrange(3))


# Files


def draw_source(rng, number, is_large, really_large):
    kind = rng.choice(["parquet", *FORMATS])
    files = [File(rng.choice([0, 1, 5, 10, 20, 50]), rng.choice([1, 4, 4, 12, 30])) for _ in range(_file_count(rng))]
    if not files[0].rows and (kind == "tar" or not any(file.rows for file in files)):
        files[0] = File(3)  # datasets takes the columns of tar files from the first one
    source = Source(number, kind, tuple(files), group=rng.choice([3, 10, 50, 1000]), filler=rng.choice([8, 32]))
    if is_large:
        source = _grown(source, rows=rng.choice([60, 60, 100, 100, 200, 1500]), nbytes=75 * 1024)
    if is_large and really_large:
        source = _grown(source, rows=rng.choice([2000, 20_000]), nbytes=75 * REAL_MEGABYTE)
    return source


def _file_count(rng):
    return rng.choice([1, 2, 2, 3, 3, 4, 5, 8, 17])


def _grown(source, rows, nbytes):
    """A source of the same shape, with about so many rows and so many random bytes."""
    factor = rows / sum(file.rows for file in source.files)
    files = [replace(file, rows=min(MOST_ROWS, math.ceil(file.rows * factor))) for file in source.files]
    words = sum(file.rows * (file.words + 1) / 2 for file in files)
    return replace(source, files=tuple(files), filler=max(1, round(nbytes / words)))


# Programs


def draw_program(rng, has_large_data, really_large):
    program = _draw_stages(rng, has_large_data, really_large)
    lanes = [None, None, None, 1, 2, 3, 4, 5]
    if program.combination and (program.is_endless or program.find(steps.Repeat)) and not really_large:
        lanes = [1, 2, 2, 3, 3, 4]  # many lanes that each go round a few rows many times would take most of the time
    return replace(program, lanes=rng.choice(lanes))


def _draw_stages(rng, has_large_data, really_large):
    shape = rng.choice(["single"] * 7 + ["concatenate", "interleave", "interleave", "mix", "mix", "mix"])
    sources = []
    for number in range(1, 2 if shape == "single" else rng.choice([3, 3, 4])):
        is_large = has_large_data and (number == 1 or rng.random() < 0.25)
        sources.append(draw_source(rng, number, is_large, really_large))

    if shape == "single":
        writer = StepWriter(rng, _count_rows(sources))
        return Program((Branch(sources[0]),), None, writer.write_main_steps())

    combination = draw_combination(rng, shape, len(sources))
    is_tokenized = shape == "mix" and combination.by == "tokens"
    writers = [StepWriter(rng, _count_rows([source])) for source in sources]
    branches = [
        Branch(source, writer.write_branch_steps(may_be_recipe=shape == "mix", tokenizes=is_tokenized))
        for source, writer in zip(sources, writers)
    ]
    program = Program(tuple(branches), combination)

    writer = StepWriter(rng, _count_rows(sources))
    writer.is_bare = False
    writer.is_recipe = shape == "mix"
    writer.is_tokenized = is_tokenized
    writer.in_file_order = shape == "concatenate" and all(each.in_file_order for each in writers)
    writer.may_slice = shape == "concatenate"
    writer.may_filter = not program.has_stopping_interleave
    return replace(program, steps=writer.write_main_steps())


def draw_combination(rng, shape, count):
    weights = tuple(rng.choice([1, 1, 2, 5]) for _ in range(count))
    if shape == "concatenate":
        return steps.Concatenate()
    if shape == "interleave":
        return steps.Interleave(rng.choice(STRATEGIES), rng.choice([None, weights]))
    passes = rng.choice([[1, 1, 2], [1, 1, 2], [None], [None, 1]])
    return steps.Mix(rng.choice(["samples", "tokens"]), weights, tuple(rng.choice(passes) for _ in range(count)))


def _count_rows(sources):
    return sum(file.rows for source in sources for file in source.files)


class StepWriter:
    """Draws steps one by one, and keeps to those after which the plain answer is still known.

    For example, which rows a recipe's ``take`` keeps after a shuffle is shardmark's choice. Only their number is
    known, so no filter may follow.
    """

    def __init__(self, rng, rows):
        self.rng = rng
        self.rows = rows
        self.chain, self.recipe = [], []
        self.is_bare = True  # whether the steps go directly onto a source
        self.is_recipe = False
        self.is_tokenized = False
        self.in_file_order = True
        self.may_slice = True
        self.may_filter = True
        self.has_source_columns = True  # which a function that makes new rows must have

    def write_branch_steps(self, may_be_recipe, tokenizes):
        """They keep the source's columns, so that branches fit together."""
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            self.is_recipe |= may_be_recipe and self.rng.random() < 0.5
            self._add(self.rng.choice(self._row_steps()))
        if self.rng.random() < 0.1:
            self._add(steps.Repeat(2))
        if tokenizes:
            self.is_recipe = True
            self._add(steps.Tokenize())
        return Steps(tuple(self.chain), tuple(self.recipe))

    def write_main_steps(self):
        self.is_recipe |= self.rng.random() < 0.35
        for _ in range(0 if self.is_tokenized else self.rng.choice([0, 1, 2, 3, 3, 4, 5])):
            choices = self._row_steps() + self._main_steps()
            used = {type(step) for step in self.chain + self.recipe} - {steps.Shuffle}
            self._add(self.rng.choice([step for step in choices if type(step) not in used]))
            self.is_recipe |= self.rng.random() < 0.15
        if self.is_tokenized or self.rng.random() < 0.35:
            self._write_token_steps()
        if self.rng.random() < 0.2:
            self._add(self._shuffle())
        if self.rng.random() < 0.2:
            self._add(steps.Repeat(self.rng.choice([2, None])))
        return Steps(tuple(self.chain), tuple(self.recipe))

    def _write_token_steps(self):
        self.is_recipe = True
        if not self.is_tokenized:
            self._add(steps.Tokenize())
        seq_len = self.rng.choice([8, 16, 64])
        endings = [
            steps.Pack(seq_len),
            steps.Pack(seq_len),
            steps.Pack(seq_len, remainder="pad"),
            steps.Pack(seq_len, "whole"),
            steps.BatchByLength(MOST_WORDS, window=self.rng.choice([7, 1000])),
            None,
        ]
        if ending := self.rng.choice(endings):
            self._add(ending)

    def _row_steps(self):
        rng = self.rng
        choices = [steps.Map(), steps.BatchedMap(self._batch_size()), self._shuffle(), self._shuffle()]
        if self.may_filter:
            kept, period = rng.choice([(1, 2), (9, 10), (1, 20), (50_000, 100_000)])
            choices += [steps.Filter(kept, period, batched=rng.random() < 0.3)] * 2
            if self.has_source_columns:
                choices.append(steps.SplitRows(self._batch_size()))
            if self.is_recipe:
                choices.append(steps.Apply(self._batch_size()))
            if self.in_file_order:
                choices.append(steps.FilterByIndex())
        if self.may_slice:
            choices.append(steps.Take(int(self.rows * rng.choice([0.1, 0.5, 0.9])) + 1))
            choices.append(steps.Skip(int(self.rows * rng.choice([0.02, 0.1, 0.5])) + 1))
            if self.is_recipe and self.has_source_columns:
                choices.append(steps.Split(int(self.rows * rng.choice([0.02, 0.3])) + 1, rng.choice(["train", "test"])))
        return choices

    def _main_steps(self):
        rng = self.rng
        choices = [steps.AddNoise(), steps.Repeat(2)]
        may_cast = self.is_recipe or (self.is_bare and not self.chain)  # datasets must know the features for that
        choices.append(steps.ChangeColumns(rng.choice(["rename", "remove", "select"] + ["cast"] * may_cast)))
        if self.in_file_order:
            choices += [steps.AddIndex(), steps.AddPrevious(self._batch_size())]
        if self.may_filter and self.has_source_columns:
            choices.append(steps.GroupTexts(self._batch_size()))
        return choices

    def _add(self, step):
        (self.recipe if self.is_recipe else self.chain).append(step)
        match step:
            case steps.Shuffle() | steps.Apply():
                self.in_file_order = False
            case steps.Split():
                self.in_file_order = self.may_filter = False
            case steps.Take() | steps.Skip() if self.is_recipe and not self.in_file_order:
                self.may_filter = False
            case steps.GroupTexts():
                self.in_file_order = self.may_slice = self.may_filter = False
            case steps.AddNoise() | steps.AddIndex() | steps.AddPrevious() | steps.ChangeColumns():
                self.has_source_columns = False

    def _shuffle(self):
        return steps.Shuffle(self.rng.randrange(3), self.rng.choice([2, 10, 10, 50, 1000]))

    def _batch_size(self):
        return self.rng.choice([3, 8, 20, 100])
