"""A state that was edited and given a valid checksum is refused quickly, or is a state from which a run can go on."""

import json
import zlib
from contextlib import suppress

import pytest
from datasets import interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import noise, recipe, resumed, saved, stream, take, write
from torch_datasets import Augmented, Stateful

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix
from shardmark.checkpoint.plan import SourcePlan

pytestmark = [pytest.mark.filterwarnings("ignore:shardmark"), pytest.mark.timeout(120)]

EXTENT = 1 + SourcePlan.__struct_fields__.index("extent")  # a record begins with its tag
NUMBERS = st.sampled_from([-2, -1, 0, 1, 2, 7, 64, 999, 10**9, 10**18, 10**30]) | st.integers(0, 300)
SCALARS = st.none() | st.booleans() | NUMBERS | st.sampled_from([0.5, 1e18, "", "a", "0"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("01ab"), inner), max_leaves=4
)


def letters(text):
    return {"input_ids": list(text.encode())}


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    folders = {kind: write(tmp_path_factory.mktemp("data"), [170, 9, 61], kind) for kind in ("parquet", "jsonl", "csv")}
    folders["gz"] = write(tmp_path_factory.mktemp("data"), [170, 9], "jsonl.gz")
    streams = {kind: stream(folder) for kind, folder in folders.items()}

    def data(source):
        return StatefulIterableDataset(streams.get(source) if isinstance(source, str) else source, lanes=2)

    def reweighted(**weights):
        return mix({"a": data("csv"), "b": data("gz").shuffle(0, 9)}, weights).shuffle(0, 30)

    both = interleave_datasets([streams["parquet"], streams["gz"]], [0.3, 0.7], 0, stopping_strategy="all_exhausted")
    datasets = {
        "shuffled": lambda: data("parquet").shuffle(0, 20, 2).map(noise).repeat(2),
        "bounded": lambda: data(streams["jsonl"].skip(20).take(200)).shuffle(0, 20, 2),
        "packed": lambda: data("gz").tokenize(letters).pack(90, eos_token_id=0).repeat(None),
        "fitted": lambda: data("csv").tokenize(letters).pack(90, "whole", eos_token_id=0, window=4),
        "interleaved": lambda: data(both),
        "nearly over": lambda: data(streams["parquet"].filter(lambda row: row["id"] % 9 == 0 or row["id"] > 190)),
        "mixed": lambda: reweighted(a=1, b=3),
        "changed": lambda: mix({"a": data("csv").shuffle(0, 9), "b": data("gz").shuffle(0, 9)}, {"a": 1, "b": 1}),
        "map-style": lambda: Augmented(99),
        "foreign": lambda: Stateful(99, dict),
    }
    makers = {name: lambda make=make: StatefulDataLoader(make(), 4, collate_fn=list) for name, make in datasets.items()}
    take(before := StatefulDataLoader(reweighted(a=3, b=1), 4), 9)
    states = {}
    for name, make in makers.items():
        loader = resumed(make(), saved(before)) if name == "mixed" else make()
        if name == "changed":
            loader.load_state_dict(saved(before), strict=False)
        take(loader, 21)
        states[name] = saved(loader)
    return makers, states


def paths(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield from paths(item, (*path, key))


def edited(state, path, change):
    """``change`` gets the list or dict that holds the value, and its key."""
    holder = detail = json.loads(state["detail"][8:])
    for key in path[:-1]:
        holder = holder[key]
    change(holder, path[-1])
    body = json.dumps(detail)
    return state | {"detail": f"{zlib.crc32(body.encode()):08x}{body}"}


def put(value):
    return lambda holder, key: holder.__setitem__(key, value)


def remove(holder, key):
    del holder[key]


@given(st.data())
@settings(max_examples=1500)
def test_any_edit_gives_batches_or_a_mismatch_and_nothing_else(makers, data):
    makers, states = makers
    name = data.draw(st.sampled_from(list(makers)))
    detail = json.loads(states[name]["detail"][8:])
    # The foreign iterable's own state is its own to check.
    places = [path for path in paths(detail) if path and not (name == "foreign" and len(path) > 4)]
    change = data.draw(st.just(remove) | NUMBERS.map(put) | VALUES.map(put))
    state = edited(states[name], data.draw(st.sampled_from(places)), change)
    with suppress(StateMismatchError):
        assert len(take(resumed(makers[name](), state), 6)) <= 6


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("shuffled", ("plan", "run"), 10**18),
        ("shuffled", ("plan", "run"), 1e18),
        ("shuffled", ("plan", "tree", 1, 3), 10**9),
        ("shuffled", ("cursors", "0", 1), []),
        ("shuffled", ("cursors", "0", 1), None),
        ("shuffled", ("cursors", "0", 1, 0), [2, None]),
        ("shuffled", ("cursors", "0", 1, 0), [0, [[[[None, 0], 0, "x"], 0], 0]]),
        ("bounded", ("plan", "tree", 1, 1, EXTENT), [0]),
        ("bounded", ("plan", "tree", 1, 1, EXTENT, 0), 99),
        ("packed", ("ends",), {"0": 3}),
        ("mixed", ("weights",), None),
        ("mixed", ("plan", "tree", 1, 2, 0, 1), []),
        ("map-style", ("plan", "lanes"), 2),
        ("foreign", ("facts",), {}),
        ("foreign", ("cursors", "0", 1), ["pickle", "x"]),
    ],
)
def test_these_are_refused_on_load_and_leave_the_loader_as_it_was(makers, name, path, value):
    makers, states = makers
    loader = makers[name]()
    with pytest.raises(StateMismatchError, match="damaged"):
        loader.load_state_dict(edited(states[name], path, put(value)))
    assert take(loader, 2) == take(makers[name](), 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_lane_that_is_shorter_than_the_state_says_raises_and_does_not_hang(tmp_path, workers):
    def make():
        return StatefulDataLoader(recipe(write(tmp_path, [70, 9]), lanes=2), 4, num_workers=workers)

    take(loader := make(), 5)
    with pytest.raises(StateMismatchError, match="Lane 1 has fewer"):
        take(resumed(make(), edited(saved(loader), ("ends",), put({"1": 400}))))
