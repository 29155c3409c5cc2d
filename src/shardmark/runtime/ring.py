"""Memory that a worker shares with its loader, for the worker's results.

The system takes fresh pages for all that a socket carries, which costs more than pickling it. So a result goes into the
ring if that has room, and the socket then carries only its place. The ring is no part of /dev/shm, which is small in
containers. Only a fork can inherit such memory, so a worker that starts in another way sends all through its socket.
"""

import mmap
import pickle
import struct
from typing import Any, BinaryIO

RING_BYTES = 8 << 20
_PLACE = struct.Struct("QQ")  # a result's stop, and its size. With a size of 0 it follows in the socket.


class Ring:
    """The worker calls ``put``, and the loader ``take``.

    Positions count the bytes of all results so far, also of those that went through the socket.
    """

    def __init__(self, size: int = RING_BYTES) -> None:
        self._data = memoryview(mmap.mmap(-1, size) if size else b"")
        self._size = size
        self.stop = 0  # of the last result that this end has put in or taken out
        self.freed = 0  # up to where the loader has told the worker that it has read

    def __reduce__(self) -> tuple[Any, ...]:
        return Ring, (0,)

    def put(self, parts: list[bytes]) -> list[bytes]:
        """Take in the parts of a pickle, if there is room. Returns what the socket is to carry."""
        size = sum(map(len, parts))
        start = self._find_room(size)
        if start is None:
            self.stop += size
            return [_PLACE.pack(self.stop, 0), *parts]
        offset, self.stop = start % self._size, start + size
        for part in parts:
            self._data[offset : offset + len(part)] = part
            offset += len(part)
        return [_PLACE.pack(self.stop, size)]

    def take(self, socket: BinaryIO) -> Any:
        """The next result. It raises ``EOFError`` or ``UnpicklingError`` if the worker has ended."""
        place = socket.read(_PLACE.size)
        if len(place) < _PLACE.size:
            raise EOFError
        self.stop, size = _PLACE.unpack(place)
        if not size:
            return pickle.load(socket)
        offset = (self.stop - size) % self._size
        return pickle.loads(self._data[offset : offset + size])

    def _find_room(self, size: int) -> int | None:
        """A result lies in one piece, so one that would reach over the end begins the next round."""
        if size > self._size:
            return None
        left_in_round = self._size - self.stop % self._size
        start = self.stop if size <= left_in_round else self.stop + left_in_round
        return start if self.freed == self.stop or start + size <= self.freed + self._size else None
