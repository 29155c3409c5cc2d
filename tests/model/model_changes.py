"""Runs that change several times, and what must hold for them: no token is lost, and repeats stay within the report.

A run is a list of legs. Each leg has a whole recipe, and says how it takes over from the one before. The answer is
plain Python: the tokens of those rows that every leg's recipe would keep.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice

from datasets import concatenate_datasets
from model_files import EOS, FORMATS, MOST_FILES, PAD, File, Source, file_of, row_of, source_of, tokens_of
from support import megabyte_of, on_ranks, plain, saved

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.checkpoint.encoding import dump_state, parse_state

FILES = {
    1: (File(90, 2), File(0), File(7, 9), File(44, 2), File(21, 3)),
    2: (File(49, 2), File(9, 6), File(33, 2)),
    3: (File(35, 1), File(12, 4), File(3, 2)),
}
FILTERS = {"thirds": lambda row: row["id"] % 3 > 0, "fifths": lambda row: row["id"] % 5 > 0}
TOPS = ["tokens", "mapped", "chunks of 5", "chunks of 9", "pack 7", "pack 24", "whole 12", "by length"]
LARGE_MEGABYTE = 160  # any source of over 10 KB is then a large one


@dataclass(frozen=True)
class Part:
    """One source of a leg, with the stages below the mixture."""

    number: int
    format: str
    files: tuple[int, ...]
    name: str
    weight: int = 1
    passes: int = 1
    shuffle: tuple[int, int, int | None] | None = None  # its seed, buffer size and spread
    keep: str | None = None
    filters_first: bool = False
    excluded: int | None = None
    added: tuple[int, ...] = ()


@dataclass(frozen=True)
class Leg:
    parts: tuple[Part, ...]
    joined_by: str  # "alone", "concatenate", "samples" or "tokens"
    top: str
    buffer_on_top: int | None
    lanes: int
    batch_size: int
    is_endless: bool = False
    steps: int | None = None
    takes_over_by: str = "load"  # or "change", within the process of the leg before
    steps_behind: int = 0  # of half the cursors in the state that it saves, as those of other ranks are
    checks_resume: bool = False
    workers: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class Run:
    legs: tuple[Leg, ...]
    is_large: bool
    reads_ahead: bool  # in threads, which takes most of the time where pieces have only a few rows


@dataclass
class Outcome:
    tokens: Counter = field(default_factory=Counter)
    reported_repeats: int = 0
    legs: int = 0  # that ran before the epoch ended
    reached: set = field(default_factory=set)


def draw_run(rng):
    joined_by = rng.choice(["alone", "alone", "concatenate", "samples", "samples", "tokens"])
    numbers = rng.sample([1, 2, 3], 1 if joined_by == "alone" else 2)
    formats = (
        ["parquet", "jsonl", "jsonl.gz"]
        if joined_by == "concatenate"
        else [*FORMATS, *["parquet", "jsonl", "jsonl.gz"] * 3]
    )
    leg = Leg(
        parts=tuple(_draw_part(rng, number, rng.choice(formats)) for number in numbers),
        joined_by=joined_by,
        top=rng.choice(TOPS),
        buffer_on_top=rng.choice([None, None, 11]),
        lanes=rng.choice([1, 2, 3, 8]),
        batch_size=rng.choice([1, 2, 5]),
        is_endless=rng.random() < 0.1,
    )
    legs = [leg]
    absent = [_draw_part(rng, number, rng.choice(formats)) for number in FILES if number not in numbers]
    changes = [*CHANGES, *[partial(_add_or_drop_a_source, absent=absent)] * 2]
    for _ in range(rng.randint(1, 4)):
        for change in rng.sample(changes, rng.choice([0, 1, 1, 1, 2, 3])):
            leg = change(rng, leg)
        legs.append(leg)
    legs[-1] = replace(leg, is_endless=False)
    legs = [_with_small_buffers(leg) if leg.is_endless else leg for leg in legs]

    workers, world_size = rng.choices([(0, 1), (2, 1), (0, 2), (1, 3)], [95, 2, 2, 1])[0]
    for number, leg in enumerate(legs):
        samples = rng.choice([0, 1, 6, 15, 30, 45, 60, 110]) + rng.randrange(5)
        samples //= 1 if leg.top in ("tokens", "mapped") else 3  # the others hold several rows
        legs[number] = replace(
            leg,
            steps=samples // leg.batch_size // world_size if number < len(legs) - 1 else None,
            takes_over_by=rng.choice(["load", "change"]) if number else "load",
            steps_behind=rng.choice([0, 0, 0, 3]),
            checks_resume=number > 0 and rng.random() < 0.3,
            workers=workers,
            world_size=world_size,
        )
    return Run(tuple(legs), is_large=rng.random() < 0.6, reads_ahead=rng.random() < 0.05)


def _with_small_buffers(leg):
    """To fill large ones, each lane would make dozens of passes over these sources, which only takes time."""
    top = leg.top if leg.top.startswith(("chunks", "tokens", "pack 7")) else "tokens"
    return replace(leg, top=top, buffer_on_top=None, lanes=min(leg.lanes, 3 if leg.joined_by == "alone" else 2))


def _draw_part(rng, number, file_format):
    files = [file for file in range(len(FILES[number])) if not file or file_format == "generator" or rng.random() < 0.7]
    part = Part(number, file_format, tuple(files), f"source {number}", rng.randint(1, 5), rng.choice([1, 1, 2]))
    return replace(part, shuffle=_draw_shuffle(rng), keep=rng.choice([None, None, *FILTERS]))


def _draw_shuffle(rng):
    return rng.choice([None, None, (0, 4, 2), (0, 25, 2), (1, 25, 3), (0, 25, None), (0, 600, 1)])


def _of_one_part(change):
    def change_leg(rng, leg):
        parts = list(leg.parts)
        chosen = rng.randrange(len(parts))
        parts[chosen] = change(rng, parts[chosen])
        return replace(leg, parts=tuple(parts))

    return change_leg


def _add_files(rng, part):
    missing = sorted(set(range(len(FILES[part.number]))) - set(part.files))
    new = rng.sample(missing, rng.randint(0, len(missing)))
    named = [file for file in new if file < max(part.files)]  # the others are found without being named
    return replace(part, files=tuple(sorted([*part.files, *new])), added=(*part.added, *named))


def _exclude_a_file(rng, part):
    return part if part.format == "generator" else replace(part, excluded=rng.choice([None, *part.files[1:]]))


def _add_or_drop_a_source(rng, leg, absent):
    """The first source always stays. ``absent`` has the others as they last were."""
    if leg.joined_by == "concatenate":
        return leg
    if len(leg.parts) > 1 and (not absent or rng.random() < 0.6):
        absent.append(leg.parts[-1])
        is_alone = len(leg.parts) == 2 and rng.random() < 0.5
        return replace(leg, parts=leg.parts[:-1], joined_by="alone" if is_alone else leg.joined_by)
    joined_by = rng.choice(["samples", "tokens"]) if leg.joined_by == "alone" else leg.joined_by
    return replace(leg, parts=(*leg.parts, absent.pop()), joined_by=joined_by)


CHANGES = [
    lambda rng, leg: replace(leg, lanes=rng.choice([1, 2, 3, 8, 13])),
    lambda rng, leg: replace(leg, lanes=rng.choice([1, 2, 3, 8, 13])),
    lambda rng, leg: replace(leg, batch_size=rng.choice([1, 2, 3, 5])),
    lambda rng, leg: replace(leg, top=rng.choice(TOPS)),
    lambda rng, leg: replace(leg, buffer_on_top=rng.choice([None, 11, 30])),
    lambda rng, leg: replace(leg, is_endless=False),
    _of_one_part(lambda rng, part: replace(part, weight=rng.randint(1, 9))),
    _of_one_part(lambda rng, part: replace(part, weight=rng.randint(1, 9))),
    _of_one_part(lambda rng, part: replace(part, shuffle=_draw_shuffle(rng))),
    _of_one_part(lambda rng, part: replace(part, keep=rng.choice([None, *FILTERS]))),
    _of_one_part(lambda rng, part: replace(part, filters_first=not part.filters_first)),
    _of_one_part(lambda rng, part: replace(part, name=f"{part.name}!")),
    _of_one_part(_add_files),
    _of_one_part(_add_files),
    _of_one_part(_exclude_a_file),
]


class Corpus:
    """Writes each source once, and makes each stream once, since that takes longer than most runs."""

    def __init__(self, folder):
        self._folder = folder
        self.source = cache(self._source)
        self.stream = cache(self._stream)

    def _source(self, number, file_format):
        source = Source(number, file_format, FILES[number], group=13, filler=40)
        (self._folder / file_format).mkdir(exist_ok=True)
        source.write(self._folder / file_format)
        return source

    def _stream(self, number, file_format, files):
        return self.source(number, file_format).stream(self._folder / file_format, files)


def build(leg, corpus):
    if leg.joined_by == "concatenate":
        streams = [corpus.stream(part.number, part.format, part.files) for part in leg.parts]
        data = StatefulIterableDataset(concatenate_datasets(streams), **_file_options(leg.parts))
        data = _repeated(_with_stages(data, leg.parts[0]), leg, leg.parts[0])
    else:
        recipes = {}
        for part in leg.parts:
            stream = corpus.stream(part.number, part.format, part.files)
            recipes[part.name] = _with_stages(StatefulIterableDataset(stream, **_file_options([part])), part)
        data = _repeated(*recipes.values(), leg, *leg.parts) if leg.joined_by == "alone" else _mixed(recipes, leg)
    data = _with_top(data, leg.top)
    return data.shuffle(5, leg.buffer_on_top) if leg.buffer_on_top else data


def _file_options(parts):
    def names(part, files):
        return [f"source-{part.number}/part-{file:03d}.*" for file in files if file is not None]

    return {
        "exclude": [name for part in parts for name in names(part, [part.excluded])],
        "added": [name for part in parts for name in names(part, part.added)],
    }


def _with_stages(data, part):
    keep = FILTERS.get(part.keep)
    data = data.filter(keep) if part.filters_first else data
    data = data.shuffle(*part.shuffle) if part.shuffle else data
    data = data if part.filters_first else data.filter(keep)
    return data.tokenize(tokens_of).select_columns("input_ids")


def _repeated(data, leg, part):
    return data.repeat(None) if leg.is_endless else data.repeat(part.passes) if part.passes > 1 else data


def _mixed(recipes, leg):
    passes = {} if leg.is_endless else {part.name: part.passes for part in leg.parts}
    return mix(recipes, {part.name: part.weight for part in leg.parts}, by=leg.joined_by, max_passes=passes)


def _with_top(data, top):
    size = int(top.split()[-1]) if top[-1].isdigit() else 0
    if top.startswith("chunks"):
        return data.map(_in_chunks, batched=True, batch_size=6, fn_kwargs={"size": size})
    if top.startswith("pack"):
        return data.pack(size, eos_token_id=EOS, pad_token_id=PAD, remainder="pad")
    if top.startswith("whole"):
        return data.pack(size, "whole", eos_token_id=EOS, pad_token_id=PAD, window=3)
    if top == "by length":
        return data.batch_by_length(20, window=9, pad_token_id=PAD)
    return data.map(lambda row: {"noise": random.random()}) if top == "mapped" else data


def _in_chunks(batch, size):
    tokens = [token for document in batch["input_ids"] for token in document]
    return {"input_ids": [tokens[start : start + size] for start in range(0, len(tokens), size)]}


def carry_out(run, corpus):
    """Legs that follow each other by ``change`` share their processes. The others start anew from one rank's state."""
    outcome, state = Outcome(), None
    starts = [number for number, leg in enumerate(run.legs) if leg.takes_over_by == "load"]
    with megabyte_of(LARGE_MEGABYTE if run.is_large else 1 << 20, run.reads_ahead):
        for start, stop in zip(starts, [*starts[1:], None]):
            legs = run.legs[start:stop]
            recipes = [build(leg, corpus) for leg in legs]

            def on_one_rank(rank, legs=legs, recipes=recipes, state=state):
                return _one_life(legs, recipes, state, rank)

            world_size = legs[0].world_size
            lives = on_ranks(world_size, on_one_rank) if world_size > 1 else [on_one_rank(0)]
            life, state = lives[-1]
            outcome.tokens += sum((each.tokens for each, _ in lives), Counter())
            outcome.reported_repeats += life.reported_repeats
            outcome.legs += life.legs
            outcome.reached |= life.reached
            if state["epoch"]:
                break
    return outcome


