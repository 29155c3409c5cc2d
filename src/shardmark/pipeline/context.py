"""What the lanes in one process share while they run: threads that read ahead, caches, and notices for the user.

A context is made after any fork and closed when its iteration ends, so its locks and threads never cross one.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from shardmark.pipeline.origins import OriginLookup
from shardmark.storage.retry import Notice, Retrier

T = TypeVar("T")
_JOIN_SECONDS = 2


class ProcessContext:
    def __init__(self, lanes: Sequence[int], origins: OriginLookup) -> None:
        self.lanes = lanes  # those that this process reads
        self.origins = origins
        self._closed = threading.Event()
        self._notices: deque[Notice] = deque()
        self._shared: MutableMapping[Hashable, Any] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def retrier(self, seconds: float) -> Retrier:
        """One that gives up when this context closes, and whose warnings reach the user."""
        return Retrier(seconds, self._closed, self._notices)

    def take_notices(self) -> tuple[Notice, ...]:
        return tuple(self._notices.popleft() for _ in range(len(self._notices)))

    def share(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under a key, for as long as some lane holds it."""
        with self._lock:
            found: T | None = self._shared.get(key)
            if found is None:
                found = self._shared[key] = make()
            return found

    def submit(self, task: Callable[[], T], threads: int) -> "Future[T]":
        if len(self._threads) < threads:
            # A daemon, unlike an executor's threads: a stalled read must not keep the program from exiting.
            thread = threading.Thread(target=self._work, name="shardmark-reader", daemon=True)
            self._threads.append(thread)
            thread.start()
        future: Future[T] = Future()
        self._tasks.put((task, future))
        return future

    def close(self) -> None:
        self._closed.set()
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while (item := self._tasks.get()) and not self._closed.is_set():
            _run_task(*item)
            del item  # or it would keep its result alive while this thread waits


def _run_task(task: Callable[[], T], future: "Future[T]") -> None:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


class ReadAhead(Generic[T]):
    """An iterator whose first item is made in the background, and each further one once ``prefetch`` is called."""

    def __init__(self, items: Iterator[T], context: ProcessContext, threads: int) -> None:
        self._items = items
        self._context = context
        self._threads = threads
        self._next: Future[T | None] | None = None
        self.prefetch()

    def prefetch(self) -> None:
        if self._next is None:
            items = self._items
            self._next = self._context.submit(lambda: next(items, None), self._threads)

    def __iter__(self) -> "ReadAhead[T]":
        return self

    def __next__(self) -> T:
        future, self._next = self._next, None
        # If no thread has come to it yet, make it here: it may stand behind what other lanes need only later.
        is_under_way = future is not None and not future.cancel()
        item = future.result() if future and is_under_way else next(self._items, None)
        if item is None:
            raise StopIteration
        return item
