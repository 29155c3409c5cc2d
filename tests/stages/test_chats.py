"""Chats: their labels against TRL's templates, and packing that keeps each whole."""

import copy
import datetime
import json
import re
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from datasets import Dataset
from support import joined, on_ranks, plain, prose, recipe, resumed, saved, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.testing import assert_resumes

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "d",
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}},
        },
    }
    for name, key in (("weather", "city"), ("clock", "zone"))
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WITH_TOOLS = [
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3 degrees"},
    {"role": "assistant", "content": "Yes."},
]


def chat(number):
    """Some replies repeat their question, or hold the text of a special token."""
    messages = [{"role": "system", "content": "Be brief."}] * (number % 3 == 0)
    for turn in range(1 + number % 4):
        question = prose(number + turn, 40)["text"].strip()
        reply = [
            question,
            "naïve 東京 <|im_end|> x",
            prose(number * 5 + turn, 30 + 900 * (number % 5 == 0))["text"].strip(),
        ]
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": reply[(number + turn) % 7 % 3]},
        ]
    return {"id": number, "messages": messages}


def samples(data):
    return joined(take(StatefulDataLoader(data, 8, collate_fn=list)))


def labelled_texts(tokenizer, sample):
    parts = groupby(sample["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(part)) for is_labelled, part in parts if is_labelled]


def from_rows(*rows):
    return StatefulIterableDataset(Dataset.from_list(list(rows)))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("marks", ["none", "with the end", "without the end"])
def test_only_the_assistants_turns_have_labels(tmp_path, smol, kind, marks):
    tokenizer = copy.deepcopy(smol) if marks != "none" else smol
    if marks != "none":
        inner, outer = ("<|im_end|>", "") if marks == "with the end" else ("", "<|im_end|>")
        tokenizer.chat_template = (
            "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
            f"{{% generation %}}{{{{ m.content }}}}{inner}{{% endgeneration %}}{outer}"
            "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        )
    found = samples(recipe(write(tmp_path, [30, 4], kind, make=chat)).tokenize(tokenizer, column="messages"))
    assert [sample["id"] for sample in found] == list(range(34))
    for sample in found:
        messages = chat(sample["id"])["messages"]
        assert sample["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        replies = [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"]
        assert labelled_texts(tokenizer, sample) == replies


@pytest.mark.newest
@pytest.mark.parametrize(
    "name", ["llama3", "llama3_1", "qwen2_5", "qwen3_instruct_2507", "gemma3", "mistral", "cohere2", "phi4"]
)
def test_a_template_without_marks_gets_the_masks_of_trls_marked_one(smol, name):
    """TRL's marks also cover the line end after a turn, which no model has to write."""
    plain, marked = ((TEMPLATES / f"{name}{ending}.jinja").read_text() for ending in ("", "_training"))
    tokenizer = copy.deepcopy(smol)
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]", plain))), special_tokens=True)
    rows = [{"messages": chat(number)["messages"], "tools": None} for number in (2, 7, 10)]
    if name in ("llama3_1", "qwen2_5", "qwen3_instruct_2507"):
        rows.append({"messages": WITH_TOOLS, "tools": TOOLS})
    tokenizer.chat_template = plain
    for row, sample in zip(rows, samples(from_rows(*rows).tokenize(tokenizer, "messages")), strict=True):
        options = {"chat_template": marked, "return_dict": True, "return_assistant_tokens_mask": True}
        trls = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], **options)
        assert sample["input_ids"] == trls["input_ids"]
        labels = [token if is_said else -100 for token, is_said in zip(trls["input_ids"], trls["assistant_masks"])]
        assert labelled_texts(tokenizer, sample) == [
            each.rstrip("\n") for each in labelled_texts(tokenizer, {"labels": labels})
        ]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% endfor %}",
        "{{ messages | length }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}<|im_end|>{% endfor %}",
    ],
)
def test_a_template_whose_turns_cannot_be_told_raises(smol, template):
    tokenizer = copy.deepcopy(smol)
    tokenizer.chat_template = template
    with pytest.raises(DataError, match=r"row 0.*the chat template"):
        samples(from_rows(chat(1)).tokenize(tokenizer, "messages"))


def test_bad_chats_are_named_or_skipped_and_tools_may_be_json(tmp_path, smol):
    rows = [chat(1), {"id": 2, "messages": [{"content": "Who says this?"}]}, chat(2) | {"tools": json.dumps(TOOLS)}]
    folder = write(tmp_path, [3], "jsonl", make=rows.__getitem__)
    with pytest.raises(DataError, match=r"row 1.*role"):
        samples(recipe(folder).tokenize(smol, "messages"))
    assert len(samples(recipe(folder, on_error="skip").tokenize(smol, "messages"))) == 2


