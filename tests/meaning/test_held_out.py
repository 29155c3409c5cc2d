"""``take``, ``skip`` and ``train_test_split`` pick the same rows on any lanes, and as many as were asked for."""

import warnings
from collections import Counter

import pytest
from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from support import Tally, ids, megabyte_of, recipe, resumed, saved, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [900, 40, 1500, 333, 0, 700]
ALL = list(range(sum(SIZES)))


@pytest.fixture(params=[1 << 20, 256], ids=["small", "large"])
def any_size(request):
    with megabyte_of(request.param):
        yield


@pytest.fixture
def large():
    with megabyte_of(256):
        yield


def epoch_of(data, lanes, epoch=0, **options):
    loader = StatefulDataLoader(data, 50, lanes=lanes, **options)
    loader.set_epoch(epoch)
    return ids(loader)


def keeps(row):
    return row["id"] % 3 > 0


BEFORE = {
    "shuffle": lambda data: data.shuffle(0, 100),
    "filter": lambda data: data.filter(keeps),
    "filter and shuffle": lambda data: data.filter(keeps).shuffle(1, 30).map(dict),
    "batched map and shuffle": lambda data: data.map(dict, batched=True, batch_size=20).shuffle(0, 100),
    "skip": lambda data: data.shuffle(0, 100).skip(1).shuffle(1, 100),
}


@pytest.mark.parametrize(
    ("before", "kind"),
    [*zip(BEFORE, ["parquet", "csv", "jsonl", "parquet", "jsonl.gz"]), ("shuffle", "jsonl")],
)
def test_take_and_skip_split_a_recipe_on_any_lanes(tmp_path, any_size, before, kind):
    folder = write(tmp_path, SIZES, kind, group=50)
    everything = epoch_of(BEFORE[before](recipe(folder)), 2)
    held_out = epoch_of(BEFORE[before](recipe(folder)).take(400), 5)
    assert len(held_out) == 400
    assert epoch_of(BEFORE[before](recipe(folder)).take(400), 1, epoch=3) == held_out
    rest = epoch_of(BEFORE[before](recipe(folder)).skip(400), 3, epoch=1)
    assert sorted(held_out + rest) == sorted(everything)


def test_a_large_skip_runs_in_all_lanes_and_survives_other_lanes(tmp_path, large):
    folder, calls = write(tmp_path, SIZES, group=50), Tally()

    def training():
        return recipe(folder).map(calls).shuffle(0, 50).skip(300)

    held_out = ids(StatefulDataLoader(recipe(folder).map(calls).shuffle(0, 50).take(300), 50))
    calls.read()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert sorted(epoch_of(training(), 4, num_workers=2) + held_out) == ALL
    assert calls.read() < 1.05 * len(ALL)  # those of the holdout are mapped while it is found

    head = ids(first := StatefulDataLoader(training(), 50, lanes=2), 21)
    (second := StatefulDataLoader(training(), 50, lanes=7)).load_state_dict(saved(first), strict=False)
    assert {*head, *ids(second)} == set(ALL) - set(held_out)
    assert_resumes(lambda: StatefulDataLoader(training(), 50, lanes=3), cuts=[17])


def test_a_skip_of_joined_rows_runs_in_one_piece_and_names_the_remedy(tmp_path, large):
    def pairs(batch):
        return {"id": [batch["id"][at : at + 2] for at in range(0, len(batch["id"]), 2)]}

    data = recipe(write(tmp_path, SIZES, group=50)).map(pairs, batched=True, batch_size=30, remove_columns="text")
    with pytest.warns(UserWarning, match=r"skip\(70\) must run in one piece.*Hold rows out before"):
        rest = take(StatefulDataLoader(data.skip(70), None, num_workers=2))
    assert [row["id"] for row in rest] == [ALL[at : at + 2] for at in range(140, len(ALL), 2)]


def test_take_gives_its_number_after_a_filter_that_keeps_one_file(tmp_path, large):
    data = recipe(write(tmp_path, SIZES, group=50)).filter(lambda row: 940 <= row["id"] < 2440).take(1200)
    assert sorted(epoch_of(data, 8)) == list(range(940, 2140))


