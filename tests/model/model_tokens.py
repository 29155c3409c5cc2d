"""Cases with token files, chats, and the options of ``pack`` for those. Each is made from an ordinary case."""

import itertools
import random
import re
from dataclasses import dataclass, replace

from datasets import IterableDataset
from model_cases import Steps
from model_draws import draw_numbered_case, is_quick
from model_files import EOS, FEATURES, Source, generate, row_from_words, tokens_of
from model_steps import GroupTexts, Mix, Pack, Repeat, Shuffle, Skip, Split, Take, Tokenize
from token_files import ENDINGS, LAYOUTS, as_stored, write_tokens

from shardmark import load_tokens


@dataclass(frozen=True)
class TokenSource(Source):
    """Its files hold the rows' tokens, or else the bytes of their texts, of which a first ``map`` makes rows again."""

    holds_bytes: bool = True

    def paths(self, folder):
        ending = ENDINGS.get(self.format, "bin")
        return [folder / f"source-{self.number}" / f"part-{i:03d}.{ending}" for i in range(len(self.files))]

    def write(self, folder):
        encode = (lambda text: list(text.encode())) if self.holds_bytes else tokens_of
        for number, path in enumerate(self.paths(folder)):
            documents = [as_stored(self.format, encode(row["text"]), EOS) for row in self.rows_of(number)]
            write_tokens(path, self.format, documents, "<u2" if self.holds_bytes else "<u4")

    def stream(self, folder):
        return IterableDataset.from_generator(
            generate, FEATURES, {"source": self, "file_numbers": range(len(self.files))}
        )

    def for_shardmark(self, folder, lanes):
        dtype = None if self.format == "megatron" else "uint16" if self.holds_bytes else "uint32"
        data = load_tokens(self.paths(folder), dtype=dtype, eos_token_id=EOS, lanes=lanes)
        return data.map(_as_row, remove_columns="input_ids", features=FEATURES) if self.holds_bytes else data


def _as_row(document):
    return row_from_words(bytes(each for each in document["input_ids"] if each != EOS).decode().split())


class ChatTokenizer:
    """The model's tokenizer, with a template. The model's tokens are too large for a real vocabulary."""

    is_fast, chat_template, model_max_length = True, "words", 0
    added_tokens_decoder = {}  # noqa: RUF012

    def get_chat_template(self, name, tools):
        return self.chat_template

    def apply_chat_template(self, messages, add_generation_prompt=False, **options):
        return (
            "".join(f"[{each['role']}] {each['content']} " for each in messages)
            + "[assistant] " * add_generation_prompt
        )

    def __call__(self, text, **options):
        if isinstance(text, list):
            return {"input_ids": [self(each)["input_ids"] for each in text]}
        words = list(re.finditer(r"(\d+):\S*", text))
        return {"input_ids": [int(word[1]) for word in words], "offset_mapping": [word.span() for word in words]}


def tokenize_as_chat(data):
    def as_chat(row):
        return {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": row["text"]}]}

    return data.map(as_chat, remove_columns="text").tokenize(ChatTokenizer(), "messages")


def draw_token_case(number):
    """None unless all its steps are a recipe's, as token files need."""
    case, rng = draw_numbered_case(number), random.Random(number)
    program = case.program
    if not isinstance(program.combination, Mix | None) or any(
        each.steps.chain for each in (program, *program.branches)
    ):
        return None
    has_pack = bool(program.find(Pack))
    needs_no_text = all(
        isinstance(step, Shuffle | Take | Skip | Split | Repeat | Tokenize | Mix | Pack)
        for path in program.paths()
        for step in path
    )
    holds_bytes = not (has_pack and needs_no_text)
    is_chat = has_pack and holds_bytes and rng.random() < 0.6
    may_cut = not program.is_endless and not program.find(GroupTexts)

    def changed(step):
        if isinstance(step, Tokenize):
            return replace(step, how=tokenize_as_chat if is_chat else None if holds_bytes else _as_it_is)
        if isinstance(step, Pack):
            overlong = rng.choice(["truncate", "drop"]) if may_cut and step.mode == "whole" else "split"
            mode = "whole" if is_chat else step.mode  # the only way in which chats are packed
            return replace(step, mode=mode, overlong=overlong, boundaries=rng.random() < 0.5)
        return step

    def with_changed_steps(owner):
        return replace(owner, steps=Steps((), tuple(map(changed, owner.steps.recipe))))

    branches = []
    for branch in program.branches:
        source = TokenSource(**vars(branch.source) | {"format": rng.choice(LAYOUTS)}, holds_bytes=holds_bytes)
        branches.append(replace(with_changed_steps(branch), source=source))
    return replace(case, program=replace(with_changed_steps(program), branches=tuple(branches)))


def _as_it_is(data):
    return data


def quick_token_numbers(count):
    """Two in three end in ``pack``."""
    cases = ((number, draw_token_case(number)) for number in itertools.count())
    wanted = (
        number for number, case in cases if case and is_quick(case) and (case.program.find(Pack) or number % 4 == 0)
    )
    return list(itertools.islice(wanted, count))
