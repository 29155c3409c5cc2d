"""Tokenizing and packing, against the tokenizer itself and plain Python."""

import random
from collections import Counter

import pytest
import torch
from support import PROSE, prose, recipe, take, write
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from shardmark import DataError, StatefulDataLoader
from shardmark.stages import encoder
from shardmark.testing import assert_resumes

ODD = ["", " ", "a<|endoftext|>b", "<|im_start|>x", "naïve 東京 🙂\r\n", "1234567 x\x04y", "</s> [SEP]"]


def documents(folder, lengths, kind="parquet", **options):
    def make(i):
        return {
            "input_ids": [i + 1] * lengths[i],
            "mask": [j % 2 for j in range(lengths[i])],
            "title": "t",
            "tags": [7],
        }

    return recipe(write(folder, [len(lengths)], kind, make=make), **options)


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("openai-community/gpt2", {"fastokens"}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"fastokens"}),
        ("google-t5/t5-small", {"tokenizers"}),
        ("google-bert/bert-base-uncased", {"tokenizers"}),
    ],
)
def test_ids_are_the_tokenizers_own(tmp_path, tokenizer_folder, name, used):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(name))
    texts = ODD + [prose(i, 2000)["text"] for i in range(150)]
    data = recipe(write(tmp_path, [len(texts)], make=lambda i: {"id": i, "body": texts[i]}))
    for fast in (True, False):
        loader = StatefulDataLoader(data.tokenize(tokenizer, "body", fast=fast), 4, collate_fn=list, num_workers=2)
        got = {sample["id"]: sample for batch in loader for sample in batch}
        assert got == {i: {"id": i, "input_ids": tokenizer(text)["input_ids"]} for i, text in enumerate(texts)}
        assert loader.explain().partition("encoders: ")[2].split()[0] in (used if fast else {"own"})


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_other_kinds_of_tokenizer(tmp_path, gpt2, kind):
    data = recipe(write(tmp_path, [5], kind), lanes=1)
    expected = [gpt2(row["text"])["input_ids"] for row in data]
    for tokenizer in (gpt2.backend_tokenizer, lambda text: gpt2(text)):
        assert [row["input_ids"] for row in data.tokenize(tokenizer)] == expected


def test_spawned_workers_build_their_own_encoder(tmp_path, gpt2):
    data = recipe(write(tmp_path, [60], make=prose)).tokenize(gpt2).pack(32)
    assert take(StatefulDataLoader(data, 4, num_workers=1, multiprocessing_context="spawn")) == take(
        StatefulDataLoader(data, 4)
    )


def test_a_tokenizer_that_differs_on_hard_strings_keeps_its_ids(tmp_path, gpt2):
    class Stripping:
        backend_tokenizer = gpt2.backend_tokenizer

        def __call__(self, text):
            return gpt2(text.strip())

    data = recipe(write(tmp_path, [1], make=lambda i: {"text": " padded "})).tokenize(Stripping())
    assert list(data) == [{"input_ids": gpt2("padded")["input_ids"]}]


def test_a_difference_on_real_documents_is_caught_as_it_runs(tmp_path, gpt2):
    class Censoring:
        backend_tokenizer = gpt2.backend_tokenizer

        def __call__(self, text):
            return gpt2(text.replace("secret", ""))

    folder = write(tmp_path, [20_000], group=1000, make=lambda i: {"text": "a secret" if i > 9000 else "a day"})
    assert encoder.Encoder(Censoring(), fast=True).name == "fastokens"
    with pytest.raises(DataError, match=r"part-000.parquet, row \d+.*fast=False"):
        take(StatefulDataLoader(recipe(folder, lanes=1).tokenize(Censoring()), 64))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_concat_carries_tokens_over(tmp_path, kind):
    lengths = [5, 7, 30, 3, 12]
    documents(tmp_path, lengths, kind)

    def make():
        return StatefulDataLoader(recipe(tmp_path, lanes=1).pack(8, eos_token_id=0, columns=()))

    flat = [token for i, length in enumerate(lengths) for token in [i + 1] * length + [0]]
    assert take(make()) == [{"input_ids": [flat[at : at + 8]]} for at in range(0, 56, 8)]
    assert_resumes(make)


def test_packed_text_loses_under_one_sequence_a_lane(tmp_path, gpt2):
    data = recipe(write(tmp_path, [300, 200], make=prose)).shuffle().tokenize(gpt2).pack(64)
    batches = list(StatefulDataLoader(data, 4))
    assert all(batch.keys() == {"input_ids"} and batch["input_ids"].dtype == torch.int64 for batch in batches)
    got = Counter(torch.cat([batch["input_ids"] for batch in batches]).flatten().tolist())
    everything = Counter(
        token for i in range(500) for token in [*gpt2(prose(i)["text"])["input_ids"], gpt2.eos_token_id]
    )
    assert not got - everything
    assert (everything - got).total() < 8 * 64
    assert_resumes(lambda: StatefulDataLoader(data, 4), cuts=[1, 50, 99])


