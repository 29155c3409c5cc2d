"""Threads that make the next items of iterators before they are needed, as far as a budget of bytes allows."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet, ref

from shardmark import timing

T = TypeVar("T")

REMOTE_THREADS = 32
_JOIN_SECONDS = 2


class Cost(NamedTuple):
    """Of reading ahead in one source."""

    threads: int  # that are of use
    nbytes: int  # of one item


class _Task:
    """Its bytes count from when a thread starts on it, until its item is taken or dropped."""

    def __init__(self, items: Iterator[Any], nbytes: int, is_urgent: bool) -> None:
        self.items = items
        self.is_urgent = is_urgent
        self.nbytes = nbytes
        self.future: Future[Any] = Future()
        self.clock = timing.Clock()

    def run(self) -> None:
        try:
            with self.clock.running(timing.DECODING):
                item = next(self.items, None)
            self.future.set_result(item)
        except BaseException as error:
            self.future.set_exception(error)


class ReadAheadPool:
    """Tasks start in the order of their coming. One that is larger than the budget runs alone.

    An urgent task goes first and has as much again, since the budget may be full of what other lanes need later.

    A thread lasts only while there is work for it, since allocators keep memory for each thread that lives.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._waiting: deque[ref[_Task]] = deque()
        self._started: WeakSet[_Task] = WeakSet()
        self._threads: set[threading.Thread] = set()
        self._most_threads = 0
        self._lock = threading.Lock()

    def submit(self, items: Iterator[Any], cost: Cost, is_urgent: bool) -> _Task:
        task = _Task(items, cost.nbytes, is_urgent)
        with self._lock:
            self._most_threads = max(self._most_threads, cost.threads)
            self._waiting.insert(0 if is_urgent else len(self._waiting), ref(task))
            self._start_threads()
        return task

    def take(self, task: _Task) -> Any:
        """If no thread has come to it yet, it is made here: it may stand behind what other lanes need only later."""
        if task.future.cancel():
            return next(task.items, None)
        began = time.perf_counter()
        try:
            return task.future.result()
        finally:
            timing.count_wait_for(task.clock, time.perf_counter() - began)
            with self._lock:
                self._started.discard(task)
                self._start_threads()

    def close(self) -> None:
        """It takes no lock, since the garbage collector may call it from a thread that has one."""
        self._budget = -1
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in list(self._threads):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _start_threads(self) -> None:
        while len(self._threads) < self._most_threads and (task := self._start_next()):
            # A daemon, unlike an executor's threads: a stalled read must not keep the program from exiting.
            thread = threading.Thread(target=self._work, args=([task],), name="shardmark-reader", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _work(self, tasks: list[_Task]) -> None:
        while tasks:
            tasks.pop().run()  # with no name for it, which would keep its item alive
            with self._lock:
                tasks.extend(filter(None, [self._start_next()]))
                if not tasks:
                    self._threads.remove(threading.current_thread())

    def _start_next(self) -> _Task | None:
        while self._waiting and self._budget >= 0:
            task = self._waiting[0]()
            if task and not task.future.cancelled():
                used = sum(each.nbytes for each in self._started)
                if used and used + task.nbytes > self._budget * (1 + task.is_urgent):
                    return None
            self._waiting.popleft()
            if task and task.future.set_running_or_notify_cancel():
                self._started.add(task)
                return task
        return None


class ReadAhead(Generic[T]):
    """An iterator whose first item is made in the background, and each further one once ``prefetch`` is called."""

    def __init__(self, items: Iterator[T], pool: ReadAheadPool, cost: Cost) -> None:
        self._items = items
        self._pool = pool
        self._cost = cost
        self._next: _Task | None = None
        self.prefetch()

    def prefetch(self, is_urgent: bool = False) -> None:
        if self._next is None and self._cost.threads:
            self._next = self._pool.submit(self._items, self._cost, is_urgent)

    def __iter__(self) -> "ReadAhead[T]":
        return self

    def __next__(self) -> T:
        task, self._next = self._next, None
        item: T | None = self._pool.take(task) if task else next(self._items, None)
        if item is None:
            raise StopIteration
        return item
