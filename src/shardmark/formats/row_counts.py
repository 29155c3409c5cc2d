"""Finds the number of a row in a file that was entered by a seek.

The rows in front of the seek are counted only when someone asks for a number, and then only once.
"""

from collections.abc import Callable

from shardmark.storage.fetch import REQUEST_BYTES
from shardmark.storage.files import File

QUICK_LOCAL_BYTES = 64 << 20
QUICK_REMOTE_BYTES = REQUEST_BYTES
"""How much an error may read to find the number of its row."""

CountRows = Callable[[int, int], tuple[int, int]]
"""Counts the rows from one byte to another, or a little further. It returns them, and the byte that it has reached."""


class RowCounts:
    def __init__(self) -> None:
        self._known: dict[str, dict[int, int]] = {}  # for each file's URL, how many rows lie before some bytes

    def before(self, file: File, byte: int, count: CountRows, quickly: bool) -> int | None:
        """The rows in front of a byte. None if they are wanted ``quickly``, and would take long to count."""
        known = self._known.setdefault(file.url, {0: 0})
        start = max(each for each in list(known) if each <= byte)
        if quickly and byte - start > (QUICK_REMOTE_BYTES if file.protocol else QUICK_LOCAL_BYTES):
            return None
        while start < byte:
            rows, reached = count(start, min(byte, start + REQUEST_BYTES))
            known[reached] = known[start] + rows
            start = reached
        return known[start]
