"""The promises, as checks on a trial. Each is narrow, so that a known fault need excuse only one or two."""

import json
import operator
from collections import Counter
from itertools import pairwise

from model_answer import input_of_batches, open_slices
from model_files import EOS, PAD, file_of, row_of, tokens_of
from model_jobs import as_samples, explanation
from model_steps import AddIndex, AddPrevious, Apply, BatchByLength, GroupTexts, Interleave, Pack, Shuffle

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def require(condition, message):
    if not condition:
        raise AssertionError(message)


def failures(trial):
    """The message of each check that fails."""
    messages = {}
    for function in CHECKS:
        try:
            function(trial)
        except AssertionError as error:
            messages[function] = str(error)
    return messages


def describe(messages):
    return "\n".join(f"{function.__name__}: {message}" for function, message in messages.items())


# The program keeps its meaning.


@check
def only_the_programs_rows_come(trial):
    """They have the right values, and none comes too often."""
    given, allowed = contents(trial, delivered(trial)), contents(trial, trial.answer.allowed)
    extra = Counter(given.keys() - allowed.keys()) if trial.answer.may_repeat else given - allowed
    require(not extra, f"{extra.total()} of {given.total()} are wrong or come too often, such as {_first(extra)}")


@check
def indices_are_those_of_one_process(trial):
    if trial.program.find(AddIndex) and not trial.program.find(Pack):
        right = {(row["id"], row.get("index")) for row in trial.answer.allowed}
        rows = delivered(trial)
        wrong = [row for row in rows if (row["id"], row.get("index")) not in right]
        require(not wrong, f"{len(wrong)} of {len(rows)} rows have another index")


@check
def a_batched_function_gets_neighbours(trial):
    """Any file may follow the end of another, since a shuffle above the function permutes the files."""
    if not trial.program.find(AddPrevious, GroupTexts) or trial.program.find(Pack):
        return
    rows = input_of_batches(trial.program, trial.folder)
    if rows is None:
        return
    ids = [row["id"] for row in rows]
    neighbours = set(pairwise(ids))
    file_ends = {first for first, second in pairwise([*ids, 0]) if file_of(first) != file_of(second) or second < first}
    joins = [pair for row in delivered(trial) for pair in _joins(row) if pair[0] != pair[1]]
    strangers = [pair for pair in joins if pair not in neighbours and pair[0] not in file_ends]
    require(not strangers, f"{len(strangers)} of {len(joins)} joins are not of neighbours, such as {_first(strangers)}")


@check
def small_data_has_the_batches_of_datasets(trial):
    program = trial.program
    if not program.find(AddPrevious, GroupTexts) or program.find(Pack, Shuffle) or trial.large_sources():
        return
    if trial.answer.is_exact and input_of_batches(program, trial.folder) is not None:
        given = Counter(_frozen(row, without=["noise", "index"]) for row in delivered(trial))
        wrong = given - Counter(_frozen(row, without=["noise", "index"]) for row in trial.answer.required)
        require(not wrong, f"{wrong.total()} of {given.total()} rows come from other batches")


@check
def an_unshuffled_stream_is_in_file_order(trial):
    """That holds for small files on any cluster, and for any data that starts in one process."""
    program = trial.program
    has_generator = any(branch.source.format == "generator" for branch in program.branches)
    is_promised = trial.lanes == 1 or (trial.is_in_one_process and not program.lanes)
    is_promised |= not has_generator and not trial.large_sources()
    keeps_order = not program.find(Apply, Pack, BatchByLength, Interleave)
    if is_promised and trial.is_unshuffled and keeps_order and trial.answer.is_exact:
        given, expected = ([tokens_in(row) for row in rows] for rows in (delivered(trial), trial.answer.required))
        require(given == expected, f"{sum(map(operator.ne, given, expected))} of {len(given)} rows are out of place")


