"""Lends our retries to datasets' own readers, which retry above the decompressor and can lose rows there.

They get URLs of a protocol of ours, which is registered with fsspec on first use and not on import.
"""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import fsspec

from shardmark.storage.fetch import OpenStreams
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_PROTOCOL = "shardmark"
_numbers = itertools.count()
_relayed: dict[str, tuple[File, Retrier, OpenStreams]] = {}  # by path


class _RelayFileSystem(fsspec.AbstractFileSystem):
    protocol = _PROTOCOL

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        file, _, _ = _relayed[self._strip_protocol(path)]
        return {"name": path, "type": "file", "size": file.size}

    def _open(self, path: str, *args: Any, **kwargs: Any) -> Any:
        file, retrier, streams = _relayed[path]
        return streams.open(file, retrier)


@contextmanager
def relay(files: Sequence[File], retrier: Retrier, streams: OpenStreams) -> Iterator[Callable[[str], str]]:
    """Gives a function that turns the URL of any of these files into one that is read through us."""
    fsspec.register_implementation(_PROTOCOL, _RelayFileSystem, clobber=True)
    by_url = {file.url: file for file in files}
    paths = []

    def redirect(url: str) -> str:
        if url not in by_url:
            return url
        name = re.sub(r"[^\w.]", "_", posixpath.basename(by_url[url].name))
        path = f"{next(_numbers)}/{name}"
        paths.append(path)
        _relayed[path] = by_url[url], retrier, streams
        return f"{_PROTOCOL}://{path}"

    try:
        yield redirect
    finally:
        for path in paths:
            del _relayed[path]
