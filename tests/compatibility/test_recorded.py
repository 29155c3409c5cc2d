"""What a released commit did, this one does: the same orders, states and signatures. record.py makes the fixtures."""

import json
from pathlib import Path

import pytest
from record import recorded, signatures
from recorded_cases import CASES, Sources, run
from seeded_files import Corpus

from shardmark.checkpoint.encoding import parse_state

FOLDERS = {int(path.name.partition("-")[2]): path for path in sorted(Path(__file__).parent.glob("format-*"))}
RUNS = [
    pytest.param(number, entry, id=f"{number}-{name}", marks=[pytest.mark.newest] * CASES[name].newest)
    for number, folder in FOLDERS.items()
    for name, entry in recorded(folder).items()
]
WRONG_CURSORS = {(1, "interleave all")}
"""The release overwrote a saved cursor when an input started again. Such states must resume, and not be made again."""
pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("recorded"))


def detail(state):
    """A state as this release understands it, without what the first one did not save."""
    parsed = parse_state(state)
    parsed.reader_options = {}
    parsed.order = 1  # of datasets that are no streams, whose order is the same in both
    for cursor in parsed.cursors.values():
        cursor.bookmark = without_last_zeros(cursor.bookmark)
    return parsed


def without_last_zeros(value):
    """Cursors have gained a last field, which is 0 in order 1."""
    if isinstance(value, dict):
        return {key: without_last_zeros(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    return without_last_zeros(value[:-1]) if value[-1:] == [0] else list(map(without_last_zeros, value))


@pytest.mark.parametrize(("number", "entry"), RUNS)
def test_a_fresh_run_gives_the_recorded_batches_and_states(corpus, number, entry):
    case = CASES[entry["case"]]
    trace = run(case, Sources(corpus, order=number))
    assert trace.batches == entry["batches"].split()
    for cut, (state, counts) in entry["cuts"].items():
        assert trace.counts[int(cut) - 1] == counts
        # On real ranks, which cursors of the others a state has depends on timing.
        if not case.gloo and (number, entry["case"]) not in WRONG_CURSORS:
            assert detail(trace.states[int(cut) - 1]) == detail(state)


@pytest.mark.parametrize(("number", "entry"), RUNS)
def test_each_recorded_state_goes_on_with_the_recorded_batches(corpus, number, entry):
    """Each runs on past the next cut, so together they cover the whole run."""
    case, batches, cuts = CASES[entry["case"]], entry["batches"].split(), list(map(int, entry["cuts"]))
    for cut, following in zip(cuts, [*cuts[1:], None]):
        expected = batches[cut : following and following + 4]
        trace = run(case, Sources(corpus), entry["cuts"][str(cut)][0], len(expected))
        assert trace.batches == expected, f"resumed after step {cut}"
        assert not following or trace.counts[following - cut - 1] == entry["cuts"][str(following)][1]


@pytest.mark.newest
@pytest.mark.parametrize("number", FOLDERS)
def test_every_recorded_call_is_still_accepted(number):
    """A parameter keeps its name, kind, place and default. New ones are optional, and displace none."""
    now = signatures()
    for name, then in json.loads((FOLDERS[number] / "signatures.json").read_text()).items():
        assert [each for each in now[name] if each in then] == then, name
        positional = [each for each in then if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert all(each[2] is not None for each in now[name] if each not in then), name


def test_every_case_is_recorded_for_the_newest_format():
    assert recorded(FOLDERS[max(FOLDERS)]).keys() == CASES.keys()
