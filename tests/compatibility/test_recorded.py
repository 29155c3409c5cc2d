"""This commit gives the batches that each release recorded, from the start and from that release's states.

test_migrated.py has the states that go on in another order than they were saved in.
What is inside a state is never compared, so that it is free to change. record.py makes the fixtures.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from record import is_migrated, recorded, signatures
from recorded_cases import CASES, Sources, run
from seeded_files import SMALL_FORMATS, Corpus
from support import saved

from shardmark import StatefulDataLoader
from shardmark.checkpoint.encoding import dump_state, parse_state

FOLDERS = {int(path.name.partition("-")[2]): path for path in sorted(Path(__file__).parent.glob("format-*"))}
RECORDED = {
    number: {name: entry for name, entry in recorded(folder).items() if not is_migrated(folder, name)}
    for number, folder in FOLDERS.items()
}


def marks_of(format, name):
    """The oldest libraries run each case once, from the first format that goes on in its own order."""
    is_repeat = any(number < format and name in RECORDED[number] for number in FOLDERS)
    return [pytest.mark.newest] * (CASES[name].newest or is_repeat)


RUNS = [
    pytest.param(entry | {"format": number}, id=f"{number}-{name}", marks=marks_of(number, name))
    for number, entries in RECORDED.items()
    for name, entry in entries.items()
]
STEPS_AFTER_A_CUT = 8
STEPS_FROM_THE_START = 20
NEW_FRESH_ORDERS = {
    "file order": (
        *(name for name in CASES if name.endswith(" unshuffled") and " parquet " not in name and ".csv" not in name),
        *("in memory", "parquet filters", "bounds in lines", "bounds in a stream", "columns", "map and filter"),
        *("concatenate", "interleave once"),
    ),
    "fewer teams for pack": ("four ranks", "skipped groups"),
    "lanes that are alike": (
        *("large files of their own", "streams on many lanes"),
        *("large parquet", "large parquet on many lanes", "large short lines", "large short streams"),
        *("large text", "large tar", "large arrow"),
    ),
    "fewer places in a tiny source": ("many-groups.parquet on 100 lanes", "jsonl on 65 lanes"),
    "an unseeded generator of its own": ("foreign", "foreign replayed", "foreign on ranks", "foreign sharded"),
}
"""By the reason, the cases that start in another order than in format 2. Their states still go on exactly."""
OF_NEWEST_FORMAT = [run for run in RUNS if run.values[0]["format"] == max(FOLDERS)]
FRESH_RUNS = [
    run
    for run in RUNS
    if run not in OF_NEWEST_FORMAT and not any(run.values[0]["case"] in names for names in NEW_FRESH_ORDERS.values())
]
ALREADY_FRESH = {run.values[0]["case"] for run in FRESH_RUNS}
RANDOM_BY_DESIGN = set(NEW_FRESH_ORDERS["an unseeded generator of its own"])
FRESH_RUNS += [run for run in OF_NEWEST_FORMAT if run.values[0]["case"] not in ALREADY_FRESH | RANDOM_BY_DESIGN]
pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("recorded"))


def case_of(entry):
    """Sequences of whole documents have since got labels, which mark their padding."""

    def without_labels(samples):
        return [{"input_ids": sample["input_ids"]} for sample in samples]

    case = CASES[entry["case"]]
    is_whole = entry["case"] in ("pack whole", "pack default window") and entry["format"] < 3
    return replace(case, loader={"collate_fn": without_labels}) if is_whole else case


def late_cut(entry):
    """The step of the third recorded state, which is about three quarters through the first epoch."""
    return list(map(int, entry["cuts"]))[:3][-1]


def assert_as_recorded(trace, entry, start, stop=None):
    """The trace has the recorded batches between two steps, and the recorded counts at each cut on its way."""
    assert trace.batches == entry["batches"].split()[start:stop], f"started after step {start}"
    for step, counts in enumerate(trace.counts, start + 1):
        if str(step) in entry["cuts"]:
            _, recorded_counts = entry["cuts"][str(step)]
            assert counts == recorded_counts, f"started after step {start}, and counted at step {step}"


def recorded_state(entry, cut):
    """From format 3 on it has a digest of the files' bytes, and each release of pyarrow or zlib writes other ones.

    So that digest is kept only in the cases of plain text, which pin how it is made.
    """
    state, _ = entry["cuts"][str(cut)]
    if entry["format"] < 3 or entry["case"] in ("jsonl", "csv", "txt"):
        return state
    parsed = parse_state(state)
    parsed.contents = {}
    return dump_state(parsed)


def assert_goes_on(corpus, entry, cut, steps):
    state = recorded_state(entry, cut)
    stop = min(cut + steps, len(entry["batches"].split()))
    trace = run(case_of(entry), Sources(corpus), state, stop - cut)
    assert_as_recorded(trace, entry, cut, stop)


@pytest.mark.parametrize("entry", FRESH_RUNS)
def test_a_fresh_run_gives_the_recorded_batches(corpus, entry):
    """Its first steps show the plan. The recorded states cover the later ones."""
    steps = min(STEPS_FROM_THE_START, len(entry["batches"].split()))
    assert_as_recorded(run(case_of(entry), Sources(corpus), steps=steps), entry, 0, steps)


@pytest.mark.parametrize("entry", RUNS)
def test_a_late_state_goes_on_to_the_end_of_the_record(corpus, entry):
    """It crosses the end of the epoch, where a row that any lane had lost or repeated would show.

    Where two formats have recorded the same batches, the state of the older one is enough to go all that way.
    """
    older = RECORDED.get(entry["format"] - 1, {}).get(entry["case"], {})
    is_covered = older.get("batches") == entry["batches"]
    assert_goes_on(corpus, entry, late_cut(entry), STEPS_AFTER_A_CUT if is_covered else math.inf)


@pytest.mark.parametrize("entry", [run for run in RUNS if run not in OF_NEWEST_FORMAT])
def test_the_states_at_the_edges_of_an_epoch_go_on(corpus, entry):
    """After the first step, at the epoch's last batch, and in the next epoch.

    The plain case of each file format goes on from all three. The other cases take them in turns.

    The second recorded state is left out: like the late one, it is from the middle of the first epoch. So is the
    newest format, which needs no migration: its states at these edges are those that all other tests save and load.
    """
    first, *others = map(int, entry["cuts"])
    edges = [first, *(cut for cut in others if cut > late_cut(entry))]
    is_plain = entry["case"] in SMALL_FORMATS
    for cut in edges if is_plain else [edges[list(CASES).index(entry["case"]) % len(edges)]]:
        assert_goes_on(corpus, entry, cut, STEPS_AFTER_A_CUT)


@pytest.mark.newest
def test_a_real_tokenizers_fingerprint_is_as_it_was(corpus, gpt2):
    """The recorded runs tokenize with a plain function, so none of their states has such a fingerprint."""
    data = Sources(corpus)().tokenize(gpt2)
    assert "tokenizer 432be6b0f46f4482" in saved(StatefulDataLoader(data))["detail"]


def with_intended_breaks(name, parameters):
    """``order=`` is gone. Seeds, and the ``strict`` of ``load_state_dict``, default to the loader's or torch's."""
    if name in ("shardmark.StatefulDataLoader", "shardmark.StatefulIterableDataset.shuffle"):
        return [[*each[:2], "None"] if each[0] == "seed" else each for each in parameters]
    if name == "shardmark.StatefulIterableDataset":
        return [each for each in parameters if each[0] != "order"]
    if name == "shardmark.StatefulDataLoader.load_state_dict":
        return [[*each[:2], "None"] if each[0] == "strict" else each for each in parameters]
    return parameters


@pytest.mark.newest
@pytest.mark.parametrize("number", FOLDERS)
def test_every_recorded_call_is_still_accepted(number):
    """A parameter keeps its name, kind, place and default. New ones are optional, and displace none."""
    now = signatures()
    for name, then in json.loads((FOLDERS[number] / "signatures.json").read_text()).items():
        then = with_intended_breaks(name, then) if number < 3 else then
        assert [each for each in now[name] if each in then] == then, name
        positional = [each for each in then if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert all(each[2] is not None for each in now[name] if each not in then), name


def test_every_case_is_recorded_for_the_newest_format():
    assert recorded(FOLDERS[max(FOLDERS)]).keys() == CASES.keys()
