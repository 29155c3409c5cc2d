"""Runs users' functions on trial in a copy of this process, so that nothing that they remember can notice it."""

import gc
import os
import pickle
import signal
from collections.abc import Callable
from typing import BinaryIO, NoReturn, TypeVar

import cloudpickle
import torch

from shardmark.errors import portable

T = TypeVar("T")


def in_a_fork(function: Callable[[], T]) -> T:
    """The function's result, which must pickle, or its exception. It must start any threads that it needs itself."""
    try:
        return _in_a_child(function)
    except Exception as error:
        if not needs_this_process(error):
            raise
    return function()


def needs_this_process(error: Exception) -> bool:
    """Whether a function failed in a fork only because it uses the GPU, which a fork cannot."""
    return "Cannot re-initialize CUDA in forked subprocess" in str(error)


def _in_a_child(function: Callable[[], T]) -> T:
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
