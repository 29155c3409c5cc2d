"""A run goes on with other lanes and more files, on sources that every process reads and on those that lanes share."""

import json
from collections import Counter

import numpy as np
import pytest
from datasets import IterableDataset
from support import Tally, ids, megabyte_of, recipe, resumed, row, save, saved, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [2600, 90, 0, 1310, 3100, 900]
ALL = list(range(sum(SIZES)))


@pytest.fixture(params=["small", "large"])
def size(request):
    with megabyte_of(1 << 20 if request.param == "small" else 1 << 10):
        yield


def go_on(loader, first):
    """Returns the report's bound."""
    return loader.load_state_dict(saved(first), strict=False).max_repeated_rows


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("parquet", 4, 13), ("jsonl", 5, 2), ("jsonl.gz", 2, 7), ("csv", 3, 1)]
)
def test_other_lanes_repeat_at_most_a_window_a_lane(tmp_path, size, kind, before, after):
    data = recipe(write(tmp_path, SIZES, kind, group=70)).shuffle(0, 600)
    head = ids(first := StatefulDataLoader(data, 50, lanes=before), 77)
    with pytest.raises(StateMismatchError, match=f"has {before} lanes.*lanes={after}.*strict=False"):
        resumed(StatefulDataLoader(data, 50, lanes=after), saved(first))
    bound = go_on(second := StatefulDataLoader(data, 50, lanes=after), first)
    assert f"lanes: {after}\n" in second.explain()
    start, tail = saved(second), ids(second)
    assert sorted(set(head + tail)) == ALL
    assert len(head + tail) - len(ALL) <= min(bound, 600 * before)
    assert sorted(ids(second)) == ALL
    assert_resumes(lambda: resumed(StatefulDataLoader(data, 50), start), steps=60, cuts=[1, 37])


def test_an_unshuffled_source_repeats_nothing_on_other_lanes(tmp_path, size):
    data = recipe(write(tmp_path, SIZES, group=70))
    got = ids(loader := StatefulDataLoader(data, 50, lanes=3), 41)
    for lanes, steps in [(16, 23), (1, 30), (5, None)]:
        following = StatefulDataLoader(data, 50, lanes=lanes)
        assert go_on(following, loader) == 0
        got += ids(loader := following, steps)
    assert sorted(got) == ALL


def test_the_rest_of_a_pass_is_shared_among_more_lanes(tmp_path, as_if_large):
    """Or else the new lanes would idle until the next pass, and the old number of workers would feed all ranks."""
    data = recipe(write(tmp_path, [9000, 5000], "jsonl")).shuffle(0, 20)
    take(first := StatefulDataLoader(data, 10, lanes=2), 300)
    go_on(second := StatefulDataLoader(data, 10, lanes=16), first)
    *_, last = (json.loads(saved(second)["detail"][8:]) for _ in second)
    counts = [count for count, *_ in last["cursors"].values()]
    assert len(counts) == 16 and max(counts) < 2 * min(counts)


def test_many_lanes_go_on_as_few_with_the_open_places_of_few(tmp_path, as_if_large):
    """benchmarks/fewer_lanes.py measures the memory."""
    tally = Tally()
    data = recipe(write(tmp_path, [200] * 9 + [1300], "jsonl")).map(tally).shuffle(0, 8)
    head = ids(first := StatefulDataLoader(data, 1, lanes=256), 700)
    go_on(second := StatefulDataLoader(data, 8, lanes=4), first)
    tally.read()
    tail = ids(batches := iter(second), 4)
    assert tally.read() <= 4 * 32
    assert sorted(set(head + tail + ids(batches))) == list(range(3100))


def test_a_generator_goes_on_with_other_lanes():
    def generate(starts):
        return (row(start + number) for start in starts for number in range(20 + start // 9))

    source = IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 100, 400, 900]})
    data, got, loader, bound = StatefulIterableDataset(source).shuffle(0, 6), [], None, 0
    for lanes, steps in [(3, 9), (7, 11), (2, None)]:
        following = StatefulDataLoader(data, 4, lanes=lanes)
        bound += go_on(following, loader) if loader else 0
        got += ids(loader := following, steps)
    assert set(got) == {each["id"] for each in source} and len(got) - len(set(got)) <= min(bound, 10 * 6 + 64)


