"""What a node that makes ``input_ids`` says of them, so that ``pack`` has the right defaults."""

from typing import NamedTuple

IGNORED = -100
"""The label that losses leave out."""


class Tokens(NamedTuple):
    eos_token_id: int | None
    pad_token_id: int | None = None
    has_labels: bool = False  # some of its rows have ``labels``
    are_chats: bool = False  # a row must stay whole, and has its own end
    are_from_files: bool = False  # so a separator may stand in front of a document, and there is no tokenizer to ask
    are_documents: bool = True  # or else rows are cut from a stream of tokens, wherever its documents end