def test_a_large_skip_of_a_concatenation_and_of_a_dataset(tmp_path, large):
    both = concatenate_datasets([stream(write(tmp_path / "a", [500])), stream(write(tmp_path / "b", [900], first=500))])
    in_memory = Dataset.from_list(list(both))
    for source in both, in_memory:
        data = StatefulIterableDataset(source).shuffle(0, 40)
        assert sorted(epoch_of(data.take(200), 2) + epoch_of(data.skip(200), 5)) == list(range(1400))


@pytest.mark.parametrize("steps", [5, None], ids=["in mid-epoch", "between epochs"])
def test_no_change_moves_the_rows_of_a_split(tmp_path, any_size, steps):
    folder = write(tmp_path / "first", SIZES)

    def training(folder, then=lambda data: data, **options):
        return StatefulDataLoader(then(recipe(folder, **options).train_test_split(100)["train"]).shuffle(), 8)

    seen = ids(first := training(folder), steps)
    with pytest.raises(StateMismatchError, match="filter after it"):
        training(folder, exclude="part-002.parquet").load_state_dict(saved(first), strict=False)

    filtered = training(folder, lambda data: data.filter(lambda row: row["id"] % 2))
    filtered.load_state_dict(saved(first), strict=False)
    held_out = ids(StatefulDataLoader(recipe(folder).train_test_split(100)["test"], 8))
    assert {number for number in seen + ids(filtered) if number % 2} == set(ALL[1::2]) - set(held_out)
    if steps is None:
        (other := training(write(tmp_path / "other", [300, 70]))).load_state_dict(saved(first), strict=False)
        assert len(ids(other)) == 270


@pytest.mark.parametrize(
    ("hold_out", "has_changed"), [("skip", True), ("shuffled skip", True), ("filtered skip", False), ("split", True)]
)
def test_no_change_between_epochs_trains_on_a_held_out_row(tmp_path, any_size, hold_out, has_changed):
    folder = write(tmp_path, SIZES)

    def training(then=lambda data: data, **options):
        data = recipe(folder, **options)
        before = {"shuffled skip": data.shuffle(3), "filtered skip": data.filter(lambda row: row["id"] % 3)}
        part = data.train_test_split(100)["train"] if hold_out == "split" else before.get(hold_out, data).skip(100)
        return StatefulDataLoader(then(part.shuffle()), 64)

    first = training()
    trained = set()
    for step, batch in enumerate(first):
        trained.update(batch["id"].tolist())
        if has_changed and step == 2:
            first.change(batch_size=50)
    second = training(exclude="part-000.parquet")
    if hold_out == "skip":
        second.load_state_dict(saved(first), strict=False)
        assert set(ids(resumed(training(exclude="part-000.parquet"), saved(second)))) == set(ALL[SIZES[0] :])
    else:
        with pytest.raises(StateMismatchError, match="filter after it"):
            second.load_state_dict(saved(first), strict=False)
    kept = training(lambda data: data.map(lambda row: row))
    kept.load_state_dict(saved(first), strict=False)
    assert set(ids(kept)) == trained


def test_excluded_files_do_not_count_for_take_and_a_resumed_run_keeps_its_holdout(tmp_path):
    folder = write(tmp_path, [50, 100, 80])
    assert ids(StatefulDataLoader(recipe(folder, exclude="part-000.parquet").take(60), 8)) == list(range(50, 110))

    def training(**options):
        return StatefulDataLoader(recipe(folder, **options).skip(60).shuffle(0, 10), 8)

    head = ids(first := training(), 3)
    (second := training(exclude="part-000.parquet")).load_state_dict(saved(first), strict=False)
    assert {*head, *ids(second)} == set(range(60, 230))
    assert sorted(ids(resumed(training(exclude="part-000.parquet"), saved(second)))) == list(range(60, 230))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz"])
def test_a_split_holds_out_rows_of_every_file(tmp_path, any_size, kind):
    folder = write(tmp_path, SIZES, kind, group=10)
    parts = recipe(folder).train_test_split(300, seed=4)
    loader = StatefulDataLoader(parts["test"], 32)
    held_out = ids(loader)
    assert ids(loader) == held_out == epoch_of(recipe(folder).train_test_split(300, seed=4)["test"], 3)
    for low, high in [(0, 900), (940, 2440), (2440, 2773), (2773, 3473)]:
        assert sum(low <= number < high for number in held_out) == pytest.approx((high - low) / 11.6, rel=0.6)
    assert epoch_of(parts["train"], 1) == sorted(set(ALL) - set(held_out))
    assert sorted(epoch_of(parts["train"].filter(keeps).shuffle(), 5, epoch=2)) == [
        number for number in ALL if number % 3 and number not in held_out
    ]
    if kind != "jsonl.gz":  # of a large compressed file, it takes the top
        assert len(set(held_out) & set(epoch_of(recipe(folder).train_test_split(300, seed=5)["test"], 1))) < 150


