"""A function gets the indices and the neighbours that datasets gives it, and notices no trial."""

import inspect
import os
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from datasets import IterableDataset, concatenate_datasets
from support import ids, megabyte_of, recipe, resumed, row, save, saved, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [900, 40, 1500, 333, 1, 700]
ALL = list(range(sum(SIZES)))
LAST_ROWS = set(np.cumsum(SIZES) - 1)
SEEN = set()


@pytest.fixture(params=[1 << 20, 400], ids=["small", "large"])
def is_large(request):
    with megabyte_of(request.param):
        yield request.param == 400


def samples(data, batch_size=16, **options):
    return [sample for batch in StatefulDataLoader(data, batch_size, collate_fn=list, **options) for sample in batch]


def with_index(_, index):
    return {"index": index}


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_indices_count_in_file_order_under_a_later_shuffle(tmp_path, is_large, kind):
    data = recipe(write(tmp_path, SIZES, kind, group=50))
    validation = samples(data.filter(lambda _, index: index % 10 == 0, with_indices=True), lanes=3)
    training = samples(data.filter(lambda _, index: index % 10 > 0, with_indices=True).shuffle(0, 30), lanes=4)
    assert sorted(each["id"] for each in validation) == ALL[::10]
    assert sorted(each["id"] for each in validation + training) == ALL
    by_id = data.filter(lambda each: each["id"] % 10 > 0).shuffle(0, 30)
    assert training == samples(by_id, lanes=4)  # so it is shuffled as a whole, and in all lanes


@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.skip(50).map(with_index, with_indices=True),
        lambda data: data.map(with_index, with_indices=True).skip(50).take(2000),
        lambda data: data.filter(lambda each: each["id"] % 7).map(with_index, with_indices=True),
        lambda data: data.map(with_index, with_indices=True, batched=True, batch_size=70).repeat(2),
        lambda data: data.repeat(2).map(with_index, with_indices=True),
    ],
)
def test_indices_are_those_of_datasets_after_any_stage(tmp_path, is_large, chain):
    path = save(tmp_path / "a.jsonl", [row(number) for number in range(1500)])
    path.write_text(path.read_text().replace("}\n", "}\n\n", 700))
    save(tmp_path / "b.jsonl", [row(number) for number in range(1500, 2100)])
    expected = sorted((each["id"], each["index"]) for each in chain(stream(tmp_path)))
    assert sorted((each["id"], each["index"]) for each in samples(chain(recipe(tmp_path)), lanes=3)) == expected


def test_an_endless_run_goes_on_after_a_filter_by_index(tmp_path):
    data = recipe(write(tmp_path, [20, 20, 20]), lanes=3).filter(lambda _, index: index % 3 > 0, with_indices=True)
    assert ids(StatefulDataLoader(data.repeat(None), 4), 20) == [number for number in range(60) if number % 3] * 2


def test_files_that_would_move_the_indices_are_refused(tmp_path):
    def loader(**options):
        return StatefulDataLoader(recipe(tmp_path, **options).map(with_index, with_indices=True).shuffle(0, 9), 4)

    write(tmp_path, [90, 40])
    ids(first := loader(), 5)
    save(tmp_path / "a.parquet", [row(999)])
    with pytest.raises(StateMismatchError, match="other indices"):
        loader(added="a.parquet").load_state_dict(saved(first), strict=False)


def as_one(batch):
    return {"id": [batch["id"]]}


def batches_of(data, size=20):
    return data.map(as_one, batched=True, batch_size=size, remove_columns="text")


def assert_consecutive(batches, expected):
    """As in datasets, a batch may go on from the end of one file to the start of another."""
    following = dict(pairwise(expected))
    ends = {max(number for number in expected if number <= last) for last in LAST_ROWS}
    joins = [pair for batch in batches for pair in pairwise(batch)]
    assert [pair for pair in joins if following.get(pair[0]) != pair[1] and pair[0] not in ends] == []
    assert sorted(number for batch in batches for number in batch) == expected


