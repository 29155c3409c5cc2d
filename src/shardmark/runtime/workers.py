"""A small pool of worker processes, in which one that dies is replaced. Each starts when it gets its first job."""

import os
import pickle
import socket
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from shardmark import timing
from shardmark.checkpoint.state import State
from shardmark.distributed.wire import dumps
from shardmark.errors import warn
from shardmark.pipeline.origins import CODE_BYTES, CurrentRow, OriginLookup
from shardmark.runtime.adapter import DatasetAdapter, Settings
from shardmark.runtime.failure import Failure
from shardmark.runtime.jobs import Work
from shardmark.runtime.notices import Reports
from shardmark.runtime.ring import Ring
from shardmark.runtime.worker import AHEAD_BYTES, WorkerSetup, main

_MAX_DEATHS = 3  # in a row, with nothing delivered in between
_UNTOLD_BYTES = AHEAD_BYTES // 4  # of results that are read before the worker hears of it


class _Worker:
    def __init__(self, context: Any, index: int, setup: WorkerSetup, timeout: float) -> None:
        self.channel, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        theirs.setblocking(True)
        self.channel.settimeout(timeout or None)
        self.results: Any = self.channel.makefile("rb", 1 << 16)
        self.ring = Ring()
        self.current_row = torch.zeros(CODE_BYTES, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
        arguments = index, setup, theirs, self.ring, self.current_row
        self.process = context.Process(target=main, args=arguments, daemon=True)
        with theirs:
            self.process.start()
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.process, self.results, self.channel)

    def send(self, message: bytes | int) -> None:
        with suppress(ConnectionError):  # a death is dealt with when its result is due
            self.channel.sendall(pickle.dumps(message))

    def take(self) -> Any:
        result = self.ring.take(self.results)
        if self.ring.stop - self.ring.freed >= _UNTOLD_BYTES:
            self.ring.freed = self.ring.stop
            self.send(self.ring.freed)
        return result


def _stop(owner: int, process: Any, results: Any, channel: socket.socket) -> None:
    if os.getpid() != owner:  # a fork has inherited it
        return
    process.kill()
    process.join()
    with suppress(ValueError):
        process.close()
    results.close()
    channel.close()


class WorkerPool:
    """An ``Executor``. With ``persistent_workers``, idle workers stay for the next iteration."""

    def __init__(
        self, work: Work, dataset: Any, origins: OriginLookup, settings: Settings, seed: int, reports: Reports
    ) -> None:
        self.count = settings.num_workers
        self.seeds = settings.seeds
        self.running: dict[int, _Worker] = {}
        self._setup = WorkerSetup(work, dataset, self.count, settings.prefetch_factor, seed, settings.worker_init_fn)
        self._context = settings.multiprocessing_context or torch.multiprocessing
        self._timeout = settings.timeout
        self._origins = origins
        self._reports = reports
        self._persistent = settings.persistent_workers

    @classmethod
    def of(cls, adapter: DatasetAdapter, state: State, reports: Reports, **settings: Any) -> "WorkerPool":
        """``settings`` take the place of the adapter's."""
        changed, seed = replace(adapter.settings, **settings), adapter.worker_seed(state)
        return cls(adapter.work, adapter.dataset, adapter.origins, changed, seed, reports)

    def submit(self, worker: int, job: Any) -> None:
        if worker not in self.running:
            self.running[worker] = _Worker(self._context, worker, self._setup, self._timeout)
        self.running[worker].send(dumps(job))

    def receive(self, worker: int, unfinished: Callable[[], Iterable[Any]]) -> Any:
        deaths = 0
        while (result := self._read(worker)) is None:
            deaths += 1
            self._report_death(worker, deaths)
            for job in unfinished():
                self.submit(worker, job)
        if isinstance(result, Failure):
            result.throw()
        return result

    def release(self, is_idle: bool) -> None:
        if not (is_idle and self._persistent):
            while self.running:
                self.running.popitem()[1].stop()

    def _read(self, worker: int) -> Any:
        """None if the worker has died."""
        running = self.running[worker]
        try:
            with timing.step(timing.WAITING_FOR_WORKERS):
                running.results.peek(1)
            with timing.step(timing.MOVING):
                result, seconds = running.take()
        except TimeoutError:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds, on worker {worker}.") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            return None
        self._reports.workers_clock.add(seconds)
        return result

    def _report_death(self, worker: int, deaths: int) -> None:
        dead = self.running.pop(worker)
        dead.process.join(5)
        code = CurrentRow.parse(bytes(dead.current_row.tolist()))
        how = f"exit code {dead.process.exitcode}"
        if dead.process.exitcode == -9:
            how += ", as from the out-of-memory killer"
        dead.stop()
        if deaths == _MAX_DEATHS:
            where = "before its first row" if code is None else "at or soon after this row"
            raise self._origins.error(f"worker {worker} died {deaths} times running ({how}), {where}", code)
        self._reports.worker_restarts += 1
        warn(f"Worker {worker} died ({how}) and is started again. The batches do not change.")