@pytest.mark.parametrize(("kind", "is_exact"), [("parquet", True), ("jsonl", False)])
def test_a_split_by_fraction(tmp_path, any_size, kind, is_exact):
    from shardmark.order.sizes import SIZES as LIMITS

    parts = recipe(write(tmp_path, SIZES, kind)).train_test_split(0.1)
    held_out = epoch_of(parts["test"], 2)
    assert len(held_out) == pytest.approx(348, abs=0 if is_exact or LIMITS.megabyte > 256 else 35)
    assert sorted(held_out + epoch_of(parts["train"], 3)) == ALL


def test_a_split_after_a_filter_and_of_a_generator(tmp_path):
    def rows():
        return ({"id": number} for number in range(700))

    for data in recipe(write(tmp_path, [300, 400])), StatefulIterableDataset(IterableDataset.from_generator(rows)):
        parts = data.filter(keeps).train_test_split(0.25)
        held_out = epoch_of(parts["test"], 2)
        assert len(held_out) == 117 and Counter(number // 350 for number in held_out)[1] > 35
        assert sorted(held_out + epoch_of(parts["train"], 3)) == [number for number in range(700) if number % 3]


def test_the_test_part_of_large_data_is_cheap_to_read(tmp_path, large):
    calls = Tally()
    parts = recipe(write(tmp_path, [9000, 400, 12_000], group=10)).map(calls).train_test_split(200)
    assert len(epoch_of(parts["test"], 8)) == 200
    assert calls.read() < 1100


def test_another_split_is_refused_at_a_resume(tmp_path):
    def loader(seed):
        return StatefulDataLoader(recipe(tmp_path).train_test_split(50, seed)["train"].shuffle(), 8)

    write(tmp_path, SIZES)
    ids(first := loader(0), 3)
    assert ids(resumed(loader(0), saved(first)), 1)
    for strict in True, False:
        with pytest.raises(StateMismatchError):
            loader(1).load_state_dict(saved(first), strict=strict)


@pytest.mark.parametrize("test_size", [0, -1, 1.0, 1.5, True, "10"])
def test_a_bad_test_size_is_refused(tmp_path, test_size):
    with pytest.raises(ValueError, match="test_size"):
        recipe(write(tmp_path, [20])).train_test_split(test_size)


def combined(how, folder):
    first, second = stream(write(folder / "first", [900, 333])), stream(write(folder / "second", [40], first=5000))
    if how.endswith("exhausted"):
        return StatefulIterableDataset(interleave_datasets([first, second], [0.5, 0.5], 0, stopping_strategy=how))
    sources = {"first": StatefulIterableDataset(first), "second": StatefulIterableDataset(second)}
    if how.startswith("repeat"):
        return sources["first"].shuffle().repeat(int(how[-1])).filter(lambda row: row["id"] % 7)
    passes = {"mix of 1 pass": {"first": 1, "second": 1}, "mix of 3 passes": {"first": 1, "second": 3}}.get(how)
    return mix(sources, {"first": 1, "second": 1}, max_passes=passes)


@pytest.mark.parametrize("how", ["repeat 2", "mix of 3 passes", "endless mix", "all_exhausted"])
def test_data_in_which_rows_come_again_is_not_split(tmp_path, how):
    with pytest.raises(ValueError, match="Split each source first"):
        combined(how, tmp_path).train_test_split(100)


@pytest.mark.parametrize("how", ["repeat 1", "mix of 1 pass", "first_exhausted"])
def test_data_in_which_each_row_comes_once_is_split(tmp_path, how):
    parts = combined(how, tmp_path).train_test_split(30)
    held_out = set(epoch_of(parts["test"], 3))
    for epoch in 0, 1:
        trained_on = set(epoch_of(parts["train"], 3, epoch))
        assert len(held_out) == 30 < len(trained_on)
        assert not held_out & trained_on
