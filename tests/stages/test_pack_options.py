"""Tokenizers of other libraries, and the options of pack that shape labels and separators."""

import io
from itertools import chain

import numpy as np
import pytest
import sentencepiece
import tiktoken
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROSE, prose, recipe, resumed, saved, stream, take, write
from transformers import LlamaConfig, LlamaForCausalLM

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.testing import assert_resumes


def tiktoken_encoding(size):
    ranks = {bytes([byte]): byte for byte in range(256)}
    for pair in dict.fromkeys(PROSE.encode()[at : at + 2] for at in range(size)):
        ranks.setdefault(pair, len(ranks))
    return tiktoken.Encoding(
        "pairs", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 9999}
    )


def sentencepiece_processor(size):
    sentences, model = iter(prose(number)["text"] for number in range(300)), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=size, minloglevel=2
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def with_special(number):
    return {"text": prose(number)["text"] + " <|endoftext|>" * (number % 9 == 0)}


@pytest.mark.parametrize("library", ["tiktoken", "sentencepiece", "tokenizers", "function", "array"])
def test_a_tokenizer_of_any_library(tmp_path, gpt2, library):
    make, encode, eos = {
        "tiktoken": (tiktoken_encoding, lambda own, text: own.encode(text, disallowed_special=()), 9999),
        "sentencepiece": (sentencepiece_processor, lambda own, text: own.encode(text), 2),
        "tokenizers": (lambda size: gpt2.backend_tokenizer, lambda own, text: own.encode(text).ids, None),
        "function": (lambda size: lambda text: [ord(char) % size for char in text], lambda own, text: own(text), None),
        "array": (lambda size: lambda text: np.arange(len(text)) + size, lambda own, text: own(text).tolist(), None),
    }[library]
    tokenizer, data = make(300), recipe(write(tmp_path, [90, 7], make=with_special), lanes=1)
    expected = [encode(tokenizer, with_special(number)["text"]) for number in range(97)]
    loader = StatefulDataLoader(
        data.tokenize(tokenizer), None, num_workers=1, multiprocessing_context="spawn" if eos else None
    )
    assert [row["input_ids"] for row in take(loader)] == expected
    if eos:
        assert next(iter(data.tokenize(tokenizer).pack(1024)))["input_ids"][len(expected[0])] == eos
    if library != "tokenizers":
        with pytest.raises(StateMismatchError, match="tokenize"):
            resumed(StatefulDataLoader(data.tokenize(make(400)), None), saved(loader))


def test_a_function_that_knows_only_its_own_words(tmp_path):
    words = {"row": 1, "word": 2, "end": 3} | {str(number): 4 for number in range(30)}
    data = recipe(write(tmp_path, [40]), lanes=1).tokenize(lambda text: [words[word] for word in text.split()])
    with pytest.raises(DataError, match=r"row 30.*KeyError"):
        list(data.pack(8, eos_token_id=0))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return stream(write(tmp_path_factory.mktemp("rows"), [150, 40]))


@given(st.data())
@settings(max_examples=25)
def test_packed_tokens_and_shifted_labels(rows, data):
    period, seq_len = data.draw(st.sampled_from([1, 2, 9, 40])), data.draw(st.sampled_from([1, 4, 16, 64, 500]))
    bos, eos = data.draw(st.sampled_from([None, 1])), data.draw(st.sampled_from([False, 0, 2]))
    apart = data.draw(st.booleans())

    def tokens(number):
        return [100 * (number + 1) + index for index in range((number + 1) % period + (period == 1))]

    def make():
        source = StatefulIterableDataset(rows, lanes=1).map(lambda row: {"input_ids": tokens(row["id"])})
        options = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": 9, "remainder": "pad"}
        return StatefulDataLoader(source.pack(seq_len, shift=True, position_ids=apart, **options), 1)

    documents = [[1] * (bos is not None) + tokens(number) + [eos] * (eos is not False) for number in range(190)]
    ids = list(chain.from_iterable(documents))
    labels = [label for each in documents if each for label in (*each[1:], -100)] if apart else [*ids[1:], -100]
    padding, batches = -len(ids) % seq_len, take(make())
    assert [token for batch in batches for token in batch["input_ids"][0]] == ids + [9] * padding
    assert [label for batch in batches for label in batch["labels"][0]] == labels + [-100] * padding
    assert_resumes(make, steps=200, cuts=[1, 64 // seq_len, 128 // seq_len])
    take(late := make(), len(batches) - 1)
    assert take(resumed(make(), saved(late))) == batches[-1:]


def test_bos_is_not_doubled(tmp_path):
    data = recipe(write(tmp_path, [4]), lanes=1).map(lambda row: {"input_ids": [1, 5][row["id"] % 2 :]})
    assert next(iter(data.pack(8, bos_token_id=1, eos_token_id=False)))["input_ids"].tolist() == [1, 5] * 4


@pytest.mark.parametrize("mode", ["concat", "whole"])
def test_packed_documents_do_not_attend_to_each_other(tmp_path, gpt2, mode):
    data = recipe(write(tmp_path, [20], make=lambda number: prose(number, 100)), lanes=1).tokenize(gpt2)
    [batch] = take(StatefulDataLoader(data.pack(128, mode, position_ids=True, shift=True)), 1)
    ids, positions, labels = (torch.tensor(batch[name]) for name in ("input_ids", "position_ids", "labels"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(gpt2), initializer_range=0.5, use_cache=False, **sizes)).eval()
    starts = (positions[0] == 0).nonzero()[1:, 0].tolist()
    alone = torch.cat([model(part).logits for part in ids.tensor_split(starts, dim=1)], dim=1)
    assert len(starts) >= 2
    torch.testing.assert_close(model(ids, position_ids=positions).logits, alone, atol=1e-3, rtol=0)
    assert not torch.allclose(model(ids).logits, alone, atol=1e-1)
    assert all(labels[0, start - 1] == -100 for start in starts)
