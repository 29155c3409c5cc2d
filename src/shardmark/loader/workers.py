"""A small pool of worker processes, in which one that dies is replaced."""

import os
import pickle
import socket
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from shardmark.errors import DataError, warn
from shardmark.loader import worker
from shardmark.loader.wire import Shipped, dumps
from shardmark.origins import CODE_BYTES, Origin
from shardmark.runs import Reports

_DEATHS = 3  # in a row, with nothing delivered in between


class WorkerTraceback(Exception):
    pass


class _Process:
    def __init__(self, context: Any, index: int, setup: worker.Setup, timeout: float) -> None:
        self.channel, theirs = socket.socketpair()
        self.trail = torch.zeros(CODE_BYTES, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        theirs.setblocking(True)
        self.channel.settimeout(timeout or None)
        self.inbox = self.channel.makefile("rb", 1 << 16)
        self.process = context.Process(
            target=worker.main, args=(index, Shipped(setup), theirs, self.trail), daemon=True
        )
        with theirs:
            self.process.start()
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.process, self.inbox, self.channel)


def _stop(owner: int, process: Any, inbox: Any, channel: socket.socket) -> None:
    if os.getpid() == owner:
        process.kill()
        process.join()
        with suppress(ValueError):
            process.close()
        inbox.close()
        channel.close()


class Workers:
    def __init__(
        self,
        setup: worker.Setup,
        context: Any,
        timeout: float,
        persistent: bool,
        locate: Callable[[int], Origin],
        reports: Reports,
    ) -> None:
        self.count = setup.count
        self._setup, self._context, self._timeout = setup, context or torch.multiprocessing, timeout
        self._persistent, self._locate, self._reports = persistent, locate, reports
        self._processes: dict[int, _Process] = {}

    def submit(self, host: int, job: Any) -> None:
        if host not in self._processes:
            self._processes[host] = _Process(self._context, host, self._setup, self._timeout)
        with suppress(ConnectionError):  # a death is dealt with when its result is due
            self._processes[host].channel.sendall(dumps(job))

    def receive(self, host: int, redo: Callable[[], Iterable[Any]]) -> Any:
        for deaths in range(1, _DEATHS + 1):
            try:
                result = pickle.load(self._processes[host].inbox)
                break
            except TimeoutError:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds, on worker {host}.") from None
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                self._bury(host, deaths)
            for job in redo():
                self.submit(host, job)
        if isinstance(result, worker.Failure):
            raise result.error from WorkerTraceback(f"in worker {host}:\n{result.trace}")
        return result

    def release(self, idle: bool) -> None:
        while self._processes and not (idle and self._persistent):
            self._processes.popitem()[1].stop()

    def _bury(self, host: int, deaths: int) -> None:
        dead = self._processes.pop(host)
        dead.process.join(5)
        code, status = int.from_bytes(bytes(dead.trail.tolist()), "big") - 1, dead.process.exitcode
        dead.stop()
        how = f"exit code {status}" + (", as from the out-of-memory killer" if status == -9 else "")
        if deaths == _DEATHS:
            place = self._locate(code)[1:] if code >= 0 else (None, None)
            where = "at or soon after this row" if code >= 0 else "before its first row"
            raise DataError(f"worker {host} died {deaths} times running ({how}), {where}", *place)
        self._reports.counts["worker_restarts"] += 1
        warn(f"Worker {host} died ({how}) and is started again. The batches do not change.")