def _one_life(legs, recipes, state, rank):
    life, loader = Outcome(), _loader(legs[0], recipes[0])
    if state:
        life.reported_repeats += loader.load_state_dict(state, strict=False).max_repeated_rows
    batches = iter(loader)
    for number, (leg, recipe) in enumerate(zip(legs, recipes)):
        if number:
            report = loader.change(_on_lanes(recipe, leg), leg.batch_size)
            life.reported_repeats += report.max_repeated_rows
        life.legs += 1
        states, steps = [saved(loader)], []
        for batch in islice(batches, leg.steps):
            steps.append(plain(batch))
            life.tokens.update(_tokens_without_padding(steps[-1], loader, leg, rank))
            if leg.steps_behind or leg.checks_resume:
                states.append(saved(loader))
        if leg.checks_resume and leg.world_size == 1 and len(states) > 2:
            _assert_resumes_exactly(leg, recipe, states, steps)
        if loader.epoch:
            break
        life.reached |= _what_is_reached(loader, leg)
    state = saved(loader)
    loader.close()
    return life, _with_old_cursors(state, states[-1 - leg.steps_behind :][0]) if leg.steps_behind else state


def _on_lanes(recipe, leg):
    return StatefulDataLoader(recipe, lanes=leg.lanes).dataset


