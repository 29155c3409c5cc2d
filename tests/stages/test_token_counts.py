"""What ``stats()`` says of tokens, against the delivered samples; and what ``overlong`` leaves of long documents."""

import numpy as np
import pytest
from support import joined, prose, recipe, resumed, saved, take, write

from shardmark import StatefulDataLoader, mix
from shardmark.testing import assert_resumes

EOS, PAD = 300, 301


def group_texts(batch):
    ids = joined(batch["input_ids"])
    rows = [ids[start : start + 700] for start in range(0, len(ids) - 699, 700)]
    return {"input_ids": rows, "labels": rows}


def padded(row):
    ids = list(row["text"].encode())[:150]
    room = 150 - len(ids)
    return {
        "input_ids": ids + [PAD] * room,
        "attention_mask": [1] * len(ids) + [0] * room,
        "labels": ids + [-100] * room,
    }


def tokenized(data):
    return data.tokenize(str.encode).select_columns("input_ids")


def packed(data, **options):
    return tokenized(data).pack(128, eos_token_id=EOS, pad_token_id=PAD, **options)


RECIPES = {
    "tokenize": tokenized,
    "map": lambda data: data.map(padded),
    "map to arrays": lambda data: data.map(padded).with_format("numpy"),
    "map of tables": lambda data: data.map(padded).with_format("arrow").map(lambda table: table, batched=True),
    "truncation": lambda data: tokenized(data).map(lambda row: {"input_ids": row["input_ids"][:100]}),
    "batched map": lambda data: tokenized(data).map(group_texts, batched=True, batch_size=9),
    "apply": lambda data: tokenized(data).apply(
        lambda rows: [{"input_ids": row["input_ids"] * 2} for row in rows[1:]], 5
    ),
    "pack": lambda data: packed(data, labels=True),
    "shifted": lambda data: packed(data, shift=True, position_ids=True),
    "whole": lambda data: packed(data, mode="whole"),
    "whole and mapped": lambda data: packed(data, mode="whole").map(lambda row: {"weight": 1}),
    "whole and a table": lambda data: (
        packed(data, mode="whole").with_format("arrow").map(lambda table: table, batched=True, batch_size=1)
    ),
    "by length": lambda data: tokenized(data).batch_by_length(2000, pad_token_id=PAD),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("prose"), [130, 3, 40], make=prose)


@pytest.mark.parametrize("name", RECIPES)
def test_tokens_are_counted_as_they_are_delivered(folder, name):
    def make():
        data = mix({"a": recipe(folder).take(20), "b": recipe(folder)}, {"a": 1, "b": 3})
        return StatefulDataLoader(RECIPES[name](data), 2, collate_fn=list, lanes=2)

    samples = joined(take(first := make(), 5))
    samples += joined(take(second := resumed(make(), saved(first)), 7))
    ids, labels = (
        np.concatenate([np.ravel(sample.get(key, [])) for sample in samples]) for key in ("input_ids", "labels")
    )
    stats = second.stats()
    assert (stats["tokens"], stats["labelled_tokens"]) == ((ids != PAD).sum(), (labels != -100).sum())
    assert stats["tokens/a"] + stats["tokens/b"] == stats["tokens"] > 2 * stats["tokens/a"] > 0


@pytest.mark.parametrize("mode", ["concat", "whole"])
@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_an_overlong_document_is_split_truncated_or_dropped(folder, mode, overlong):
    def make():
        data = tokenized(recipe(folder, lanes=1))
        options = {"eos_token_id": EOS, "pad_token_id": PAD, "remainder": "pad", "window": 5}
        return StatefulDataLoader(data.pack(300, mode, overlong=overlong, **options), 2)

    documents = [[*prose(number)["text"].encode(), EOS] for number in range(173)]
    assert {299, 300, 301} & set(map(len, documents))
    cut = {"split": lambda ids: ids, "truncate": lambda ids: ids[:300], "drop": lambda ids: ids * (len(ids) <= 300)}
    expected = joined(map(cut[overlong], documents))
    batches = take(loader := make())
    found = [token for batch in batches for token in joined(batch["input_ids"]) if token != PAD]
    assert found == expected if mode == "concat" else sorted(found) == sorted(expected)
    assert loader.stats()["dropped_tokens"] == len(joined(documents)) - len(expected)
    assert loader.stats()["overlong_rows"] == sum(cut[overlong](ids) != ids for ids in documents)
    assert_resumes(make, steps=30, cuts=[0, 1, 7, 14, 29])
