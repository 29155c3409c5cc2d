"""``load_tokens``, which makes a recipe of files that hold tokens."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from datasets import DownloadConfig

from shardmark.dataset import StatefulIterableDataset
from shardmark.errors import whole_number
from shardmark.formats.token_layouts import FORMATS
from shardmark.formats.tokens import TokenOptions
from shardmark.hf.tree import location_of
from shardmark.sources.token_files import TokenFiles

Path = str | os.PathLike[str]


def load_tokens(
    data_files: Path | Iterable[Path],
    format: str | None = None,
    dtype: Any = None,
    eos_token_id: int | None = None,
    *,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> StatefulIterableDataset:
    """Read prepared tokens in place. Each row is a document as the file holds it, under `input_ids`.

    Args:
        data_files: Files, folders or globs, local or as `hf://datasets/...`, `s3://...` and other URLs. Indexes and
            loss masks are found beside them.
        format: `"megatron"`, `"llmc"`, `"datatrove"`, `"olmo"`, `"npy"` or `"bare"`. By default each file's header,
            ending and index tell.
        dtype: The type of the tokens, such as `"uint16"`. A file that does not say it needs this.
        eos_token_id: The separator. Files without an index are split at it, and `pack` puts one after each document.
            For llm.c it is by default that of GPT-2 or Llama 3. If it is unknown, the rows of a file without an index
            are stretches of 4,096 tokens, which `pack` can only join end to end.
        token: For the Hub, as in `load_dataset`.
        storage_options: For a bucket or a web server, as in `load_dataset`.
        **options: Those of `StatefulIterableDataset`, such as `lanes`, `on_error` and `cache_dir`.

    Example:
        ```python
        documents = load_tokens("tokens/*.bin", dtype="uint16", eos_token_id=50256)
        loader = StatefulDataLoader(documents.shuffle().pack(64).repeat(None), batch_size=8)
        ```
    """
    patterns = [data_files] if isinstance(data_files, str | os.PathLike) else data_files
    if isinstance(patterns, dict) or not (urls := [os.fspath(each) for each in patterns]):
        raise ValueError("data_files must be a path, a glob, or a list of those.")
    format = format and format.lower().replace(".", "")
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {list(FORMATS)}, not {format!r}.")
    eos = None if eos_token_id is None else whole_number("eos_token_id", eos_token_id, 0)
    config = DownloadConfig(token=token, storage_options=storage_options or {})
    locations = [location_of(url.removeprefix("file://"), config) for url in urls]
    return StatefulIterableDataset(TokenFiles(locations, TokenOptions(format, _as_type(dtype), eos)), **options)


def _as_type(dtype: Any) -> "np.dtype[Any] | None":
    if dtype is None:
        return None
    kind = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    if kind.kind not in "iu":
        raise ValueError(f"dtype must be a type of whole numbers, not {kind.name}.")
    return kind.newbyteorder("<")
