"""Remembers the signed addresses of files, so that a process and the workers forked from it ask for each one once.

The addresses are secrets. They stay in memory, and a pickled book is empty.
"""

import hashlib
import mmap
import time
from collections.abc import Callable
from typing import Any

_SLOTS = 2048
_SLOT_BYTES = 4096
_CHECK_BYTES = 8
_MOST_OWN = 4096
_ASKING = "?"  # in a slot while somebody asks
_PATIENCE_SECONDS = 2.0  # with the one who asks, who may have been killed
_POLL_SECONDS = 0.005


class AddressBook:
    """It takes no lock, which a killed worker might keep. A slot that is torn or overwritten costs one request."""

    def __init__(self) -> None:
        self._own: dict[str, str] = {}
        self._shared = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)  # a fork shares it; only pages in use take up memory

    def __reduce__(self) -> Any:
        return AddressBook, ()

    def get(self, url: str, ask: Callable[[], str], expired: str = "") -> str:
        """The address of a URL, other than one that has ``expired``."""
        if (address := self._own.get(url, expired)) != expired:
            return address
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (address := self._read(url)) == _ASKING and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if address in ("", _ASKING, expired):
            address = ""
            self._write(url, _ASKING)
            try:
                address = ask()
            finally:
                self._write(url, address)
        if len(self._own) >= _MOST_OWN:
            self._own.pop(next(iter(dict(self._own)), ""), None)
        self._own[url] = address
        return address

    def _read(self, url: str) -> str:
        start = _slot_start(url)
        slot = self._shared[start : start + _SLOT_BYTES]
        address = slot[_CHECK_BYTES:].partition(b"\0")[0]
        return address.decode() if slot[:_CHECK_BYTES] == _check(url, address) else ""

    def _write(self, url: str, address: str) -> None:
        start = _slot_start(url)
        slot = (_check(url, address.encode()) + address.encode() + b"\0")[:_SLOT_BYTES]  # if cut, it fails its check
        self._shared[start : start + len(slot)] = slot


def _check(url: str, address: bytes) -> bytes:
    return hashlib.blake2b(url.encode() + b"\0" + address, digest_size=_CHECK_BYTES).digest()


def _slot_start(url: str) -> int:
    return int.from_bytes(_check(url, b""), "big") % _SLOTS * _SLOT_BYTES
