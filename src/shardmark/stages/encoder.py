"""Turns text into ids by the fastest way that gives the tokenizer's own ids.

A faster encoder is compared with the tokenizer on hard texts before it is used, and on a sample of the data after.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shardmark.order.seeds import digest
from shardmark.stages.tokenizers import AnyTokenizer

Encoded = tuple[NDArray[np.int32], NDArray[np.int64]]
"""All documents' ids end to end, and the offsets at which they begin and end."""
Encode = Callable[[list[str]], Encoded]

_FIXED = ("Hello, world! It's 12345 o'clock.", " two  spaces\n\n\ttab ", "Ünïcödé 日本語 😀")  # in fingerprints: keep
_HARD = (
    *_FIXED,
    *("", " ", "\n", "a", "   lead", "trail   ", "\r\n\r\n", " \n \n  x", "\0\x04\x1c\x1f\x7f\x85\xa0\xad"),
    *("I'LL we'Ve don\u2019t 'tis ''s", "3.14 1,000,000 0x1F ٣٤٥ ²½ Ⅷ", "camelCase snake_case ALLCAPS ǅ İß\u017f"),
    *("e\u0301 é ﬁ Å \uff21\uff11", "\ufeff\u200b\u200d\u2028\u3000\ufffd", "👩‍👩‍👧 🇩🇪 \U0010ffff", "▁Ġ ##ing"),
    *("العربية עברית हिन्दी ภาษาไทย 한국어 Ελλάς русский", "def f(x):\n    return {'a': [x ** 2]}  # ok\n\n"),
    *("https://example.org/a?b=c&d=%20", "=" * 300, " " * 300 + "x", "ab" * 2000, "word " * 3000),
)
_FIRST_CHECKS = 32  # documents; after them, one character in so many is checked:
_CHECK_EVERY = 1000
_MOST_CHECKED = 50_000  # characters of a document, since the tokenizer needs hundreds of bytes for each


class Disagreement(Exception):
    """The fast ids of a document are not the tokenizer's."""

    def __init__(self, document: int) -> None:
        self.document = document


class Encoder:
    def __init__(self, tokenizer: Any, fast: bool) -> None:
        self.tokenizer = tokenizer
        self.own = AnyTokenizer(tokenizer)
        self.fast = fast
        self._behaviour: object = None
        self._checked = self._unchecked = 0
        self.refresh()

    def refresh(self) -> None:
        """Build now, so that forked workers inherit the result; again if the tokenizer was changed since."""
        self.own.refresh()
        size = len(self.tokenizer) if hasattr(self.tokenizer, "__len__") else 0
        behaviour = size, self.own.settings, self.own.probe(_FIXED)
        if behaviour != self._behaviour:
            self._behaviour = behaviour
            self.identity = digest(self.own.vocabulary(), self.own.probe(_FIXED))
            self.name, self._encode = self._choose()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encode": None}

    def encode(self, texts: list[str]) -> Encoded:
        if self._encode is None:
            self.name, self._encode = self._choose()
        ids, offsets = self._encode(texts)
        if self.name != "own":
            self._spot_check(texts, (ids, offsets))
        return ids, offsets

    def _spot_check(self, texts: list[str], encoded: Encoded) -> None:
        self._unchecked += sum(map(len, texts))
        index = self._checked % len(texts)
        text = texts[index][:_MOST_CHECKED]
        is_due = self._checked < _FIRST_CHECKS or self._unchecked > _CHECK_EVERY * len(text)
        if not is_due:
            return
        self._checked += 1
        self._unchecked = 0
        ids, offsets = encoded
        fast_ids = ids[offsets[index] : offsets[index + 1]] if text == texts[index] else self._encode([text])[0]
        if fast_ids.tolist() != self.own.ids([text])[0]:
            raise Disagreement(index)

    def _choose(self) -> tuple[str, Encode]:
        backend = getattr(self.tokenizer, "backend_tokenizer", self.tokenizer)
        if self.fast and hasattr(backend, "encode_batch_fast"):  # which tokenizers 1.0 lacks, and is fast without
            added = [token.content for token in backend.get_added_tokens_decoder().values()][:500]
            hard = [*_HARD, *(f"{token}a {token} b{token}" for token in added)]
            expected = _flat(self.own.ids(hard))
            for name, build in (("fastokens", self._with_fastokens), ("tokenizers", self._without_offsets)):
                with suppress(Exception):  # not installed, or it does not take this tokenizer
                    encode = build(backend)
                    ids, offsets = encode(hard)
                    if np.array_equal(ids, expected[0]) and np.array_equal(offsets, expected[1]):
                        return name, encode
                logging.getLogger("shardmark").info("%s is missing or does not match the tokenizer", name)
        return "own", lambda texts: _flat(self.own.ids(texts))

    def _with_fastokens(self, backend: Any) -> Encode:
        import fastokens

        if backend.truncation or backend.padding:
            raise NotImplementedError
        # From the live object: a tokenizer.json can disagree with what transformers made of it.
        encoder = fastokens.Tokenizer.from_json_str(backend.to_str())
        literal = backend.encode_special_tokens

        def encode(texts: list[str]) -> Encoded:
            try:
                ids, offsets = encoder.encode_batch_flat(texts, True, literal)
            except ValueError:  # a byte that the vocabulary lacks, as SmolLM2's does; the tokenizer has its own rule
                if len(texts) == 1:
                    return _flat(self.own.ids(texts))
                return _flat([encode([text])[0].tolist() for text in texts])
            return np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)

        return encode

    def _without_offsets(self, backend: Any) -> Encode:
        def encode(texts: list[str]) -> Encoded:
            if backend.truncation or backend.padding:  # left on by a call elsewhere; its own call resets that
                return _flat(self.own.ids(texts))
            return _flat([encoding.ids for encoding in backend.encode_batch_fast(texts)])

        return encode


_shared: "WeakValueDictionary[tuple[int, bool], Encoder]" = WeakValueDictionary()


def encoder_for(tokenizer: Any, fast: bool) -> Encoder:
    """The one of this tokenizer, for all recipes. Each takes most of a second and tens of megabytes to build."""
    key = id(tokenizer), fast  # an encoder keeps its tokenizer alive, so no other can get that id
    encoder = _shared[key] = _shared.get(key) or Encoder(tokenizer, fast)
    return encoder


def _flat(documents: list[list[int]]) -> Encoded:
    offsets = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    return np.fromiter(chain.from_iterable(documents), np.int32, offsets[-1]), offsets
