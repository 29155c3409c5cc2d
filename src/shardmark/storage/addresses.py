"""Remembers the signed addresses of files, so that a process and the workers forked from it ask for each one once.

The addresses are secrets. They stay in memory, and a pickled book is empty.
"""

import atexit
import hashlib
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

_SLOTS = 2048
_SLOT_BYTES = 4096
_CHECK_BYTES = 8
_MOST_OWN = 4096
_ASKING = "?"  # in a slot while somebody asks
_PATIENCE_SECONDS = 2.0  # with the one who asks, who may have been killed
_POLL_SECONDS = 0.005
_THREAD_LOCKS: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is taken


class AddressBook:
    """A slot that another URL has overwritten costs one request. No lock is held while an address is asked for."""

    def __init__(self) -> None:
        self._own: dict[str, str] = {}
        self._shared = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)  # a fork shares it; only pages in use take up memory
        _lock_file()  # so that forks have the same

    def __reduce__(self) -> Any:
        return AddressBook, ()

    def distrust(self, url: str, address: str) -> None:
        """The next ``get`` asks anew, unless somebody else already has."""
        self._own.pop(url, None)
        with _alone_at(_slot_start(url)):
            if self._read(url) == address:
                self._write(url, "")

    def get(self, url: str, ask: Callable[[], str]) -> str:
        if address := self._own.get(url, ""):
            return address
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (address := self._read_or_claim(url)) == _ASKING and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if address in ("", _ASKING):
            address = ""
            try:
                address = ask()
            finally:
                with _alone_at(_slot_start(url)):
                    self._write(url, address)
        if len(self._own) >= _MOST_OWN:
            self._own.pop(next(iter(dict(self._own)), ""), None)
        self._own[url] = address
        return address

    def _read_or_claim(self, url: str) -> str:
        """Empty if the caller is to ask, which the slot then tells all others."""
        with _alone_at(_slot_start(url)):
            if address := self._read(url):
                return address
            self._write(url, _ASKING)
            return ""

    def _read(self, url: str) -> str:
        start = _slot_start(url)
        slot = self._shared[start : start + _SLOT_BYTES]
        address = slot[_CHECK_BYTES:].partition(b"\0")[0]
        return address.decode() if slot[:_CHECK_BYTES] == _check(url, address) else ""

    def _write(self, url: str, address: str) -> None:
        start = _slot_start(url)
        slot = (_check(url, address.encode()) + address.encode() + b"\0")[:_SLOT_BYTES]  # if cut, it fails its check
        self._shared[start : start + len(slot)] = slot


@cache
def _lock_file() -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    atexit.register(file.close)
    return file


@contextmanager
def _alone_at(start: int) -> Iterator[None]:
    """Lock a slot against threads and forks. The system frees such a lock when its holder is killed."""
    with _THREAD_LOCKS.setdefault(os.getpid(), threading.Lock()):
        _lock_against_forks(start, is_taken=True)
        try:
            yield
        finally:
            _lock_against_forks(start, is_taken=False)


def _lock_against_forks(start: int, is_taken: bool) -> None:
    """Without locks, an address is now and then asked for twice. Windows lacks the module, and has no forks either."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.lockf(_lock_file(), fcntl.LOCK_EX if is_taken else fcntl.LOCK_UN, 1, start)


def _check(url: str, address: bytes) -> bytes:
    return hashlib.blake2b(url.encode() + b"\0" + address, digest_size=_CHECK_BYTES).digest()


def _slot_start(url: str) -> int:
    return int.from_bytes(_check(url, b""), "big") % _SLOTS * _SLOT_BYTES