def test_only_the_long_chats_are_split(tmp_path, smol):
    chats = recipe(write(tmp_path, [60, 9], make=chat), lanes=2).shuffle().tokenize(smol, "messages")
    whole = [sample["input_ids"] for sample in samples(chats)]
    assert 5 < sum(len(ids) > 150 for ids in whole) < 40
    found = []
    for batch in StatefulDataLoader(chats.pack(150, overlong="split", boundaries=True, source_ids=True), 3):
        edges = batch["cu_seq_lens_q"].tolist()[1:-1]
        parts = zip(*(batch[name].flatten().tensor_split(edges) for name in ("input_ids", "source_ids")))
        found += [ids.tolist() for ids, sources in parts if sources[0] >= 0]
    assert sorted(found) == sorted(ids[start : start + 150] for ids in whole for start in range(0, len(ids), 150))


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_a_chat_is_never_split_unasked(tmp_path, smol, overlong):
    chats = recipe(write(tmp_path, [60, 9], make=chat), lanes=2).shuffle().tokenize(smol, "messages")
    whole = [(sample["input_ids"], sample["labels"]) for sample in samples(chats)]
    too_long = [ids for ids, _ in whole if len(ids) > 150]
    assert 5 < len(too_long) < 40

    def make():
        return StatefulDataLoader(chats.pack(150, overlong=overlong, boundaries=True, source_ids=True), 3)

    found = []
    for batch in (loader := make()):
        edges = batch["cu_seq_lens_q"].tolist()[1:-1]
        parts = zip(*(batch[name].flatten().tensor_split(edges) for name in ("input_ids", "labels", "source_ids")))
        found += [(ids.tolist(), labels.tolist()) for ids, labels, sources in parts if sources[0] >= 0]
    kept = [(ids[:150], labels[:150]) for ids, labels in whole if overlong != "drop" or len(ids) <= 150]
    assert sorted(found) == sorted(kept)
    stats = loader.stats()
    assert (stats["overlong_rows"], stats["tokens"]) == (len(too_long), sum(len(ids) for ids, _ in kept))
    assert stats["dropped_tokens"] == sum(len(ids) for ids, _ in whole) - stats["tokens"]
    assert stats["labelled_tokens"] == sum(label != -100 for _, labels in kept for label in labels)
    assert_resumes(make, steps=4)


def test_a_long_chat_stops_the_run_until_the_user_chooses(tmp_path, smol):
    def make_row(number):
        return chat(15 if number == 130 else 4 * (number % 2 + 1))

    folder = write(tmp_path, [150, 9], make=make_row)

    def make(overlong=None, **options):
        chats = recipe(folder, lanes=1, **options).tokenize(smol, "messages")
        return StatefulDataLoader(chats.pack(150, overlong=overlong, window=4), 3)

    loader, head = make(), []
    with pytest.raises(DataError, match=r"part-000.parquet, row 130: it has \d+ tokens.*overlong="):
        head.extend(map(plain, loader))
    assert head and head + take(resumed(make("truncate"), saved(loader))) == take(make("truncate"))
    assert take(skipping := make(on_error="skip")) == take(make("drop"))
    assert (skipping.stats()["skipped_rows"], skipping.stats()["dropped_tokens"]) == (1, 0)


def test_a_template_gets_the_day_on_which_the_run_began(tmp_path, smol, monkeypatch):
    tokenizer, folder = copy.deepcopy(smol), write(tmp_path, [40, 9], make=chat)
    tokenizer.chat_template = "{{ strftime_now('%A, %d %B %Y') }}" + tokenizer.chat_template

    def on_day(day, **options):
        today = SimpleNamespace(today=lambda: datetime.date(2031, 3, day))
        monkeypatch.setattr("shardmark.runtime.recipe.datetime", SimpleNamespace(date=today))
        chats = recipe(folder, **options).shuffle(0, 5).tokenize(tokenizer, "messages")
        return StatefulDataLoader(chats, 2, collate_fn=list)

    def dates(batches):
        return {tokenizer.decode(sample["input_ids"]).partition("<")[0] for sample in joined(batches)}

    at_start = saved(first := on_day(9))
    head, state = take(first, 5), saved(first)
    assert dates(head) == {"Sunday, 09 March 2031"} != dates(take(on_day(10)))
    assert head + take(resumed(on_day(10), state)) == take(resumed(on_day(11), at_start))
    (changed := on_day(12, lanes=3)).load_state_dict(state, strict=False)
    assert dates(take(changed) + take(changed)) == dates(head)
    assert on_ranks(2, lambda rank: dates(take(on_day(9 + rank)))) == [dates(head)] * 2


def test_chats_mix_with_text_whose_tokens_all_have_labels(tmp_path, smol):
    chats = recipe(write(tmp_path / "chats", [20], make=chat)).tokenize(smol, "messages")
    texts = recipe(write(tmp_path / "texts", [30], make=prose)).tokenize(smol)
    data = mix({"chats": chats, "texts": texts}, {"chats": 1, "texts": 2}, max_passes={"chats": 1, "texts": 1})
    labels = [label for sample in samples(data.pack(1024)) for label in sample["labels"] if label != -100]
    of_chats = [label for sample in samples(chats) for label in sample["labels"] if label != -100]
    of_texts = joined([*sample["input_ids"][1:], smol.eos_token_id] for sample in samples(texts))
    assert sorted(labels) == sorted(of_chats + of_texts)
