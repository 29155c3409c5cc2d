"""Runs users' functions on trial in a copy of this process, so that nothing that they remember can notice it."""

import gc
import io
import os
import pickle
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, NoReturn, TypeVar

import cloudpickle
import torch

from shardmark.errors import portable

A = TypeVar("A")
T = TypeVar("T")


def can_fork() -> bool:
    """Windows has no forks, and on macOS the system's own libraries can crash in one."""
    return hasattr(os, "fork") and sys.platform != "darwin"


def needs_this_process(error: Exception) -> bool:
    """Whether a function failed in a fork only because it uses the GPU, which a fork cannot."""
    return "Cannot re-initialize CUDA in forked subprocess" in str(error)


def copy_with_same_models(value: T) -> T:
    """A copy that serves in place of a fork. Functions get their own closures, objects and script's globals.

    Models are shared with the original, since the GPU may have no room for a second one.
    """
    models: list[torch.nn.Module] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: object) -> int | None:
            if not isinstance(each, torch.nn.Module):
                return None
            models.append(each)
            return len(models) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> torch.nn.Module:
            return models[number]

    Pickler(pickled := io.BytesIO()).dump(value)
    twin: T = Unpickler(io.BytesIO(pickled.getvalue())).load()
    return twin


def on_a_copy(function: Callable[[A], T], argument: A) -> T:
    """Call a function in such a way that no code of the user's within its argument can remember that."""
    try:
        if can_fork():
            return _in_a_fork(partial(function, argument))
    except Exception as error:
        if not needs_this_process(error):
            raise
    return function(copy_with_same_models(argument))


def _in_a_fork(function: Callable[[], T]) -> T:
    """The function's result, which must pickle, or its exception. It must start any threads that it needs itself."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        with open(writing, "wb") as pipe:
            child = os.fork()
            if not child:
                _answer_and_exit(function, pipe)
        try:
            data = answer.read()
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if not data:
        raise RuntimeError("A process died while it tried the recipe's functions on the first rows.")
    result: T
    result, error = pickle.loads(data)
    if error:
        raise error
    return result


def _answer_and_exit(function: Callable[[], object], pipe: BinaryIO) -> NoReturn:
    try:
        gc.freeze()  # what it has inherited is the parent's to finalize
        torch.set_num_threads(1)  # the parent's pool of threads is not here
        try:
            answer: tuple[object, Exception | None] = function(), None
        except Exception as error:
            answer = None, portable(error)
        pipe.write(cloudpickle.dumps(answer))
        pipe.flush()
    finally:
        os._exit(0)