@check
def lanes_do_not_decide_a_holdout(trial):
    """After a recipe's shuffle, datasets cannot say which rows ``take`` keeps. A single lane can."""
    if open_slices(trial.program) and not trial.program.is_endless and not trial.program.find(Pack):
        given = contents(trial, delivered(trial))
        other = given - contents(trial, rows_in(trial, trial.on_one_lane().samples()))
        require(not other, f"{other.total()} of {given.total()} rows are not among those that one lane gives")


@check
def tokens_are_arranged_as_asked(trial):
    for sample in trial.unbroken.samples():
        for step in trial.program.find(BatchByLength):
            slots = sum(map(len, sample["input_ids"]))
            require(slots <= step.max_tokens, f"a batch has {slots} tokens")
        for step in trial.program.find(Pack):
            tokens = sample["input_ids"]
            require(len(tokens) == step.seq_len, f"a sequence has {len(tokens)} tokens")
            require(PAD not in tokens or not step.drops_tokens, f"a sequence is padded: {tokens}")
            if step.mode == "concat" and not trial.program.find(GroupTexts):
                breaks = [pair for pair in pairwise(tokens) if min(pair) > EOS and pair[1] != pair[0] + 1]
                require(not breaks, f"a document is broken at {_first(breaks)}")
    for step in trial.program.find(Pack):
        if step.mode == "whole" and not trial.program.find(GroupTexts):
            _require_whole_documents(trial, step.seq_len)


# Every row comes once in a finite epoch.


@check
def an_epoch_ends_if_its_program_does(trial):
    count = len(trial.unbroken.samples())
    if trial.program.is_endless:
        require(not trial.unbroken.has_ended, f"an endless program ends after {count} samples")
    else:
        require(trial.unbroken.has_ended, f"a finite program goes on after {count} samples")


@check
def no_row_is_lost(trial):
    """What ``pack`` may drop has two checks of its own."""
    if not _dropping_pack(trial):
        required = contents(trial, trial.answer.required)
        lost = required - contents(trial, delivered(trial))
        require(not lost, f"{lost.total()} of {required.total()} never come, such as {_first(lost)}")


@check
def only_the_last_step_is_short(trial):
    for job in [trial.unbroken, *trial.broken]:
        steps = [len(rank.batches) for rank in job.ranks]
        require(len(set(steps)) == 1, f"the ranks take {steps} steps")
        for rank in job.ranks:
            sizes = [len(batch) for batch in rank.batches]
            full = sizes if job.drop_last else sizes[:-1]
            require(set(full) <= {job.cluster.batch_size}, f"batches have {sorted(set(full))} samples")
            require(all(0 < size <= job.cluster.batch_size for size in sizes), f"the last batch has {sizes[-1:]}")


@check
def fewer_than_one_sample_a_rank_is_repeated(trial):
    for job in [trial.unbroken, *trial.broken]:
        most = 0 if job.drop_last else job.cluster.world_size - 1
        require(job.padding <= most, f"{job.padding} samples are repeated on {job.cluster.world_size} ranks")


# A resume is exact.


@check
def restarts_change_no_sample(trial):
    order, position = trial.unbroken.samples(), 0
    for number, job in enumerate(trial.broken):
        for step in job.steps():
            expected = order[position : position + len(step)]
            if job.cluster.world_size > 1:  # any rank may get any samples of a step
                step, expected = sorted(step, key=_text), sorted(expected, key=_text)
            require(step == expected, f"in job {number}, the step at sample {position} of {len(order)} differs")
            position += len(step)
    last = trial.broken[-1]
    may_be_left = last.cluster.step_size - 1 if last.drop_last or not trial.unbroken.has_ended else 0
    require(len(order) - position <= may_be_left, f"the jobs end after {position} of {len(order)} samples")


# The cluster does not decide what is learned.


@check
def an_epoch_has_the_rows_of_one_process(trial):
    if trial.answer.count and not trial.program.find(Pack, GroupTexts):
        count, (least, most) = len(delivered(trial)), trial.answer.count
        require(least <= count <= most, f"it has {count} rows, and should have {least:.0f} to {most:.0f}")


