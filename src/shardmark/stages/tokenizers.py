"""One interface to the tokenizers of several libraries. They are told apart by their methods, and never imported."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any


class AnyTokenizer:
    """Of transformers, tokenizers, tiktoken or SentencePiece, or a function from text to ids."""

    def __init__(self, original: Any) -> None:
        self._uncompiled = original if hasattr(original, "compile") and hasattr(original, "to_str") else None
        self.settings: str | None = None  # a digest of those that were compiled
        self.original = original
        self.refresh()
        original = self.original
        self._is_tiktoken = hasattr(original, "encode_ordinary")
        self._is_sentencepiece = hasattr(original, "serialized_model_proto")
        is_known = self._is_tiktoken or self._is_sentencepiece or hasattr(original, "encode_batch")
        if isinstance(original, str) or not (is_known or callable(original)):
            raise TypeError(
                "tokenize needs a tokenizer object, such as AutoTokenizer.from_pretrained(name) gives, "
                "or a function from text to ids."
            )

    def refresh(self) -> None:
        """From tokenizers 1.0 on, only a compiled copy can encode, and later edits do not reach that."""
        settings = self._uncompiled and hashlib.sha256(self._uncompiled.to_str().encode()).hexdigest()
        if self._uncompiled and settings != self.settings:
            self.original, self.settings = self._uncompiled.compile(), settings

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        original = self.original
        if hasattr(original, "model_max_length"):  # one of transformers
            return list(original(list(texts), return_attention_mask=False, verbose=False)["input_ids"])
        if self._is_tiktoken:  # to which the name of a special token in a document is mere text
            return list(map(original.encode_ordinary, texts))
        if self._is_sentencepiece:
            return [original.encode(text, out_type=int) for text in texts]
        return [_as_ids((original if callable(original) else original.encode)(text)) for text in texts]

    def probe(self, texts: Sequence[str]) -> list[list[int]]:
        """As ``ids``, for texts of ours. A function need not take every text, and one that it refuses has no ids."""
        try:
            return self.ids(texts)
        except Exception:
            if not callable(self.original) or hasattr(self.original, "get_vocab"):
                raise
            return [ids for text in texts for ids in self.probe([text])] if len(texts) > 1 else [[]]

    def vocabulary(self) -> list[Any]:
        """For the fingerprint."""
        if self._is_tiktoken:
            tokens = self.original.token_byte_values()
            return [self.original.n_vocab, hashlib.sha256(b"\0".join(tokens)).hexdigest()]
        if self._is_sentencepiece:
            return list(map(self.original.id_to_piece, range(self.original.get_piece_size())))
        return sorted(getattr(self.original, "get_vocab", dict)().items())

    @property
    def eos_token_id(self) -> int | None:
        if self._is_tiktoken:
            return self.original.eot_token if "<|endoftext|>" in self.original.special_tokens_set else None
        if self._is_sentencepiece:
            return self.original.eos_id() if self.original.eos_id() >= 0 else None
        return getattr(self.original, "eos_token_id", None)

    @property
    def pad_token_id(self) -> int | None:
        return getattr(self.original, "pad_token_id", None)


def _as_ids(result: Any) -> list[int]:
    has_named_ids = isinstance(result, Mapping) or hasattr(result, "keys")
    ids = result["input_ids"] if has_named_ids else getattr(result, "ids", result)
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)