@pytest.mark.parametrize(("name", "added"), [("part-999", ()), ("part-001a", ["part-001a.*"])])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_new_files_are_spread_through_the_rest_of_the_pass(tmp_path, kind, name, added):
    write(tmp_path, SIZES, kind, group=70)
    head = ids(first := StatefulDataLoader(recipe(tmp_path).shuffle(0, 100), 50), 60)
    save(tmp_path / f"{name}.{kind}", [row(number) for number in range(10_000, 11_700)], 70)
    if added:
        with pytest.raises(StateMismatchError, match="added="):
            go_on(StatefulDataLoader(recipe(tmp_path).shuffle(0, 100), 50), first)
    bound = go_on(second := StatefulDataLoader(recipe(tmp_path, added=added).shuffle(0, 100), 50), first)
    tail = ids(second)
    assert sorted(set(head + tail)) == [*ALL, *range(10_000, 11_700)]
    assert len(head + tail) - len(ALL) - 1700 <= min(bound, 8 * 100)
    is_new = np.array(tail) >= 10_000
    assert max(abs(part.mean() - is_new.mean()) for part in np.array_split(is_new, 5)) < 0.07


def test_files_are_added_again_and_again_and_provenance_names_them(tmp_path, size):
    write(tmp_path, SIZES, "jsonl")
    got, loader, added = [], None, []
    for number, (name, steps) in enumerate([(None, 30), ("a", 20), ("z", 20), ("part-002a", None)]):
        if name:
            save(tmp_path / f"{name}.jsonl", [row(10_000 * number + i) for i in range(300 * number)])
            added += [f"{name}.jsonl"] * (name != "z")
        following = StatefulDataLoader(recipe(tmp_path, added=added).shuffle(0, 30), 50, lanes=2 + number)
        assert loader is None or go_on(following, loader) < 1000
        loader = following
        for step, batch in enumerate(loader, 1):
            got += batch["id"].tolist()
            [_, file, line] = loader.provenance()[0][0]
            with open(file) as lines:
                assert json.loads(lines.readlines()[line])["id"] == batch["id"][0]
            if step == steps:
                break
    assert sorted(set(got)) == sorted(each["id"] for each in stream(tmp_path))


def test_new_files_may_not_move_a_holdout(tmp_path):
    def loader(**options):
        return StatefulDataLoader(recipe(tmp_path, **options).skip(100).shuffle(0, 30), 50)

    write(tmp_path, [260, 90])
    head = ids(first := loader(), 2)
    save(tmp_path / "z.parquet", [row(1000 + number) for number in range(70)])
    go_on(second := loader(), first)
    assert sorted(set(head + ids(second))) == [*range(100, 350), *range(1000, 1070)]
    save(tmp_path / "a.parquet", [row(2000 + number) for number in range(70)])
    with pytest.raises(StateMismatchError, match="picks other rows of the old ones"):
        go_on(loader(added="a.parquet"), first)


def test_at_position_0_lanes_and_files_change_freely(tmp_path):
    take(first := StatefulDataLoader(recipe(write(tmp_path / "old", [70, 9])).shuffle(), 4))
    other = recipe(write(tmp_path / "new", [31, 0, 50], "jsonl")).shuffle()
    assert go_on(second := StatefulDataLoader(other, 4, lanes=3), first) == 0
    (fresh := StatefulDataLoader(other, 4, lanes=3)).set_epoch(1)
    assert take(second) == take(fresh)


def test_a_change_leaves_the_state_when_its_pass_ends(tmp_path, as_if_large):
    data = recipe(write(tmp_path, [1900, 90, 1300], "jsonl")).shuffle(0, 30).repeat(None)
    take(first := StatefulDataLoader(data, 20, lanes=16), 40)
    go_on(second := StatefulDataLoader(data, 20, lanes=4), first)
    got = ids(second, 10)
    within_pass = len(json.dumps(saved(second)))
    assert within_pass < 2 * 2048 + 512 * (4 + 16)
    got += ids(second, 200)
    state = saved(second)
    assert len(json.dumps(state)) < min(2048 + 512 * 4, within_pass - 16 * 40)
    assert take(resumed(StatefulDataLoader(data, 20), state), 30) == take(second, 30)
    assert max(Counter(got).values()) == 2


def test_idle_workers_are_told_the_remedy(tmp_path):
    with pytest.warns(UserWarning, match=r"some idle.*lanes=.*strict=False"):
        take(StatefulDataLoader(recipe(write(tmp_path, [9])), 4, lanes=1, num_workers=2))