@check
def an_epoch_has_the_tokens_of_one_process(trial):
    """It may lack 0.5%, or one sequence in each pass."""
    if pack := _dropping_pack(trial):
        required = contents(trial, trial.answer.required)
        lost = count_lost(trial)
        most = max(0.005 * required.total(), pack.seq_len * trial.program.passes_after(pack))
        require(lost <= most, f"{lost} of {required.total()} tokens are dropped, in sequences of {pack.seq_len}")


@check
def dropped_tokens_are_counted(trial):
    if not _dropping_pack(trial) or not trial.answer.is_exact or trial.program.find(GroupTexts):
        return
    tokens = sum(len(row["input_ids"]) for row in trial.answer.required)
    dropped = tokens - sum(len(sample["input_ids"]) for sample in trial.unbroken.samples())
    for job in [trial.unbroken] if trial.case.drop_last else [trial.unbroken, trial.broken[-1]]:
        counts = [rank.stats["dropped_tokens"] for rank in job.ranks]
        require(set(counts) == {dropped}, f"{dropped} tokens are dropped, and the ranks count {counts}")


# Every program can be explained.


@check
def explain_gives_the_lanes(trial):
    """They are pinned or 8 a rank, unless a single process reads large data in file order."""
    may_be_one = trial.is_unshuffled and trial.is_in_one_process and trial.large_sources() and not trial.program.lanes
    allowed = {trial.program.lanes or 8 * trial.case.cluster.world_size, *[1] * bool(may_be_one)}
    require(trial.lanes in allowed, f"the run has {trial.lanes} lanes")
    try:
        text = explanation(trial.program, trial.folder, trial.case.cluster)
    except Exception as error:
        raise AssertionError(f"explain() raises {error!r}") from error
    require(f"lanes: {trial.lanes}" in text.splitlines(), f"it does not have {trial.lanes} lanes:\n{text}")


# From samples to what is compared


def delivered(trial):
    return rows_in(trial, trial.unbroken.samples())


def count_lost(trial):
    return (contents(trial, trial.answer.required) - contents(trial, delivered(trial))).total()


def rows_in(trial, samples):
    """The samples themselves, unless each is a padded batch of rows."""
    if not trial.program.find(BatchByLength):
        return samples
    rows = [row for batch in samples for row in as_samples(batch)]
    for row in rows:
        mask = row.pop("attention_mask")
        row["input_ids"] = [token for token, is_real in zip(row["input_ids"], mask, strict=True) if is_real]
    return rows


def contents(trial, rows):
    """Count the rows, or their tokens where the program joins rows. Some columns have checks of their own."""
    if trial.program.find(GroupTexts):  # the number of rows, and so of EOS tokens, depends on the batches
        return Counter(token for row in rows for token in tokens_in(row) if token not in (PAD, EOS))
    if trial.program.find(Pack):
        return Counter(token for row in rows for token in tokens_in(row) if token != PAD)
    return Counter(_frozen(row, without=["noise", "index", "previous"]) for row in rows)


def tokens_in(row):
    return row["input_ids"] if "input_ids" in row else tokens_of(row["text"])


def _frozen(row, without):
    values = ((name, row[name]) for name in sorted(row) if name not in without)
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in values)


def _text(sample):
    return json.dumps(sample, sort_keys=True)


def _joins(row):
    """The pairs of rows that a batched function has seen side by side."""
    joins = list(pairwise(map(row_of, tokens_in(row))))
    return [*joins, (row["previous"], row["id"])] if "previous" in row else joins


def _require_whole_documents(trial, seq_len):
    """A document that fits into a sequence is in one, with its EOS."""
    documents = {row["input_ids"][0]: row["input_ids"] for row in trial.answer.allowed}
    for sample in trial.unbroken.samples():
        tokens = sample["input_ids"]
        for place, token in enumerate(tokens):
            piece = documents.get(token, [])[:seq_len]
            require(tokens[place : place + len(piece)] == piece, f"the document of token {token} is cut")


def _dropping_pack(trial):
    packs = [pack for pack in trial.program.find(Pack) if pack.drops_tokens]
    return packs[0] if packs and not trial.program.is_endless else None


def _first(items):
    return f"{next(iter(items), None)!r:.200}"
