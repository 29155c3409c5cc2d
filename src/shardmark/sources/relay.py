"""Lends our retries to datasets' own readers, which retry above the decompressor and can lose rows there.

They get URLs of a protocol of ours, registered with fsspec on first use.
"""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import fsspec

from shardmark.sources.fetch import Reader
from shardmark.sources.files import File
from shardmark.sources.retry import Patience

_PROTOCOL = "shardmark"
_numbers = itertools.count()
_lent: dict[str, tuple[File, Patience]] = {}


class _Relay(fsspec.AbstractFileSystem):
    protocol = _PROTOCOL

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": _lent[self._strip_protocol(path)][0].size}

    def _open(self, path: str, *args: Any, **kwargs: Any) -> Any:
        return Reader.buffered(*_lent[path])


@contextmanager
def relayed(files: Sequence[File], patience: Patience) -> Iterator[Callable[[str], str]]:
    """A function that turns the URL of any of these files into one that is read through us."""
    fsspec.register_implementation(_PROTOCOL, _Relay, clobber=True)
    by_url = {file.url: file for file in files if file.protocol}
    paths = []

    def redirect(url: str) -> str:
        if url not in by_url:
            return url
        name = re.sub(r"[^\w.]", "_", posixpath.basename(by_url[url].name))
        paths.append(f"{next(_numbers)}/{name}")
        _lent[paths[-1]] = by_url[url], patience
        return f"{_PROTOCOL}://{paths[-1]}"

    try:
        yield redirect
    finally:
        for path in paths:
            del _lent[path]
