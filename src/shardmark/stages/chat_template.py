"""Finds the tokens of a chat that the assistant says, each turn with the token that ends it.

A template may mark those with ``{% generation %}``. In any other they are found by rendering the chat up to each turn.
"""

import datetime
import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
CLOCK = "strftime_now"
"""The function with which a template asks transformers for today's date."""
_DATE_CODE = re.compile(r"(?<!\{)%-?[A-Za-z]")
_QUESTION = {"role": "user", "content": "Question?"}
_REPLY = {"role": "assistant", "content": "Reply."}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    options: dict[str, Any]  # for the template


class _Turns(NamedTuple):
    """How a template without marks writes a turn of the assistant."""

    header: str  # what stands in front of it, if asking for the generation prompt does not add that
    ending: str  # the special token that ends it, if there is one
    ends_last_turn: bool  # false if a model is to stop by beginning the next turn, which the last one lacks


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None) or not getattr(tokenizer, "is_fast", False):
            raise ValueError("To tokenize chats, pass a fast tokenizer of transformers that has a chat_template.")
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {number: token.content for number, token in added.items() if token.content.strip()}
        self._turns: dict[str, _Turns] = {}  # by the template's text

    @property
    def text(self) -> str:
        return str(self._tokenizer.chat_template)

    def encode(self, chat: Chat, date: datetime.date | None = None) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The ids, and for each whether the assistant says it. The template takes ``date`` for today."""
        template = self._tokenizer.get_chat_template(None, chat.tools)
        if date:
            chat = chat._replace(options=chat.options | {"chat_template": _on_day(template, date)})
        find = self._by_marks if _MARK.search(template) else self._by_turns
        ids, is_said = find(chat, self._turns_of(chat, template))
        if not is_said.any() and any(message["role"] == "assistant" for message in chat.messages):
            raise ValueError("the chat template leaves out all that the assistant says")
        return ids, is_said

    def _by_marks(self, chat: Chat, turns: _Turns) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Some templates end their marks in front of the token that ends the turn."""
        encoded = self._apply(chat, chat.messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        ids, is_said = np.array(encoded["input_ids"], np.int32), np.array(encoded["assistant_masks"], bool)
        for after in np.flatnonzero(is_said[:-1] & ~is_said[1:]) + 1:
            last = next((int(each) for each in ids[after - 1 :: -1] if self._tokenizer.decode(each).strip()), None)
            rest = after + (not self._tokenizer.decode(ids[after]).strip())  # which may be a space
            following = self._special.get(int(ids[rest])) if rest < len(ids) else None
            if following and (last not in self._special or following == turns.ending):
                is_said[after : rest + 1] = True
        return ids, is_said

    def _by_turns(self, chat: Chat, turns: _Turns) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        if not turns.ends_last_turn:
            raise ValueError("the chat template ends no last turn as it ends others. Mark them with {% generation %}")
        whole = self._apply(chat, chat.messages)
        encoded = self._tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        is_said = np.zeros(len(starts), bool)
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                start = self._start_of_turn(chat, number, whole, turns)
                is_said |= (stops > start) & (starts < self._end_of_turn(chat, number, whole, turns, start))
        return np.array(encoded["input_ids"], np.int32), is_said

    def _start_of_turn(self, chat: Chat, number: int, whole: str, turns: _Turns) -> int:
        """A generation prompt may hold more than a finished turn begins with, such as the opening of a thought."""
        if not number:  # nothing can be rendered in front of it, so its text is replaced
            other = [chat.messages[0] | {"content": "\0"}, *chat.messages[1:]]
            return _count_shared(self._apply(chat, other), whole)
        before = chat.messages[:number]
        prompt = self._apply(chat, before, add_generation_prompt=True) + turns.header
        start = _count_shared(prompt, whole)
        if start < len(prompt) and start < _count_shared(prompt, self._apply(chat, before).rstrip()):
            raise _rewrites_turns()
        return start

    def _end_of_turn(self, chat: Chat, number: int, whole: str, turns: _Turns, start: int) -> int:
        """A template may write the last turn in another way than an earlier one, or add something after it."""
        so_far = self._apply(chat, chat.messages[: number + 1])
        stop = len(so_far)
        if not whole.startswith(so_far):
            if not turns.ending or (found := whole.find(turns.ending, start)) < 0:
                raise _rewrites_turns()
            return found + len(turns.ending)
        if turns.ending and (found := whole.rfind(turns.ending, start, stop)) >= 0:
            return found + len(turns.ending)
        return len(so_far.rstrip()) if turns.ending else stop

    def _turns_of(self, chat: Chat, template: str) -> _Turns:
        if template not in self._turns:
            plain = chat._replace(options={})
            asked = self._apply(plain, [_QUESTION])
            before, _, after = self._apply(plain, [_QUESTION, _REPLY, _QUESTION]).partition(_REPLY["content"])
            has_prompt = self._apply(plain, [_QUESTION], add_generation_prompt=True) != asked
            header = "" if has_prompt else before[_count_shared(asked, before) :].rstrip(" ")
            after_last = self._apply(plain, [_QUESTION, _REPLY]).partition(_REPLY["content"])[2]
            ending = self._ending_of(after[: _count_shared(after, after_last)])
            self._turns[template] = _Turns(header, ending, bool(ending) or not self._ending_of(after))
        return self._turns[template]

    def _ending_of(self, text: str) -> str:
        """The special token that a text begins with. Of several in a row, the last that ends something."""
        ending, text = "", text.lstrip()
        while token := max(filter(text.startswith, self._special.values()), key=len, default=""):
            if ending and "end" not in token.lower():
                break
            ending, text = token, text.removeprefix(token)
        return ending

    def _apply(self, chat: Chat, messages: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            messages, tools=chat.tools, tokenize=tokenize, **chat.options | options
        )


@lru_cache(maxsize=16)
def _on_day(template: str, date: datetime.date) -> str:
    """The template, after a macro that takes the place of transformers' clock. A template can be given no function."""
    codes = sorted(set(_DATE_CODE.findall(template)))
    filled_in = "".join(f".replace({json.dumps(code)}, {json.dumps(date.strftime(code))})" for code in codes)
    return f"{{% macro {CLOCK}(format) %}}{{{{ format{filled_in} }}}}{{% endmacro %}}\n{template}"


def _count_shared(first: str, second: str) -> int:
    """The characters with which both texts begin."""
    if second.startswith(first):
        return len(first)
    return next((at for at, pair in enumerate(zip(first, second)) if pair[0] != pair[1]), len(second))


def _rewrites_turns() -> ValueError:
    return ValueError(
        "the chat template rewrites earlier turns, so the assistant's cannot be told. Mark them with {% generation %}"
    )