@pytest.mark.parametrize(("kind", "lanes"), [("parquet", 1), ("parquet", 8), ("jsonl", 3), ("jsonl.gz", 8), ("csv", 2)])
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_batched_function_gets_whole_batches_of_neighbours(tmp_path, is_large, kind, lanes, shuffles):
    folder = write(tmp_path, SIZES, kind, group=50)
    batches = [each["id"] for each in samples(batches_of(recipe(folder)), lanes=lanes, shuffle=shuffles)]
    assert_consecutive(batches, ALL)
    assert len(batches) < 1.25 * len(ALL) / 20
    if not is_large and not shuffles:
        assert batches == [each["id"] for each in batches_of(stream(folder))]


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_batches_are_full_after_a_strict_filter_and_through_two_functions(tmp_path, is_large, kind):
    data = recipe(write(tmp_path, SIZES, kind, group=50)).filter(lambda each: each["id"] % 9 == 0)
    data = batches_of(data.map(dict, batched=True, batch_size=10), 5).shuffle(0, 9)
    batches = [each["id"] for each in samples(data, lanes=4)]
    assert_consecutive(batches, ALL[::9])
    assert len(batches) < 1.25 * len(ALL[::9]) / 5
    assert_resumes(lambda: StatefulDataLoader(data, 3, collate_fn=list, lanes=4), cuts=[4, 19])


def test_neighbours_in_a_concatenation_a_chain_and_a_generator(tmp_path, is_large):
    def rows(ranges):
        return (row(number) for each in ranges for number in each)

    parts = [stream(write(tmp_path / "a", SIZES[:2])), stream(write(tmp_path / "b", SIZES[2:], first=940))]
    ranges = [range(low, high) for low, high in pairwise([0, *np.cumsum(SIZES).tolist()])]
    for source in concatenate_datasets(parts), IterableDataset.from_generator(rows, gen_kwargs={"ranges": ranges}):
        for data in batches_of(source).shuffle(0, buffer_size=9), batches_of(StatefulIterableDataset(source)).shuffle():
            assert_consecutive([each["id"] for each in samples(data, lanes=3)], ALL)


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_rows_that_wait_for_their_batch_resume_and_survive_a_change(tmp_path, is_large, kind):
    folder = write(tmp_path, [3000, 400, 5000], kind, group=200)

    def loader(lanes=2, blocked=None, **options):
        data = batches_of(recipe(folder).filter(lambda each: each["id"] % 100 != blocked), 30).shuffle(0, 4)
        return StatefulDataLoader(data, 4, collate_fn=list, lanes=lanes, **options)

    def rows(loader, steps=None):
        return [number for batch in take(loader, steps) for sample in batch for number in sample["id"]]

    whole, head = rows(loader()), rows(first := loader(), 40)
    assert head + rows(resumed(loader(num_workers=2), saved(first))) == whole
    refusals = []
    for cut in 3, 20, 40:  # between two rounds of batches a resume passes over nothing, and an edit does no harm
        before = rows(stopped := loader(), cut)
        try:
            after = rows(resumed(loader(blocked=7), saved(stopped)))
        except StateMismatchError as error:
            refusals.append(str(error))
        else:
            assert sorted(after) == sorted(number for number in set(whole) - set(before) if number % 100 != 7)
    assert refusals and all("edited" in refusal for refusal in refusals)
    report = (changed := loader(lanes=5)).load_state_dict(saved(first), strict=False)
    tail = rows(changed)
    assert {*head, *tail} == set(whole) and len(head + tail) - len(whole) <= report.max_repeated_rows


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
def test_batch_gives_neighbours_from_one_file_that_cannot_be_cut(tmp_path, is_large, kind):
    folder = write(tmp_path, [2001], kind, group=5000)
    got = samples(recipe(folder).batch(8), 4, num_workers=2)
    assert sorted(got, key=lambda each: each["id"]) == list(stream(folder).batch(8))
    assert len(samples(recipe(folder).batch(8, drop_last_batch=True).shuffle())) == 250


