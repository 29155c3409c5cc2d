"""What users of datasets look for on a recipe."""

from collections import Counter

import datasets
import pytest
import torch
from datasets import Dataset
from support import ids, recipe, row, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.testing import assert_resumes

TYPES = datasets.Features(id=datasets.Value("int32"), text=datasets.Value("string"))
STEPS = {
    "none": lambda data: data,
    "rename": lambda data: data.rename_columns({"text": "content", "id": "number"}),
    "select": lambda data: data.filter(lambda each: each["id"] % 2).select_columns("text"),
    "remove": lambda data: data.skip(3).remove_columns("text").repeat(2),
    "cast": lambda data: data.cast_column("id", datasets.Value("string")),
    "map": lambda data: data.map(lambda each: {"more": 1}),
    "typed map": lambda data: data.map(dict, features=TYPES),
    "batch": lambda data: data.batch(7),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_features_and_rows_are_those_of_datasets(tmp_path, step):
    expected = step(stream(write(tmp_path, [30, 9])))
    for data in step(recipe(tmp_path)), StatefulIterableDataset(expected):
        assert (data.features, data.column_names) == (expected.features, expected.column_names)
        assert list(data) == list(expected)


def test_features_of_tokens_and_mixtures_and_the_repr(tmp_path):
    tokens = recipe(write(tmp_path, [30, 9]), lanes=2).shuffle(3).tokenize(lambda text: list(text.encode()))
    assert mix({"a": tokens, "b": tokens}, {"a": 1, "b": 1}).column_names == list(next(iter(tokens)))
    packed = tokens.pack(8, "whole", eos_token_id=0, position_ids=True)
    assert packed.column_names == list(next(iter(packed))) == ["input_ids", "position_ids", "labels"]
    assert repr(tokens).splitlines() == [
        "StatefulIterableDataset({",
        "    features: ['id', 'input_ids'],",
        "    steps: 2 files > shuffle(seed=3, buffer_size=1000, spread=None) > tokenize('text'),",
        "    lanes: 2",
        "})",
    ]


def test_a_dataset_is_a_source_with_its_order_and_its_format():
    table = Dataset.from_list([row(number) for number in range(300)]).shuffle(0).select(range(211))
    assert list(StatefulIterableDataset(table)) == list(table)
    [first] = StatefulIterableDataset(table.with_format("torch", columns=["id"])).take(1)
    assert first.keys() == {"id"} and torch.equal(first["id"], torch.tensor(table[0]["id"]))
    doubled = table.with_transform(lambda batch: {"twice": [2 * number for number in batch["id"]]})
    assert take(StatefulIterableDataset(doubled), 9) == [doubled[number] for number in range(9)]
    assert_resumes(lambda: StatefulDataLoader(StatefulIterableDataset(table).shuffle(), 8), cuts=[11])


def test_repeat_in_a_mixture_counts_passes(tmp_path):
    once, twice = recipe(write(tmp_path / "a", [200])), stream(write(tmp_path / "b", [13, 7], first=200)).repeat(2)
    got = Counter(ids(StatefulDataLoader(mix({"a": once, "b": twice}, {"a": 1, "b": 1}, max_passes={"a": 1}), 4)))
    assert got == dict.fromkeys(range(200), 1) | dict.fromkeys(range(200, 220), 2)


@pytest.mark.parametrize("times", [1.5, -1, True])
def test_repeat_refuses_what_is_no_number_of_passes(tmp_path, times):
    with pytest.raises(ValueError, match="num_times"):
        recipe(write(tmp_path, [3])).repeat(times)
