"""What runs inside a worker process."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker

from shardmark.loader.wire import Shipped, dumps
from shardmark.origins import Trail
from shardmark.randomness import Generators, reseed

_OUTBOX_BYTES = 1 << 20  # small batches may queue up to this, beyond prefetch_factor, and leave together


@dataclass
class Setup:
    work: Callable[[Any], Iterator[Any]]
    dataset: Any
    count: int
    prefetch: int
    seed: int
    init: Callable[[int], None] | None


@dataclass
class Failure:
    error: BaseException
    trace: str


class Info(torch_worker.WorkerInfo):
    """What ``get_worker_info()`` returns. It notes whether anyone asks which worker this is."""

    asked = False

    def __getattribute__(self, name: str) -> Any:
        Info.asked |= name in ("id", "num_workers")
        return object.__getattribute__(self, name)


class _Outbox:
    """Sends in the background, so that the worker goes on while the loader is not reading."""

    def __init__(self, channel: socket.socket, prefetch: int) -> None:
        self._channel, self._prefetch = channel, prefetch
        self._messages: list[bytes] = []
        self._count = self._bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._send, daemon=True).start()

    def put(self, message: bytes) -> None:
        with self._changed:
            self._messages.append(message)
            self._count, self._bytes = self._count + 1, self._bytes + len(message)
            self._changed.notify()
            self._changed.wait_for(lambda: self._count < self._prefetch or self._bytes < _OUTBOX_BYTES)

    def _send(self) -> None:
        while True:
            with self._changed:
                messages = self._changed.wait_for(lambda: self._messages)
                self._messages = []
            data = b"".join(messages)
            try:
                self._channel.sendall(data)
            except OSError:
                os._exit(0)
            with self._changed:
                self._count, self._bytes = self._count - len(messages), self._bytes - len(data)
                self._changed.notify()


def main(index: int, shipped: Shipped, channel: socket.socket, trail: torch.Tensor) -> None:
    gc.freeze()  # what a fork inherited is the parent's to finalize, and no use to scan
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loader gets Ctrl-C too, and ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    setup: Setup = shipped.value
    Generators.shared, Info.asked, Trail.memory = False, False, trail.numpy().data
    torch_worker._worker_info = Info(id=index, num_workers=setup.count, seed=setup.seed + index, dataset=setup.dataset)
    outbox, inbox = _Outbox(channel, setup.prefetch), channel.makefile("rb")
    try:
        reseed(setup.seed + index)
        if setup.init:
            setup.init(index)
        while inbox.peek(1):
            for result in setup.work(pickle.load(inbox)):
                outbox.put(dumps(result))
    except Exception as error:
        outbox.put(dumps(Failure(_portable(error), traceback.format_exc())))
        threading.Event().wait()  # until the loader has read it


def _portable(error: Exception) -> BaseException:
    try:
        pickle.loads(dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _exit_with_parent() -> None:
    parent, started_by = multiprocessing.parent_process(), os.getppid()
    assert parent
    while not wait([parent.sentinel], 0.5) and os.getppid() == started_by:
        pass
    os._exit(0)
