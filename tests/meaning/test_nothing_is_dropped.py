"""No field, mask or image is dropped unasked, and padding is marked."""

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets import Dataset
from support import recipe, row, save, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def samples(data):
    return take(StatefulDataLoader(data, None))


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_a_field_that_only_a_later_file_has_reaches_functions_and_samples(tmp_path, kind):
    save(tmp_path / f"a.{kind}", [row(number) for number in range(70)])
    save(tmp_path / f"b.{kind}", [row(number) | {"spam": number % 2} for number in range(70, 100)])
    expected = [*range(70), *range(70, 100, 2)]
    for data in stream(tmp_path), recipe(tmp_path).shuffle(), recipe(tmp_path).with_format("torch"):
        kept = samples(data.filter(lambda each: not each.get("spam")))
        assert sorted(each["id"] for each in kept) == expected
        assert sum("spam" in each for each in kept) == 15

    features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
    with pytest.warns(UserWarning, match="'spam'"):
        assert not any("spam" in each for each in samples(stream(tmp_path, features=features)))


@pytest.mark.parametrize("options", [{"mode": "whole"}, {"remainder": "pad"}])
def test_padding_is_the_tokenizers_and_is_masked(tmp_path, tokenizer_folder, options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder("openai-community/gpt2"), pad_token="!")
    packed = samples(recipe(write(tmp_path, [31, 9])).tokenize(tokenizer).pack(37, **options))
    tokens, labels = (np.array([each[name] for each in packed]) for name in ("input_ids", "labels"))
    assert np.count_nonzero(tokens == tokenizer.eos_token_id) == 40
    assert set(labels[tokens == tokenizer.pad_token_id]) == {-100}


@pytest.mark.parametrize("as_dicts", [False, True])
@pytest.mark.parametrize("columns", [None, ["weights"]])
def test_tokens_that_a_mask_hides_are_not_packed(as_dicts, columns):
    rows = [
        {"input_ids": [9, 9, 5, 6], "attention_mask": [0, 0, 1, 1], "weights": [0, 0, 2, 3]},
        {"input_ids": [7, 8, 7], "attention_mask": None, "weights": [4, 5, 6]},
        {"input_ids": [4, 1, 1, 1], "attention_mask": [1, 0, 0, 0], "weights": [7, 0, 0, 0]},
    ]
    data = StatefulIterableDataset(Dataset.from_list(rows))
    [packed] = samples((data.map(dict) if as_dicts else data).pack(9, eos_token_id=1, labels=True, columns=columns))
    assert packed["input_ids"] == [5, 6, 1, 7, 8, 7, 1, 4, 1]
    assert packed["labels"] == [-100, 6, 1, -100, 8, 7, 1, -100, 1]
    assert packed["weights"] == [2, 3, 3, 4, 5, 6, 6, 7, 7]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pixel_values", np.zeros((3, 2, 2))),
        ("patches", np.zeros((3, 2, 2)).tolist()),
        ("photos", [PIL.Image.new("L", (2, 2))]),
        ("input_values", [0.5] * 7),
    ],
)
def test_pack_names_a_column_of_images_or_sounds(tmp_path, name, value):
    def add(each):
        return {"input_ids": [3, 4], "tags": ["a", "b", "c"], name: value if each["id"] > 5 else None}

    data = recipe(write(tmp_path, [20])).map(add)
    with pytest.raises(DataError, match=f"row 6.*{name!r} would be lost"):
        samples(data.pack(6, eos_token_id=0))
    assert len(samples(data.pack(6, eos_token_id=0, columns=[]))) == 10
    assert len(samples(data.remove_columns(name).pack(6, eos_token_id=0))) == 10


def test_pack_after_tokenize_names_such_a_column_too(tmp_path):
    def letters(text):
        return list(text.encode())

    captioned = Dataset.from_dict({"text": ["a cat"], "photo": [PIL.Image.new("L", (2, 2))]})
    with pytest.raises(ValueError, match="'photo' would be lost"):
        StatefulIterableDataset(captioned).tokenize(letters).pack(2, eos_token_id=0)
    data = recipe(write(tmp_path, [20])).map(lambda _: {"pixel_values": np.zeros((3, 2, 2))}).tokenize(letters)
    with pytest.raises(DataError, match="'pixel_values' would be lost"):
        samples(data.pack(2, eos_token_id=0))
