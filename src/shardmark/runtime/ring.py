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
_PLACE = struct.Struct("QQ")  # a result's start, counted over all rounds, and its size. With a size of 0 it follows.
_COUNTER = struct.Struct("Q")


class Ring:
    """The worker calls ``put``, and the loader ``take``."""

    def __init__(self, size: int = RING_BYTES) -> None:
        memory = memoryview(mmap.mmap(-1, _COUNTER.size + size))
        self._freed = memory[: _COUNTER.size].cast("Q")  # up to where the loader needs it no more
        self._data = memory[_COUNTER.size :]
        self._size = size
        self._stop = 0  # of the last result that this end has put in or taken out

    def __reduce__(self) -> tuple[Any, ...]:
        return Ring, (0,)

    def put(self, parts: list[bytes]) -> list[bytes]:
        """Take in the parts of a pickle, if there is room. Returns what the socket is to carry."""
        size = sum(map(len, parts))
        start = self._find_room(size)
        if start is None:
            return [_PLACE.pack(0, 0), *parts]
        offset, self._stop = start % self._size, start + size
        for part in parts:
            self._data[offset : offset + len(part)] = part
            offset += len(part)
        return [_PLACE.pack(start, size)]

    def take(self, socket: BinaryIO) -> Any:
        """The next result. It raises ``EOFError`` or ``UnpicklingError`` if the worker has ended."""
        place = socket.read(_PLACE.size)
        if len(place) < _PLACE.size:
            raise EOFError
        self._freed[0] = self._stop  # only now, so that no processor can do this before it has read the last result
        start, size = _PLACE.unpack(place)
        if not size:
            return pickle.load(socket)
        offset, self._stop = start % self._size, start + size
        return pickle.loads(self._data[offset : offset + size])

    def _find_room(self, size: int) -> int | None:
        """A result lies in one piece, so one that would reach over the end begins the next round."""
        if size > self._size:
            return None
        left_in_round = self._size - self._stop % self._size
        start = self._stop if size <= left_in_round else self._stop + left_in_round
        freed = self._freed[0]
        return start if freed == self._stop or start + size <= freed + self._size else None
