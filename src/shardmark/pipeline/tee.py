"""One stream that several lanes of a process read, each at its own pace. It is read once, if they stay close."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

TEE_BYTES = 512 << 20
"""What is kept of one stream for lanes that are behind. One that falls further back reads it again by itself."""


class Item(Protocol):
    """An item of the stream. It begins where the one before it stops."""

    @property
    def stop(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Item)
Opener = Callable[[], Iterator[T]]
"""Opens the stream at or before the position that goes with it."""


class Tee(Generic[T]):
    """It keeps an item until so many ``readers`` are past it. Lanes use it through ``TeeReader``."""

    def __init__(self, readers: int = 1) -> None:
        self.needs: dict[object, tuple[float, Opener[T]]] = {}  # the position that each reader will ask for next
        self.lock = threading.Lock()
        self.first = 0.0  # the earliest position that it can still give
        self._readers = readers
        self._items: Iterator[T] | None = None
        self._kept: deque[T] = deque()
        self._kept_bytes = 0
        self._slowest: object = None  # of the readers, at the last search
        self._error: Exception | None = None

    def item_at(self, position: int) -> T | None:
        if self._items is None:
            self.first, open_stream = min(list(self.needs.values()), key=lambda need: need[0])
            self._items = open_stream()
        while not self._kept or self._kept[-1].stop <= position:
            if not self._read(self._items):
                return None
        return next(item for item in self._kept if item.stop > position)

    def _read(self, items: Iterator[T]) -> bool:
        if self._error:
            raise self._error
        self._forget()
        try:
            item = next(items, None)
        except Exception as error:
            self._error = error  # the other readers get it too
            raise
        if item is not None:
            self._kept.append(item)
            self._kept_bytes += item.nbytes
            self.first = min(self.first, item.stop)  # a compressed stream begins at its top, and can serve a late lane
        return item is not None

    def _forget(self) -> None:
        while self._kept and (self._kept_bytes > TEE_BYTES or not self._is_needed(self._kept[0])):
            item = self._kept.popleft()
            self._kept_bytes -= item.nbytes
            self.first = max(self.first, item.stop)

    def _is_needed(self, item: T) -> bool:
        """There may be thousands of readers, so they are searched only when the slowest has passed the item."""
        if len(self.needs) < self._readers:
            return True
        if self._slowest is None or self.needs[self._slowest][0] >= item.stop:
            self._slowest = min(list(self.needs), key=lambda reader: self.needs[reader][0])
        return self.needs[self._slowest][0] < item.stop


class TeeReader(Generic[T]):
    """Make it when the lane is opened, so that the tee knows where to start before any lane reads."""

    def __init__(self, tee: Tee[T], position: int, open_stream: Opener[T]) -> None:
        self._tee = tee
        self._key = object()
        tee.needs[self._key] = position, open_stream

    def item_at(self, position: int, open_stream: Opener[T]) -> T | None:
        """The first item that stops after a position, or None at the end."""
        tee = self._tee
        tee.needs[self._key] = position, open_stream
        with tee.lock:
            if position >= tee.first:
                return tee.item_at(position)
        tee.needs[self._key] = math.inf, open_stream
        self._tee = Tee()
        return self.item_at(position, open_stream)
