"""What runs inside a worker process. Threads do its talking, so neither end ever blocks the other by writing."""

import gc
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import torch
from torch.utils.data._utils import worker as torch_worker

from shardmark import timing
from shardmark.distributed.wire import dump_in_parts
from shardmark.pipeline.global_generators import reseed
from shardmark.pipeline.origins import CurrentRow
from shardmark.pipeline.seeding import GlobalGenerators
from shardmark.runtime.failure import Failure
from shardmark.runtime.jobs import Work
from shardmark.runtime.ring import Ring

_UNTOLD_SECONDS = 0.005
AHEAD_BYTES = 3 << 20  # small batches may queue up to this, beyond prefetch_factor


@dataclass
class WorkerSetup:
    """What a worker starts with. A fork inherits it; other start methods get it pickled, with its lambdas."""

    work: Work
    dataset: Any
    num_workers: int
    prefetch_factor: int
    seed: int
    init: Callable[[int], None] | None

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, data: bytes) -> None:
        vars(self).update(pickle.loads(data))


def main(index: int, setup: WorkerSetup, channel: socket.socket, ring: Ring, current_row: torch.Tensor) -> None:
    gc.freeze()  # what a fork inherited is the parent's to finalize, and no use to scan
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loader gets Ctrl-C too, and ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    GlobalGenerators.in_use = False
    CurrentRow.memory = current_row.numpy().data
    seed = setup.seed + index
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=index, num_workers=setup.num_workers, seed=seed, dataset=setup.dataset
    )

    outbox = _Outbox(channel, ring, setup.prefetch_factor)
    inbox = _Inbox(channel, outbox)
    clock = timing.Clock()
    try:
        reseed(seed)
        if setup.init:
            setup.init(index)
        for job in inbox:
            for message in _messages(setup.work(job), ring, clock):
                outbox.put(message)
    except Exception as error:
        outbox.put(ring.put(dump_in_parts((Failure(error), {}))))
        threading.Event().wait()  # until the loader has read it


def _messages(results: Iterator[Any], ring: Ring, clock: timing.Clock) -> Iterator[list[bytes]]:
    """Each result, with the time that the steps have taken since the last one that told it."""
    while True:
        with clock.running(timing.OTHER):
            if (result := next(results, None)) is None:
                return
            clock.switch_to(timing.MOVING)
            seconds = {}
            if sum(clock.seconds.values()) > _UNTOLD_SECONDS:
                seconds, clock.seconds = clock.seconds, {}
            message = ring.put(dump_in_parts((result, seconds)))
        yield message


class _Outbox:
    """Sends in the background, and holds the worker back once it is far enough ahead of the loader."""

    def __init__(self, channel: socket.socket, ring: Ring, prefetch_factor: int) -> None:
        self._channel = channel
        self._ring = ring
        self._prefetch_factor = prefetch_factor
        self._unsent: list[bytes] = []
        self._unread: deque[int] = deque()  # where each such result stops
        self._changed = threading.Condition()
        threading.Thread(target=self._send, daemon=True).start()

    def put(self, message: list[bytes]) -> None:
        """``message`` is what the ring has returned for its last result."""
        with self._changed:
            self._unsent += message
            self._unread.append(self._ring.stop)
            self._changed.notify_all()
            self._changed.wait_for(self._has_room)

    def mark_as_read(self, position: int) -> None:
        with self._changed:
            self._ring.freed = position
            while self._unread and self._unread[0] <= position:
                self._unread.popleft()
            self._changed.notify_all()

    def _has_room(self) -> bool:
        return len(self._unread) < self._prefetch_factor or self._ring.stop - self._ring.freed < AHEAD_BYTES

    def _send(self) -> None:
        while True:
            with self._changed:
                parts = self._changed.wait_for(lambda: self._unsent)
                self._unsent = []
            try:
                self._channel.sendall(b"".join(parts))
            except OSError:
                os._exit(0)


class _Inbox:
    """Receives in the background: pickled jobs, and the positions up to which the loader has read the results.

    A job stays pickled until its turn, so that one which fails to load does not cut off the positions behind it.
    """

    def __init__(self, channel: socket.socket, outbox: _Outbox) -> None:
        self._jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._receive, args=(channel, outbox), daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield pickle.loads(self._jobs.get())

    def _receive(self, channel: socket.socket, outbox: _Outbox) -> None:
        messages = channel.makefile("rb")
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                message = pickle.load(messages)
                if isinstance(message, int):
                    outbox.mark_as_read(message)
                else:
                    self._jobs.put(message)
        os._exit(0)  # the loader is gone


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    started_by = os.getppid()
    while not wait([parent.sentinel], 0.5) and os.getppid() == started_by:
        pass
    os._exit(0)
