"""The tests' stand-in Hub, in a process of its own. Start it before datasets is imported."""

import multiprocessing
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from hub import Hub

ROOT = Path(__file__).parent.parent / "build" / "benchmarks"
"""Corpora are kept here between runs. ``ROOT / "org" / name`` is the repo ``org/name``."""


class Loopback:
    def __init__(self, root=ROOT):
        self.real_hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        self._pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=_serve, args=(root, theirs), daemon=True).start()
        os.environ |= self._pipe.recv() | {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "GLOO_SOCKET_IFNAME": "lo"}

        import datasets

        datasets.config.USE_PARQUET_EXPORT = False
        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0

    def set(self, **attributes):
        """Change the Hub's attributes, and return its counts since the last call."""
        self._pipe.send(attributes)
        return self._pipe.recv()


def _serve(root, pipe):
    hub = Hub(root)
    hub.frozen = True
    pipe.send(hub.env)
    while True:
        vars(hub).update(pipe.recv())
        pipe.send(
            {
                "requests": hub.requests,
                "bytes": hub.bytes,
                "faults": hub.injected,
                "rationed": hub.rationed,
                "refused": hub.refused,
            }
        )
        hub.forget()


def in_child(function, *args):
    """Call in a forked process, so that no measurement inherits another's caches or memory."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(function(*args)))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join(5)
        process.kill()
