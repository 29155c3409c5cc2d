"""What the lanes in one process share for one pass: threads that read ahead, and news for the user."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from shardmark.origins import Origin

T = TypeVar("T")


class Host:
    def __init__(self, lanes: Sequence[int], locate: Callable[[int], Origin]) -> None:
        self.lanes, self.locate = lanes, locate
        self.closed = threading.Event()
        self.shared: MutableMapping[Hashable, Any] = WeakValueDictionary()
        self.news: deque[str | None] = deque()  # a warning, or None for a request that was tried again
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under a key, for as long as some lane holds it."""
        with self._lock:
            found: T | None = self.shared.get(key)
            if found is None:
                found = self.shared[key] = make()
            return found

    def submit(self, task: Callable[[], T], threads: int) -> "Future[T]":
        # Daemons, unlike an executor's threads: a stalled read must not keep the program from exiting.
        if len(self._threads) < threads:
            self._threads.append(threading.Thread(target=self._work, name="shardmark-reader", daemon=True))
            self._threads[-1].start()
        future: Future[T] = Future()
        self._tasks.put((task, future))
        return future

    def close(self) -> None:
        self.closed.set()
        deadline = time.monotonic() + 2
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while (item := self._tasks.get()) and not self.closed.is_set():
            try:
                if item[1].set_running_or_notify_cancel():
                    item[1].set_result(item[0]())
            except BaseException as error:
                item[1].set_exception(error)
            del item


class Ahead(Generic[T]):
    """An iterator whose first item is made in the background, and each further one once it is nudged."""

    def __init__(self, items: Iterator[T], host: Host, threads: int) -> None:
        self._items, self._host, self._threads = items, host, threads
        self._next: Future[T | None] | None = None
        self.nudge()

    def nudge(self) -> None:
        if self._next is None:
            items = self._items
            self._next = self._host.submit(lambda: next(items, None), self._threads)

    def __iter__(self) -> "Ahead[T]":
        return self

    def __next__(self) -> T:
        future, self._next = self._next, None
        # If no thread has come to it yet, make it here: it may stand behind what other lanes need only later.
        item = future.result() if future and not future.cancel() else next(self._items, None)
        if item is None:
            raise StopIteration
        return item