def _loader(leg, recipe):
    return StatefulDataLoader(_on_lanes(recipe, leg), leg.batch_size, collate_fn=list, num_workers=leg.workers)


def _tokens_without_padding(batch, loader, leg, rank):
    """The last step of several ranks may end with repeats. All their batches have one size."""
    real_samples = (leg.world_size - rank) * len(batch) - loader.padding
    for sample in batch[: max(0, real_samples)]:
        rows = sample["input_ids"] if leg.top == "by length" else [sample["input_ids"]]
        yield from (token for row in rows for token in row if token not in (PAD, EOS))


def _assert_resumes_exactly(leg, recipe, states, steps):
    """A state that is saved after a change is an ordinary one. With nothing changed, strict=False is exact too."""
    cut = len(steps) * 7 // 11
    expected = steps[cut : cut + 8]
    loader = _loader(replace(leg, workers=0), recipe)
    report = loader.load_state_dict(states[cut], strict=bool(len(steps) % 2))
    assert report is None or (report.changes, report.max_repeated_rows) == ((), 0)
    assert [plain(batch) for batch in islice(loader, len(expected))] == expected


def _with_old_cursors(state, earlier):
    now, then = parse_state(state), parse_state(earlier)
    if now.epoch == then.epoch and now.plan.tree and then.plan.tree:
        now.plan = then.plan
        now.cursors = {lane: each for lane, each in now.cursors.items() if lane % 2}
        now.cursors |= {lane: each for lane, each in then.cursors.items() if not lane % 2}
    return dump_state(now)


