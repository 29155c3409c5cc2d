"""Reads large values, such as images, from a disk through one small buffer.

A stream of requests copies each byte once more, and into memory that the processor's cache does not hold.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, BinaryIO, TypeVar

from shardmark import timing
from shardmark.storage.fetch import FIRST_REQUEST_BYTES, read_range
from shardmark.storage.files import File
from shardmark.storage.local import LocalStore, announce_read
from shardmark.storage.retry import Retrier

T = TypeVar("T")

_BUFFER_BYTES = 128 << 10


def read_directly(file: File, retrier: Retrier, read: Callable[[BinaryIO], Iterator[T]]) -> Iterator[T]:
    """The items that ``read`` makes of a local file. That is closed between them, so any number can be in use."""
    local = _LocalFile(file, retrier)
    items = read(io.BufferedReader(local, _BUFFER_BYTES))
    while True:
        try:
            item = next(items, None)
        finally:
            local.rest()
        if item is None:
            return
        yield item


class _LocalFile(io.RawIOBase):
    """A read that fails is left to ``read_range``, which tries again or names the fault."""

    def __init__(self, file: File, retrier: Retrier) -> None:
        self._file = file
        self._retrier = retrier
        self._opened: io.FileIO | None = None
        self._position = 0
        self._seconds = 0.0  # of reading, since the last rest

    def readinto(self, buffer: Any) -> int:
        began = perf_counter()
        try:
            count = (self._opened or self._open()).readinto(buffer)
        except OSError:
            count = 0
        self._seconds += perf_counter() - began
        if not count:
            self._close()
            data = read_range(self._file, self._position, self._position + len(buffer), self._retrier)
            count = len(data)
            buffer[:count] = data
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        if position != self._position:
            self._close()
            self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def rest(self) -> None:
        """Close it until the next read. Raises if the file has changed, so that what was read is not used."""
        if self._opened:
            with suppress(OSError):
                announce_read(self._opened.fileno(), self._position, FIRST_REQUEST_BYTES)
        self._close()
        timing.count_as(timing.FETCHING, self._seconds)
        self._seconds = 0
        store = self._file.store
        assert isinstance(store, LocalStore)
        self._retrier.call(self._file.name, partial(store.check, self._file))

    def _open(self) -> io.FileIO:
        self._opened = open(self._file.url, "rb", buffering=0)  # noqa: SIM115
        self._opened.seek(self._position)
        return self._opened

    def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            with suppress(OSError):
                opened.close()
