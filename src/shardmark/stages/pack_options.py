"""The arguments of ``pack``, and what their defaults come to for the tokens that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmark.pipeline.node import AnyNode
from shardmark.stages.tokenize import special_id

USUAL_WINDOW = 256


@dataclass(frozen=True)
class Packing:
    seq_len: int
    mode: str = "concat"
    eos_token_id: int | None = None  # or False for no separator
    pad_token_id: int | None = None
    position_ids: bool = False
    labels: bool = False
    columns: Sequence[str] | None = None
    window: int = USUAL_WINDOW
    remainder: str = "drop"
    bos_token_id: int | None = None
    shift: bool = False
    source_ids: bool = False
    boundaries: bool = False
    overlong: str | None = None
    # Only torchtitan's loader sets these two, in the mode "concat".
    most_documents: int | None = None  # in a sequence, which is then padded
    context: int | None = None  # a longer document counts as several of this length

    def settled_for(self, node: AnyNode) -> "Packing":
        """With a value for ``overlong`` and ``eos_token_id``. A chat is cut or left out only if the user asks."""
        tokens = node.all_tokens()
        has_chats = any(each.are_chats for each in tokens)
        overlong = self.overlong or ("refuse" if has_chats else "split")
        mode = "whole" if has_chats else self.mode
        eos = self.eos_token_id
        if eos is None:
            needs_none = tokens and all(each.are_chats or not each.are_documents for each in tokens)
            eos = False if needs_none else special_id(node, "eos_token_id")
        if eos is None:
            raise ValueError(
                "pack puts EOS after each document, and no tokenizer tells its id: pass eos_token_id=, or False."
            )
        position_ids, labels = self.position_ids or self.boundaries, self.labels or self.boundaries
        needs_documents = eos is not False or position_ids or mode == "whole" or overlong != "split"
        if needs_documents and not all(each.are_documents for each in tokens):
            raise ValueError("The token files do not tell where their documents end. Give load_tokens eos_token_id=.")
        return replace(self, mode=mode, overlong=overlong, eos_token_id=eos, position_ids=position_ids, labels=labels)