def is_new(each):
    """Its memory is a global of this module, which no copy of the function would protect."""
    return each["id"] not in SEEN and not SEEN.add(each["id"])


@pytest.mark.parametrize("look", ["none", "peek", "explain", "len", "pack"])
def test_a_function_with_a_memory_notices_no_trial(tmp_path, look):
    SEEN.clear()
    data = recipe(write(tmp_path, [700, 1300])).shuffle(0, 50).filter(is_new).map(dict, batched=True)
    if look == "pack":
        data = data.map(lambda each: {"input_ids": [each["id"] + 1] * 99}).pack(100, eos_token_id=0)
        data = StatefulDataLoader(data, None, lanes=4)
        assert sorted(int(each["input_ids"][0]) - 1 for each in data) == list(range(2000))
        return
    data = mix({"a": data}, {"a": 1}, max_passes={"a": 1}) if look == "explain" else data
    loader = StatefulDataLoader(data.with_length() if look == "len" else data, 16)
    first = {"peek": loader.peek, "explain": loader.explain, "len": loader.__len__}.get(look, dict)()
    got = ids(loader)
    assert sorted(got) == list(range(2000))
    assert look != "peek" or first["id"].tolist() == got[:16]


def test_the_search_for_the_first_draw_of_new_weights_is_not_noticed(tmp_path):
    first, second = write(tmp_path / "a", [700]), write(tmp_path / "b", [300, 90], first=700)

    def loader(weight):
        SEEN.clear()
        sources = {"a": recipe(first, lanes=2), "b": recipe(second)}
        data = mix(sources, {"a": weight, "b": 1}, max_passes={"a": 1, "b": 1})
        return StatefulDataLoader(data.filter(is_new).shuffle(0, 50), 16)

    head, state = ids(before := loader(1), 9), saved(before)
    assert sorted(head + ids(resumed(loader(5), state))) == list(range(1090))


def test_a_function_that_a_fork_cannot_run_notices_no_trial_either(tmp_path):
    """It fails as torch does in a fork of a process that uses CUDA."""
    process, seen, model = os.getpid(), set(), torch.nn.Identity()
    model.users = set()

    def on_the_gpu(each):
        if os.getpid() != process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ...")
        is_new = each["id"] // 2 not in seen
        seen.add(each["id"] // 2)
        model.users.add(id(seen))
        return is_new

    loader = StatefulDataLoader(recipe(write(tmp_path, [30, 9])).filter(on_the_gpu).with_length(), 4)
    assert (len(loader), loader.peek()["id"].tolist()) == (5, [0, 2, 4, 6])
    assert model.users and not seen  # the trials had sets of their own, and this model
    assert ids(loader) == list(range(0, 39, 2))
    assert "Cannot re-initialize CUDA in forked subprocess" in inspect.getsource(torch.cuda._lazy_init)


@pytest.mark.parametrize(("world_size", "warns"), [(15, False), (16, True)])
def test_mapping_small_data_for_ever_on_many_ranks_warns(tmp_path, world_size, warns):
    data = recipe(write(tmp_path, [300, 90])).map(dict, batched=True).repeat(None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take(StatefulDataLoader(data, 2, rank=1, world_size=world_size), 1)
    assert any("A small source is mapped by 16" in str(each.message) for each in caught) == warns


def test_the_comparison_of_strict_false_is_not_noticed_either(tmp_path):
    def loader():
        SEEN.clear()
        return StatefulDataLoader(recipe(tmp_path).filter(is_new).shuffle(0, 50), 16)

    write(tmp_path, [700, 1300])
    head, state = ids(first := loader(), 30), saved(first)
    (second := loader()).load_state_dict(state, strict=False)
    assert sorted(head + ids(second)) == list(range(2000))
