"""What the lanes in one process share while they run: threads that read ahead, caches, and notices for the user.

A context is made after any fork and closed when its iteration ends, so its locks and threads never cross one.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from shardmark.pipeline.origins import OriginLookup
from shardmark.pipeline.read_ahead import REMOTE_THREADS, Cost, ReadAhead, ReadAheadPool
from shardmark.storage.fetch import OpenStreams
from shardmark.storage.retry import Notice, Retrier

T = TypeVar("T")

READ_AHEAD_BYTES = 10 << 20
HELD_REQUEST_BYTES = 12 << 20
"""Both are for each lane of a process, so that a rank needs the same with any number of workers."""


class ProcessContext:
    def __init__(self, lanes: Sequence[int], origins: OriginLookup) -> None:
        self.lanes = lanes  # those that this process reads
        self.origins = origins
        self.pool = ReadAheadPool(READ_AHEAD_BYTES * max(1, len(lanes)))
        self._requests = ReadAheadPool(HELD_REQUEST_BYTES * max(1, len(lanes)))
        self.streams = OpenStreams(HELD_REQUEST_BYTES * max(1, len(lanes)))
        self.tiny_files: dict[str, bytes] = {}  # by URL, those of tiny sources that are read again and again
        self._closed = threading.Event()
        self._notices: deque[Notice] = deque()
        self._shared: MutableMapping[Hashable, Any] = WeakValueDictionary()
        self._lock = threading.Lock()

    def allow_fetching_ahead(self) -> None:
        """Until then, a stream fetches only what is read. So a start, a resume and a mere look cost no more."""
        self.streams.fetch_ahead = self.streams.fetch_ahead or partial(_fetch_ahead, self._requests)

    def retrier(self, seconds: float) -> Retrier:
        """One that gives up when this context closes, and whose warnings reach the user."""
        return Retrier(seconds, self._closed, self._notices)

    def take_notices(self) -> tuple[Notice, ...]:
        return tuple(self._notices.popleft() for _ in range(len(self._notices))) if self._notices else ()

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under a key, for as long as some lane holds it."""
        with self._lock:
            found: T | None = self._shared.get(key)
            if found is None:
                found = self._shared[key] = make()
            return found

    def close(self) -> None:
        self._closed.set()
        self.pool.close()
        self._requests.close()


def _fetch_ahead(pool: ReadAheadPool, request: Iterator[bytes], nbytes: int) -> Iterator[bytes]:
    return ReadAhead(request, pool, Cost(REMOTE_THREADS, nbytes))
