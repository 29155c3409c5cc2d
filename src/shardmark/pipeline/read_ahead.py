"""Threads that make the next items of iterators before they are needed, as far as a budget of bytes allows."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet, ref

from shardmark import timing

T = TypeVar("T")

REMOTE_THREADS = 32
_JOIN_SECONDS = 2
_IDLE_SECONDS = 0.05


class Cost(NamedTuple):
    """Of reading ahead in one source."""

    threads: int  # that are of use
    nbytes: int  # of one item, at most


class _Task:
    """Its bytes count from when a thread starts on it, until what it has made is taken or dropped."""

    def __init__(self, make: Callable[[], Any], nbytes: int, is_urgent: bool) -> None:
        self.make = make
        self.is_urgent = is_urgent
        self.nbytes = nbytes
        self.future: Future[Any] = Future()
        self.clock = timing.Clock()

    def run(self) -> None:
        try:
            with self.clock.running(timing.DECODING):
                made = self.make()
            self.future.set_result(made)
        except BaseException as error:
            self.future.set_exception(error)


class ReadAheadPool:
    """Tasks start in the order of their coming. One that is larger than the budget runs alone.

    An urgent task goes first and has as much again, since the budget may be full of what other lanes need later.

    Allocators keep memory for each thread that lives, so one that has no work ends soon. It waits a moment first, since
    a new thread would have to ask the system for that memory again.
    """

    def __init__(self, budget: int) -> None:
        self.users: WeakSet[ReadAhead[Any]] = WeakSet()
        self._budget = budget
        self._waiting: deque[ref[_Task]] = deque()
        self._started: dict[ref[_Task], int] = {}  # with their bytes
        self._unclaimed: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # started, and no thread's yet
        self._unfinished = 0  # of the started tasks
        self._threads: set[threading.Thread] = set()
        self._most_threads = 0
        self._lock = threading.Lock()

    @property
    def share(self) -> int:
        """Of the budget, for each of its users."""
        return self._budget // max(1, len(self.users))

    def submit(self, make: Callable[[], Any], cost: Cost, is_urgent: bool) -> _Task:
        task = _Task(make, cost.nbytes, is_urgent)
        with self._lock:
            self._most_threads = max(self._most_threads, cost.threads)
            self._waiting.insert(0 if is_urgent else len(self._waiting), ref(task))
            self._start_tasks()
        return task

    def take(self, task: _Task) -> Any:
        """If no thread has come to it yet, it is made here: it may stand behind what other lanes need only later."""
        if task.future.cancel():
            return task.make()
        began = time.perf_counter()
        try:
            return task.future.result()
        finally:
            timing.count_wait_for(task.clock, time.perf_counter() - began)
            with self._lock:
                self._started.pop(ref(task), None)
                self._start_tasks()

    def close(self) -> None:
        """It takes no lock, since the garbage collector may call it from a thread that has one."""
        self._budget = -1
        deadline = time.monotonic() + _JOIN_SECONDS
        self._unclaimed.put(None)
        for thread in list(self._threads):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _start_tasks(self) -> None:
        while self._unfinished < self._most_threads and (task := self._start_next()):
            self._unfinished += 1
            self._unclaimed.put(task)
            if len(self._threads) < self._unfinished:
                # A daemon, unlike an executor's threads: a stalled read must not keep the program from exiting.
                thread = threading.Thread(target=self._work, name="shardmark-reader", daemon=True)
                self._threads.add(thread)
                thread.start()

    def _work(self) -> None:
        while True:
            has_run = self._run_next()
            with self._lock:
                self._unfinished -= has_run
                self._start_tasks()
                if not has_run and (self._budget < 0 or len(self._threads) > self._unfinished):
                    self._threads.remove(threading.current_thread())
                    return

    def _run_next(self) -> bool:
        try:
            task = self._unclaimed.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return False
        if task is None:  # the pool is closed, which the next thread must hear too
            self._unclaimed.put(None)
            return False
        task.run()
        return True

    def _start_next(self) -> _Task | None:
        while self._waiting and self._budget >= 0:
            task = self._waiting[0]()
            if task and not task.future.cancelled():
                used = sum(self._started.values())
                if used and used + task.nbytes > self._budget * (1 + task.is_urgent):
                    return None
            self._waiting.popleft()
            if task and task.future.set_running_or_notify_cancel():
                self._started[ref(task, self._started.pop)] = task.nbytes
                return task
        return None


class ReadAhead(Generic[T]):
    """An iterator whose first item is made in the background, and further ones once ``prefetch`` is called."""

    def __init__(self, items: Iterator[T], pool: ReadAheadPool, cost: Cost) -> None:
        self._items = items
        self._pool = pool
        self._cost = cost
        self._made: deque[T | Exception | None] = deque()  # as ``_make`` gives them
        self._task: _Task | None = None
        self._given = 0
        if cost.threads:
            pool.users.add(self)
        self.prefetch()

    def prefetch(self, needed: int = 1, item_bytes: int = 0, is_urgent: bool = False) -> None:
        """See that so many items are made, as far as this iterator's share of the budget allows.

        Items that are smaller than the cost says are made several in one go. That spares switches between threads, and
        a decompressor's last output is still in the processor's cache. It never gets further ahead than it has come,
        so that a short look stays cheap.
        """
        if self._task or not self._cost.threads:
            return
        item_bytes = max(1, item_bytes or self._cost.nbytes)
        most = max(1, min(self._given, self._pool.share // item_bytes))
        if len(self._made) < min(needed, most):
            count = min(most, max(needed, self._cost.nbytes // item_bytes))
            cost = self._cost._replace(nbytes=max(self._cost.nbytes, count * item_bytes if count > 1 else 0))
            self._task = self._pool.submit(partial(_make, self._items, count), cost, is_urgent)

    def __iter__(self) -> "ReadAhead[T]":
        return self

    def __next__(self) -> T:
        if self._task and not self._made:
            task, self._task = self._task, None
            self._made += self._pool.take(task)
        item = self._made.popleft() if self._made else next(self._items, None)
        if isinstance(item, Exception):
            raise item
        if item is None:
            raise StopIteration
        self._given += 1
        return item


def _make(items: Iterator[T], count: int) -> list[T | Exception | None]:
    """The next items. The last may be None for the end, or the error that ended them."""
    made: list[T | Exception | None] = []
    try:
        made += islice(chain(items, [None]), count)
    except Exception as error:
        made.append(error)
    return made