def _what_is_reached(loader, leg):
    stats = loader.stats()
    reached = {
        "a dry lane": bool(parse_state(saved(loader)).ends),
        "a second pass": any(count for name, count in stats.items() if name.startswith("passes/")),
        "workers": leg.workers > 0,
        "ranks": leg.world_size > 1,
    }
    return {name for name, holds in reached.items() if holds}


def check(run, outcome, corpus):
    """Returns the number of rows that came again."""
    legs = run.legs[: outcome.legs]
    repeats = 0
    for part in legs[-1].parts:
        versions = [_as_built(each, leg) for leg in legs for each in leg.parts if each.number == part.number]
        source, passes = corpus.source(part.number, part.format), versions[-1].passes
        rows = {file: list(source.rows_of(file)) for file in part.files}
        wanted = {file: [row for row in rows[file] if _is_kept(row, file, versions)] for file in part.files}

        def fewest(files, wanted=wanted):
            counts = (
                outcome.tokens[token] for file in files for row in wanted[file] for token in tokens_of(row["text"])
            )
            return min(counts, default=passes)

        assert fewest(part.files) >= 1, f"source {part.number} has lost tokens"
        assert fewest(versions[0].files) >= passes, f"source {part.number} has lost tokens of a pass"
        if any(leg.is_endless for leg in legs):  # it finishes the pass that it is in, whichever that is
            passes = fewest(versions[0].files)
        for row in (row for file in part.files for row in wanted[file]):
            repeats += max(0, max(outcome.tokens[token] for token in tokens_of(row["text"])) - passes)
    assert repeats <= outcome.reported_repeats
    known = {(part.number, file) for leg in legs for part in leg.parts for file in part.files}
    assert {(source_of(row_of(token)), file_of(row_of(token)) % MOST_FILES) for token in outcome.tokens} <= known
    return repeats


def _as_built(part, leg):
    """A concatenation has the stages of its first part."""
    first = leg.parts[0]
    return replace(part, keep=first.keep, passes=first.passes) if leg.joined_by == "concatenate" else part


def _is_kept(row, file, versions):
    return all(file != part.excluded and (part.keep is None or FILTERS[part.keep](row)) for part in versions)
