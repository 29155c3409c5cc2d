"""Lends our retries to datasets' own readers, which retry above the decompressor and can lose rows there.

We also decompress and unpack text for them, since they take a stream that is cut short for a whole one, and ignore the
encoding of what is in an archive.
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

from shardmark.storage.compression import CODECS, with_limited_lines
from shardmark.storage.fetch import OpenStreams
from shardmark.storage.files import File, Location
from shardmark.storage.retry import Retrier

Redirect = Callable[[Location, str | None], str]
"""Gives the URL at which datasets' builder for a format reads a file through us."""

_TEXT_FORMATS = ("Csv", "Json", "Text")
_PROTOCOL = "shardmark"
_numbers = itertools.count()
_relayed: dict[str, tuple[int, Callable[[], Any]]] = {}  # by path, the size of a file and how it is opened


class _RelayFileSystem(fsspec.AbstractFileSystem):
    protocol = _PROTOCOL

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        size, _ = _relayed[self._strip_protocol(path)]
        return {"name": path, "type": "file", "size": size}

    def open(self, path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        """datasets passes the encoding of a text to the file system, and not to ``open``."""
        if "b" not in mode:
            kwargs = {name: self.storage_options.get(name) for name in ("encoding", "errors")} | kwargs
        return super().open(path, mode, *args, **kwargs)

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
def relay(files: Sequence[File], retrier: Retrier, streams: OpenStreams) -> Iterator[Redirect]:
    by_url = {file.url: file for file in files}
    with ExitStack() as relayed:

        def redirect(location: Location, format: str | None) -> str:
            if (file := by_url.get(location.url)) is None:
                return location.chain + location.url
            open_raw: Callable[[], Any] = partial(streams.open, file, retrier)
            url = location.chain + relayed.enter_context(relay_stream(file.name, file.size, open_raw))
            if format not in _TEXT_FORMATS or not location.chain:
                return url
            outermost, _, rest = url.partition("::")
            protocol, _, name = outermost.partition("://")
            if protocol in CODECS:
                open_raw = partial(_open_chain, rest) if "::" in rest else open_raw
                open_plain = partial(_decompressed, open_raw, protocol, has_rows_in_lines=format != "Json")
            else:
                open_plain = partial(_open_chain, url)
            return relayed.enter_context(relay_stream(name, file.size, open_plain))

        yield redirect


def _open_chain(url: str) -> Any:
    file_system, path = fsspec.url_to_fs(url)
    stream = file_system.open(path, "rb")
    stream.file_system = file_system  # which closes its archive when it is collected
    return stream


def _decompressed(open_raw: Callable[[], Any], codec: str, has_rows_in_lines: bool) -> Any:
    stream = CODECS[codec](open_raw())
    return with_limited_lines(stream) if has_rows_in_lines else stream
