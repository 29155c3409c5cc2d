"""Lends our retries to datasets' own readers, which retry above the decompressor and can lose rows there.

They get URLs of a protocol of ours, which is registered with fsspec on first use and not on import.
"""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import fsspec

from shardmark.storage.fetch import OpenStreams
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_PROTOCOL = "shardmark"
_numbers = itertools.count()
_relayed: dict[str, tuple[int, Callable[[], Any]]] = {}  # by path, the size of a file and how it is opened


class _RelayFileSystem(fsspec.AbstractFileSystem):
    protocol = _PROTOCOL

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        size, _ = _relayed[self._strip_protocol(path)]
        return {"name": path, "type": "file", "size": size}

    def _open(self, path: str, *args: Any, **kwargs: Any) -> Any:
        _, open_stream = _relayed[path]
        return open_stream()


@contextmanager
def relay_stream(name: str, size: int, open_stream: Callable[[], Any]) -> Iterator[str]:
    """Gives a URL, with the same ending as ``name``, at which datasets finds the stream."""
    fsspec.register_implementation(_PROTOCOL, _RelayFileSystem, clobber=True)
    ending = re.sub(r"[^\w.]", "_", posixpath.basename(name))
    path = f"{next(_numbers)}/{ending}"
    _relayed[path] = size, open_stream
    try:
        yield f"{_PROTOCOL}://{path}"
    finally:
        del _relayed[path]


@contextmanager
def relay(files: Sequence[File], retrier: Retrier, streams: OpenStreams) -> Iterator[Callable[[str], str]]:
    """Gives a function that turns the URL of any of these files into one that is read through us."""
    by_url = {file.url: file for file in files}
    with ExitStack() as relayed:

        def redirect(url: str) -> str:
            if (file := by_url.get(url)) is None:
                return url
            return relayed.enter_context(relay_stream(file.name, file.size, partial(streams.open, file, retrier)))

        yield redirect
