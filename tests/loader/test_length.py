"""with_length: where the number comes from, and what a wrong one does."""

import random

import pytest
from datasets import concatenate_datasets, load_dataset
from support import Tally, ids, on_ranks, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [130, 3, 0, 58]


def tokens(row):
    return {"input_ids": [1] * (1 + row["id"] * 7 % 40)}


RECIPES = {
    "plain": lambda data: data,
    "shuffled and repeated": lambda data: data.shuffle().repeat(3),
    "held out": lambda data: data.skip(20).take(120),
    "filtered": lambda data: data.shuffle().filter(lambda row: row["id"] % 3),
    "packed": lambda data: data.map(tokens).pack(32, eos_token_id=0, columns=[]),
}


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
@pytest.mark.parametrize("name", RECIPES)
def test_the_length_is_that_of_an_epoch(tmp_path, kind, name):
    data = RECIPES[name](StatefulIterableDataset(stream(write(tmp_path, SIZES, kind))))
    sized = data.with_length()
    assert not hasattr(data, "__len__")
    assert len(sized) == len(take(StatefulDataLoader(data, None)))
    for drop_last in (False, True):
        loader = StatefulDataLoader(sized, 7, drop_last=drop_last)
        assert len(loader) == len(take(StatefulDataLoader(data, 7, drop_last=drop_last)))
        assert take(loader) == take(StatefulDataLoader(data, 7, drop_last=drop_last))


def test_footers_need_no_pass_and_a_pass_is_made_once(tmp_path):
    calls, source = Tally(), stream(write(tmp_path, SIZES))
    data = StatefulIterableDataset(concatenate_datasets([source, source])).map(calls)
    assert (len(data.with_length().shuffle().map(dict)), calls.read()) == (382, 0)
    loader = StatefulDataLoader(data.filter(lambda row: row["id"] < 50).with_length(), 7)
    assert (len(loader), len(loader), calls.read()) == (15, 15, 382)
    assert not hasattr(data.with_length().filter(bool), "__len__")


def test_the_dataset_card_is_believed_only_for_its_own_files(hub, repo):
    write(hub.root / repo / "data", [40, 9], "jsonl.gz")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/*\n"
    features = "  features:\n  - name: id\n    dtype: int64\n  - name: text\n    dtype: string\n"
    splits = "  splits:\n  - name: train\n    num_bytes: 1\n    num_examples: 50\n---\n"
    (hub.root / repo / "README.md").write_text(f"{card}dataset_info:\n{features}{splits}")

    def sized(change=lambda source: source, **options):
        return StatefulIterableDataset(
            change(load_dataset(repo, split="train", streaming=True, **options))
        ).with_length()

    assert len(sized()) == 50
    assert len(sized(data_files="data/part-001*")) == len(sized(lambda source: source.shard(2, 1))) == 9
    with pytest.raises(DataError, match="has 49 samples, and the dataset card says 50"):
        take(StatefulDataLoader(sized(), 7))


@pytest.mark.parametrize("n", [70, 189, 190, 192, 400])
def test_a_wrong_length_names_both_numbers_within_the_steps_that_a_framework_takes(tmp_path, n):
    loader = StatefulDataLoader(StatefulIterableDataset(stream(write(tmp_path, SIZES))).with_length(n), 7)
    with pytest.raises(DataError, match=f"has 191 samples, and with_length was given {n}"):
        take(loader, len(loader))


def test_an_epoch_of_another_size_than_the_counted_one_is_delivered_whole(tmp_path):
    data = StatefulIterableDataset(stream(write(tmp_path, SIZES))).filter(lambda _: random.random() < 0.5)
    loader, plain = StatefulDataLoader(data.with_length(), 7), StatefulDataLoader(data, 7)
    with pytest.warns(UserWarning, match=r"len\(\) is off"):
        assert [ids(loader) for _ in range(4)] == [ids(plain) for _ in range(4)]


def test_ranks_agree_on_it_and_resume(tmp_path):
    data = StatefulIterableDataset(stream(write(tmp_path, SIZES))).shuffle().filter(lambda row: row["id"] % 3)

    def run(rank):
        loader = StatefulDataLoader(data.with_length(), 5)
        head = take(loader, 4)
        return len(loader), len(head + take(resumed(StatefulDataLoader(data.with_length(127), 5), saved(loader))))

    assert on_ranks(3, run) == [(9, 9)] * 3
    with pytest.raises(ValueError, match="endless"):
        data.repeat(None).with_length()
