"""New weights and sources of a mixture, at the moments at which rows are easiest to lose."""

from collections import Counter

import pytest
from support import ids, on_ranks, recipe, resumed, saved, take, write

from shardmark import StatefulDataLoader, StateMismatchError, mix

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = {"a": [150, 50], "b": [11, 49], "c": [60]}
FIRST_IDS = {"a": 0, "b": 1000, "c": 2000}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name), SIZES[name], first=FIRST_IDS[name]) for name in SIZES}


def all_ids(*names):
    return [FIRST_IDS[name] + number for name in names for number in range(sum(SIZES[name]))]


def numbered_words(text):
    """Each token tells its row and its place in it."""
    words = text.split()
    return [int(words[1]) * 100 + place + 1 for place in range(len(words))]


def tokens_in(batches):
    return Counter(token for batch in batches for sample in batch["input_ids"] for token in sample if token)


def once_each(folders, weights, lanes=None, then=lambda data: data, **options):
    sources = {name: then(recipe(folders[name], lanes=lanes).shuffle(0, 20)) for name in weights}
    return mix(sources, weights, max_passes=dict.fromkeys(weights, 1), **options)


@pytest.mark.parametrize(("lanes", "workers", "by"), [(None, 2, "samples"), (3, 0, "samples"), (None, 0, "tokens")])
def test_new_weights_under_pack_give_every_token_once(folders, lanes, workers, by):
    """Without pinned lanes, the mixture and pack run as one team, of which each worker has a copy."""

    def loader(**weights):
        mixed = once_each(folders, weights, lanes, lambda data: data.tokenize(numbered_words), by=by)
        return StatefulDataLoader(mixed.pack(16, eos_token_id=0, remainder="pad"), 2, num_workers=workers)

    expected = tokens_in(take(loader(a=1, b=1)))
    assert set(expected.values()) == {1} and len({token // 100 for token in expected}) == 260
    for steps in (3, 31, 68):
        head = take(first := loader(a=9, b=1), steps)
        head += take(second := resumed(loader(a=1, b=9), saved(first)), 2)
        assert tokens_in(head + take(resumed(loader(a=1, b=1), saved(second)))) == expected


@pytest.mark.parametrize("lanes", [1, 3])
def test_new_weights_around_the_retiring_of_a_source_give_every_row_once(folders, lanes):
    first, head = StatefulDataLoader(once_each(folders, {"a": 1, "b": 1}, lanes), 4), []
    for step, batch in enumerate(first):
        head += batch["id"].tolist()
        if 20 <= step < 46 or step > 61:
            changed = resumed(StatefulDataLoader(once_each(folders, {"a": 1, "b": 7}, lanes), 4), saved(first))
            assert sorted(head + ids(changed)) == all_ids("a", "b"), step


@pytest.mark.parametrize("strict", [True, False])
def test_a_source_that_is_added_at_the_last_step_but_one_comes_whole(folders, strict):
    head = ids(first := StatefulDataLoader(once_each(folders, {"a": 1}), 4), 49)
    second = StatefulDataLoader(once_each(folders, {"a": 1, "c": 1}), 4)
    second.load_state_dict(saved(first), strict=strict)
    assert sorted(head + ids(second)) == all_ids("a", "c")


@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.shuffle(0, 30)], ids=["last", "buffered"])
@pytest.mark.parametrize("steps", [49, 51, 56])
def test_an_endless_mixture_that_gets_an_end_finishes_the_pass_that_has_begun(folders, then, steps):
    source = {"a": recipe(folders["a"], lanes=2).shuffle(0, 20)}
    head = ids(first := StatefulDataLoader(then(mix(source, {"a": 1})), 4), steps)
    second = StatefulDataLoader(then(mix(source, {"a": 1}, max_passes={"a": 1})), 4)
    report = second.load_state_dict(saved(first), strict=False)
    counts, passes = Counter(head + ids(second)), max(Counter(head).values())
    assert sorted(counts) == all_ids("a") and min(counts.values()) >= passes
    assert counts.total() - 200 * min(counts.values()) <= report.max_repeated_rows


@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.shuffle(0, 10)], ids=["last", "buffered"])
def test_a_source_that_is_dropped_keeps_its_place(folders, then):
    got, state, allowed = [], None, 0
    for weights, steps in [({"a": 1, "b": 1}, 15), ({"a": 1}, 5), ({"a": 1, "c": 1}, 3), ({"a": 1, "b": 2}, None)]:
        loader = StatefulDataLoader(then(once_each(folders, weights, lanes=2)), 4)
        allowed += loader.load_state_dict(state, strict=False).max_repeated_rows if state else 0
        got += ids(loader, steps)
        state = saved(loader)
    of_b = [number for number in got if 1000 <= number < 2000]
    assert set(got) >= set(all_ids("a", "b")) and len(got) - len(set(got)) <= allowed
    assert len(of_b) < 60 + 15  # about 30 had come when it was dropped