def test_eos_is_not_doubled_where_the_tokenizer_adds_it(tmp_path, tokenizer_folder):
    t5 = AutoTokenizer.from_pretrained(tokenizer_folder("google-t5/t5-small"))
    data = recipe(write(tmp_path, [3], make=lambda i: {"text": "the"}), lanes=1).tokenize(t5).pack(6)
    assert take(data) == [{"input_ids": t5("the")["input_ids"] * 3}]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_positions_labels_and_other_columns(tmp_path, kind):
    data = documents(tmp_path, [2, 0, 4, 2], kind, lanes=1)
    assert take(data.pack(6, eos_token_id=9, position_ids=True, labels=True)) == [
        {
            "input_ids": [1, 1, 9, 9, 3, 3],
            "mask": [0, 1, 1, 0, 0, 1],
            "position_ids": [0, 1, 2, 0, 0, 1],
            "labels": [-100, 1, 9, -100, -100, 3],
        },
        {
            "input_ids": [3, 3, 9, 4, 4, 9],
            "mask": [0, 1, 1, 0, 1, 1],
            "position_ids": [0, 1, 2, 0, 1, 2],
            "labels": [-100, 3, 9, -100, 4, 9],
        },
    ]
    whole = take(data.pack(7, "whole", eos_token_id=9, pad_token_id=0, position_ids=True, labels=True))
    assert sorted(whole, key=str) == [
        {
            "input_ids": [1, 1, 9, 4, 4, 9, 9],
            "mask": [0, 1, 1, 0, 1, 1, 0],
            "position_ids": [0, 1, 2, 0, 1, 2, 0],
            "labels": [-100, 1, 9, -100, 4, 9, -100],
        },
        {
            "input_ids": [3, 3, 3, 3, 9, 0, 0],
            "mask": [0, 1, 0, 1, 1, 0, 0],
            "position_ids": [0, 1, 2, 3, 4, 0, 1],
            "labels": [-100, 3, 3, 3, 9, -100, -100],
        },
    ]


def test_given_labels_keep_their_mask(tmp_path):
    folder = write(tmp_path, [2], make=lambda i: {"input_ids": [5, 6, 7], "labels": [-100, -100, 7 if i else -100]})
    [sample] = take(recipe(folder, lanes=1).pack(8, eos_token_id=9))
    assert sample["labels"] == [-100] * 6 + [7, 9]


def test_whole_cuts_only_longer_documents_and_loses_nothing(tmp_path):
    lengths = [5, 7, 30, 3, 12] * 20
    samples = take(documents(tmp_path, lengths).pack(8, "whole", eos_token_id=999, pad_token_id=0))
    for i, length in enumerate(lengths):
        counts = sorted((n for sample in samples if (n := sample["input_ids"].count(i + 1))), reverse=True)
        assert counts == [8] * (length // 8) + [length % 8]


def test_whole_pads_prose_by_under_two_percent(tmp_path, gpt2):
    def page(i):
        start = i * 7919 % (len(PROSE) - 8000)
        return {"text": PROSE[start : start + min(6000, int(random.Random(i).lognormvariate(7.5, 0.8)))]}

    data = recipe(write(tmp_path, [12_000], group=500, make=page)).shuffle().tokenize(gpt2)
    tokens = torch.cat(
        [batch["input_ids"] for batch in StatefulDataLoader(data.pack(2048, "whole", pad_token_id=-1), 8)]
    )
    assert (tokens == -1).float().mean() < 0.02


@pytest.mark.parametrize("mode", ["concat", "whole"])
def test_a_packed_documents_loss_equals_its_loss_alone(tmp_path, gpt2, mode):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(gpt2), initializer_range=0.3, use_cache=False, **sizes)).eval()
    data = recipe(write(tmp_path, [30], make=lambda i: prose(i, 80)), lanes=1).tokenize(gpt2)
    batch = StatefulDataLoader(data.pack(64, mode, position_ids=True, labels=True), 2).peek()
    alone = []
    with torch.no_grad():
        for ids, positions, labels in zip(batch["input_ids"], batch["position_ids"], batch["labels"]):
            cuts = (positions == 0).nonzero().flatten()[1:]
            for document, real in zip(ids.tensor_split(cuts), labels.tensor_split(cuts)):
                if (real != -100).any():
                    alone += [model(document[None], labels=document[None]).loss] * (len(document) - 1)
        expected = torch.stack(alone).mean().item()
        assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-4)
        assert not torch.allclose(model(batch["input_ids"]).logits, model(**batch).logits, atol=0.1)  # positions matter


def test_mistakes_are_named(tmp_path, gpt2):
    data = recipe(write(tmp_path, [5], make=lambda i: {"text": None if i == 3 else "a"}), lanes=1)
    with pytest.raises(DataError, match=r"row 3.*NoneType, not text"):
        list(data.tokenize(gpt2))
    assert len(list(recipe(tmp_path, on_error="skip").tokenize(gpt2))) == 4
    with pytest.raises(DataError, match="no column 'body'"):
        list(data.tokenize(gpt2, "body"))
    with pytest.raises(ValueError, match="eos_token_id"):
        data.pack(8)
    with pytest.raises(DataError, match="tokenize first"):
        list(data.pack(8, eos_token_id=0))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("column", ["labels", "loss_mask"])
@pytest.mark.parametrize(("odd", "value"), [(0, [1]), (70, [1] * 9), (70, None)])
def test_one_row_with_a_wrong_mask_is_a_bad_row_and_costs_no_other_its_mask(tmp_path, kind, column, odd, value):
    def document(number):
        tokens = 2 + number % 5
        return {"input_ids": [5] * tokens, column: value if number == odd else [-100] * tokens}

    folder = write(tmp_path, [150], kind, make=document)
    with pytest.raises(DataError, match=f"row {odd}: cannot be packed"):
        take(recipe(folder, lanes=1).pack(16, eos_token_id=9))
    loader = StatefulDataLoader(recipe(folder, lanes=1, on_error="skip").pack(16, eos_token_id=9), None)
    assert {mask for sample in take(loader) for mask in sample[column]} == {-100}
    assert loader.stats()["skipped_rows"] == 1
