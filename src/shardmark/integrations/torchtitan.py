"""A dataloader for torchtitan's trainer and validator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardmark.dataset import as_recipe
from shardmark.integrations import _needs
from shardmark.loader.loader import StatefulDataLoader
from shardmark.stages.pack import pack
from shardmark.stages.pack_options import Packing

with _needs("torchtitan"):
    from tokenizers import Tokenizer
    from torchtitan.components.data.collators import TextCollator
    from torchtitan.components.data.dataset import TextSequence
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import DatasetBuildContext
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

__all__ = ["ResumableDataLoader"]


class ResumableDataLoader(BaseDataLoader):
    """Tokenizes and packs a stream of text, and resumes on any data-parallel degree.

    Example:
        ```python
        config.dataloader = ResumableDataLoader.Config(
            dataset=lambda: load_dataset(name, split="train", streaming=True).shuffle(seed=0)
        )
        ```

    Attributes:
        loader: The `StatefulDataLoader` within, for `stats()` and `provenance()`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """What torchtitan builds the loader from.

        Attributes:
            dataset: Returns a stream or a recipe of text, shuffled if it is to be.
            column: The column with the text.
            repeat: Whether to go on without end. torchtitan's validator sets it.
            num_workers: Worker processes on each rank.
            strict_data: With `False`, a resume goes on although the stages, lanes, files or context length differ.
        """

        dataset: Callable[[], Any]
        column: str = "text"
        repeat: bool = True
        num_workers: int = 0
        strict_data: bool = True

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        self.max_num_documents = config.max_num_documents
        packing = Packing(
            min(max_context_length, num_tokens_per_microbatch),
            "concat",
            eos_token_id=False if tokenizer.eos_id is None else tokenizer.eos_id,
            bos_token_id=getattr(tokenizer, "bos_id", None),
            position_ids=True,
            shift=True,
            columns=[],
        )
        if config.max_num_documents is not None:  # a microbatch is then one sequence, whose padding has no source
            limits = {"most_documents": config.max_num_documents, "context": max_context_length}
            packing = replace(packing, seq_len=num_tokens_per_microbatch, source_ids=True, **limits)
        tokenized = as_recipe(config.dataset()).tokenize(_encoder_of(tokenizer), config.column)
        packed = tokenized._then(pack(tokenized._node, packing))
        self.loader = StatefulDataLoader(
            packed.repeat(None) if config.repeat else packed,
            num_tokens_per_microbatch // packing.seq_len,
            num_workers=config.num_workers,
            rank=dp_rank,
            world_size=dp_world_size,
            strict=config.strict_data,
        )
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)  # it pins memory, so it stays out of workers

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            length = int((batch["source_ids"] >= 0).sum()) if self.max_num_documents else None
            rows = zip(*(batch[name][:, :length].numpy() for name in ("input_ids", "labels", "position_ids")))
            yield self._collate([TextSequence(input_ids=ids, labels=labels, positions=at) for ids, labels, at in rows])

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        self.loader.close()


def _encoder_of(tokenizer: Any) -> Any:
    """Without BOS and EOS, which ``pack`` puts around each document as torchtitan's own loader does."""
    encode: Any = partial(tokenizer.encode, add_bos=False, add_eos=False)
    if type(tokenizer).encode is HuggingFaceTokenizer.encode:
        encode = Tokenizer.from_str(tokenizer.tokenizer.to_str())  # in this form it can take the fast path
        encode.post_processor = None
    return encode