def test_a_source_that_leaves_a_mixture_loses_no_row_to_an_edited_filter(folders):
    """No check covers the rows that it gave to the mixture's last block."""

    def kept(divisor):
        return recipe(folders["a"], lanes=2).filter(lambda row: row["id"] % divisor)

    head = ids(first := StatefulDataLoader(mix({"a": kept(9), "b": recipe(folders["b"])}, {"a": 3, "b": 1}), 4), 14)
    report = (second := StatefulDataLoader(kept(2), 4)).load_state_dict(saved(first), strict=False)
    tail = ids(second)
    assert {*head, *tail} >= {number for number in all_ids("a") if number % 9 and number % 2}
    assert len(set(head) & set(tail)) <= report.max_repeated_rows


def test_a_source_that_is_renamed_is_noticed(folders):
    def loader(name):
        return StatefulDataLoader(mix({"a": recipe(folders["a"]), name: recipe(folders["b"])}, {"a": 3, name: 1}), 4)

    head = ids(first := loader("b"), 16)
    with pytest.raises(StateMismatchError, match=r"'books' has the same data.*'b'.*strict=False"):
        resumed(loader("books"), saved(first))
    report = (renamed := loader("books")).load_state_dict(saved(first), strict=False)
    assert "source 'b' goes on as 'books'" in report.changes
    assert not set(head) & set(ids(renamed, 16))
    assert renamed.stats()["rows/books"] == pytest.approx(32, abs=2)


def test_a_report_compares_each_source_with_what_it_has_become(folders):
    def alone(name):
        return recipe(folders[name]).shuffle(1, 20)

    def report_of(before, after):
        ids(first := StatefulDataLoader(before, 4), 9)
        changes = StatefulDataLoader(after, 4).load_state_dict(saved(first), strict=False).changes
        return [line for line in changes if "goes on as" not in line and "beginning" not in line]

    both = mix({"a": alone("a"), "b": alone("b")}, {"a": 3, "b": 1})
    new_weights = "the weights are now {'a': 0.75, 'b': 0.25}"
    assert report_of(alone("a"), both) == ["added repeat(None) and mix", new_weights]
    assert report_of(both, alone("a")) == ["source 'b' is no longer read", "removed repeat(None) and mix"]
    renamed = mix({"a": alone("a"), "books": alone("b").filter(bool)}, {"a": 3, "books": 1})
    assert "source 'books': added filter()" in report_of(both, renamed)


def test_a_state_that_is_saved_before_the_first_batch_of_a_new_source_changes_again(folders):
    sources = {name: recipe(folders[name]) for name in "ab"}
    head = ids(first := StatefulDataLoader(mix({"a": sources["a"]}, {"a": 1}), 4), 9)
    second = resumed(StatefulDataLoader(mix(sources, {"a": 1, "b": 1}), 4), saved(first))
    second.skip(0)  # or else it would save the state as it was loaded
    third = StatefulDataLoader(mix(sources, {"a": 1, "b": 1}).map(lambda row: {"n": 1}), 4)
    assert third.load_state_dict(saved(second), strict=False).max_repeated_rows == 0
    tail = ids(third, 16)
    assert not set(head) & set(tail) and 28 <= sum(number >= 1000 for number in tail) <= 36


def test_new_weights_from_the_state_of_one_rank_of_several_give_every_token_once(folders):
    def leg(weights, state, steps):
        def run(rank):
            mixed = once_each(folders, weights, 4, lambda data: data.tokenize(numbered_words))
            loader = StatefulDataLoader(mixed.pack(16, eos_token_id=0, remainder="pad"), 1)
            batches = take(resumed(loader, state) if state else loader, steps)
            return batches[:-1] if loader.padding and rank else batches, saved(loader)

        (left, _), (right, state) = on_ranks(2, run)
        return tokens_in(left + right), state

    head, state = leg({"a": 9, "b": 1}, None, 21)
    tail, _ = leg({"a": 1, "b": 9}, state, None)
    assert set((head + tail).values()) == {1}
    assert {token // 100 for token in head + tail} == set(all_ids("a", "b"))
