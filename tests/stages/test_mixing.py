"""Mixtures: their shares, their passes, and what a resume may change."""

import json
from collections import Counter

import numpy as np
import pytest
from datasets import concatenate_datasets
from support import ids, on_ranks, recipe, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix
from shardmark.checkpoint.encoding import dump_state, parse_state
from shardmark.checkpoint.plan import main_mixture
from shardmark.testing import assert_resumes

BASE = {"a": 0, "b": 100_000, "c": 200_000}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {name: write(tmp_path_factory.mktemp(name), [4000] * 2, group=100, first=n) for name, n in BASE.items()}
    return {name: recipe(folder, lanes=4).shuffle(0, 20) for name, folder in folders.items()}


def mixed(sources, then=lambda data: data, batch_size=4, **weights):
    return StatefulDataLoader(then(mix({name: sources[name] for name in weights}, weights)), batch_size)


def shares(numbers):
    return {name: sum(n // 100_000 == base // 100_000 for n in numbers) / len(numbers) for name, base in BASE.items()}


@pytest.mark.parametrize(("lanes", "batch_size"), [(1, 1), (8, 32), (8, 1), (144, 1), (3, 500)])
def test_any_400_samples_are_within_two_points(tmp_path, lanes, batch_size):
    parts = {name: recipe(write(tmp_path / name, [600], first=base), lanes=lanes) for name, base in BASE.items()}
    got = np.array(ids(mixed(parts, batch_size=batch_size, a=70, b=27, c=3), 3000 // batch_size)) // 100_000
    for source, weight in enumerate((0.7, 0.27, 0.03)):
        assert np.abs(np.convolve(got == source, np.ones(400) / 400, "valid") - weight).max() <= 0.02
    assert len(set(got[: max(8, lanes)])) > 1


@pytest.mark.parametrize("size", [3, 20])
def test_a_small_source_has_a_new_order_in_each_pass(tmp_path, size):
    for lanes in (1, 8):
        small = recipe(write(tmp_path / "small", [size]), lanes=lanes).shuffle()
        large = recipe(write(tmp_path / "large", [2000], first=1000))
        loader = StatefulDataLoader(mix({"small": small, "large": large}, {"small": 1, "large": 1}), 8)
        got = [i for i in ids(loader, 250) if i < 1000]
        assert len(got) == pytest.approx(1000, abs=4)
        assert len({tuple(got[at : at + size]) for at in range(0, 400, size)}) >= min(size, 15)
        assert max(Counter(got).values()) <= 1.2 * 1000 / size
        assert len(set(got)) == size


def test_an_empty_source_is_named(sources):
    with pytest.raises(DataError, match="Source 'b' gives no samples"):
        take(mixed(sources | {"b": sources["b"].filter(lambda _: False)}, a=1, b=1), 1)


def test_packed_sources_give_exact_token_shares(sources):
    def packed(name, length):
        return sources[name].map(lambda row: {"input_ids": [1] * length}).pack(16, eos_token_id=0)

    loader = mixed({"a": packed("a", 3), "b": packed("b", 90)}, a=3, b=1)
    take(loader, 100)
    assert loader.stats()["tokens/a"] == pytest.approx(300 * 16, abs=2 * 16)
    assert loader.stats()["tokens"] == 400 * 16


def test_weights_follow_a_schedule(sources):
    data = mix(
        {name: sources[name] for name in "ab"}, {0: {"a": 1, "b": 0}, 202: {"a": 1, "b": 3}, 700: {"a": 0, "b": 1}}
    )
    got = ids(StatefulDataLoader(data, 4), 200)
    assert (shares(got[:202])["a"], shares(got[700:])["b"]) == (1, 1)
    assert shares(got[202:700])["b"] == pytest.approx(0.75, abs=0.01)
    assert_resumes(lambda: StatefulDataLoader(data, 4), steps=200, cuts=[50, 51, 174])


def by_lane(batches, name):
    """A source's ids in each of the four lanes, for a run with batches of the turn length."""
    return [
        [i for batch in batches[lane::4] for i in batch["id"] if i // 100_000 == BASE[name] // 100_000]
        for lane in range(4)
    ]


def test_sources_are_added_dropped_and_return_where_they_were(sources):
    batches, last = [], None
    for weights in ({"a": 1, "b": 1}, {"b": 1, "a": 1}, {"c": 2, "a": 1, "b": 1}, {"c": 1, "b": 3}, {"a": 3, "c": 1}):
        loader = resumed(mixed(sources, **weights), last) if last else mixed(sources, **weights)
        assert last in (None, loader.state_dict())
        leg = take(loader, 101)
        total = sum(weights.values())
        expected = {name: weights.get(name, 0) / total for name in BASE}
        assert shares([i for batch in leg for i in batch["id"]]) == pytest.approx(expected, abs=0.01)
        batches, last = batches + leg, saved(loader)
    for name in BASE:
        alone = by_lane(take(mixed(sources, **{name: 1}), 505), name)
        assert all(got == whole[: len(got)] for got, whole in zip(by_lane(batches, name), alone))
    with pytest.raises(StateMismatchError, match=r"source 'b'.*seed=9"):
        resumed(mixed(sources | {"b": sources["b"].shuffle(9)}, a=1, b=1), last)


@pytest.mark.filterwarnings("ignore:shardmark")
@pytest.mark.parametrize("batch_size", [4, 3])
@pytest.mark.parametrize(
    "then", [lambda data: data, lambda data: data.filter(bool).shuffle(1, 50)], ids=["last", "buffered"]
)
def test_a_reweighted_run_resumes_exactly_whatever_cursors_it_has(sources, then, batch_size):
    first = mixed(sources, then, a=1, b=0.1)
    head = ids(first, 10)
    second = resumed(mixed(sources, then, batch_size, a=1, b=0.1), saved(first))
    head += ids(second, 67)

    def make(start=None):
        return resumed(mixed(sources, then, batch_size, a=0.1, b=1), start or saved(second))

    assert_resumes(make, steps=120, cuts=[0, 1, 2, 3, 5, 30, 60, 90])
    tail, bare = ids(make(), 600), parse_state(saved(second))
    bare.cursors = {}
    assert ids(make(dump_state(bare)), 600) == tail
    assert len(set(head + tail)) == len(head + tail)
    assert shares(tail[-800:])["b"] == pytest.approx(1 / 1.1, abs=0.03)


def test_old_weights_leave_the_state(sources):
    last = None
    for weight in range(1, 25):
        loader = mixed(sources, lambda data: data.shuffle(0, 10), a=weight, b=1)
        take(resumed(loader, last) if last else loader, 90)
        last = saved(loader)
    assert len(main_mixture(parse_state(last).plan.tree).weights) <= 2
    assert len(json.dumps(last)) < 2048 + 512 * 4 * 2
    with pytest.raises(ValueError, match="run changed at sample"):
        loader.seek(5)


def test_a_buffered_source_is_given_weight_zero_not_dropped(sources):
    first = mixed(sources, lambda data: data.shuffle(), a=1, b=1)
    take(first, 5)
    with pytest.raises(StateMismatchError, match=r"\['b'\].*weight 0"):
        resumed(mixed(sources, lambda data: data.shuffle(), a=1), saved(first))
    assert (
        shares(ids(resumed(mixed(sources, lambda data: data.shuffle(), a=1, b=0), saved(first)), 2400)[-999:])["a"] == 1
    )


def test_every_ranks_state_reweights_alike(sources):
    def run(rank):
        loader = mixed(sources, lambda data: data.shuffle(0, 30), a=1, b=1)
        batches = iter(loader)
        take(batches, 45)
        return saved(loader)

    tails = [
        ids(resumed(mixed(sources, lambda data: data.shuffle(0, 30), a=1, c=2, b=0), s), 200) for s in on_ranks(2, run)
    ]
    assert tails[0] == tails[1]


@pytest.mark.parametrize(
    "weights", [{"a": 1}, {"a": 0, "b": 0}, {"a": -1, "b": 2}, {"a": float("nan"), "b": 1}, {5: {"a": 1, "b": 1}}]
)
def test_bad_weights_are_refused(sources, weights):
    with pytest.raises(ValueError, match=r"[Ww]eights|schedule"):
        mix({name: sources[name] for name in "ab"}, weights)


@pytest.mark.parametrize("how", ["mix", "concatenate"])
def test_a_row_that_fails_after_the_sources_have_met_is_skipped_and_counted(tmp_path, how):
    def with_nulls(number):
        return {"id": number, "text": None if number in (100_003, 100_140) else "some words"}

    folders = {name: write(tmp_path / name, [150, 31], make=with_nulls, first=BASE[name]) for name in "ab"}
    if how == "mix":
        data = mix(
            {name: recipe(folder, lanes=1, on_error="skip") for name, folder in folders.items()}, {"a": 1, "b": 1}
        )
    else:
        data = StatefulIterableDataset(concatenate_datasets(list(map(stream, folders.values()))), on_error="skip")
    loader = StatefulDataLoader(data.tokenize(lambda text: {"input_ids": list(text.encode())}), 8, collate_fn=list)
    got = [row["id"] for batch in take(loader, 37 if how == "mix" else None) for row in batch]
    assert {100_002, 100_004, 100_139, 100_141} <= set(got)
    assert not {100_003, 100_140} & set(got)
    assert loader.stats()["skipped_rows"] == 2
