"""Runs users' code under seeded global generators, so that its random numbers resume exactly.

Only one thread of a process may do so at a time: the one that iterates.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class GlobalGenerators:
    """A worker clears ``in_use``: it has no training loop whose random numbers must be left alone."""

    in_use = True


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)  # so that it fits an int64; only its low 32 bits are used


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, and then put the training loop's back."""
    if not GlobalGenerators.in_use:
        reseed(seed)
        yield
        return
    outer = _get_states()
    reseed(seed)
    try:
        yield
    finally:
        _set_states(outer)


class PrivateGenerators:
    """Global generators for code that runs now and then, and goes on with the random numbers where it stopped."""

    def __init__(self) -> None:
        self._states = _get_states()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = _get_states()
        _set_states(self._states)
        try:
            yield
        finally:
            self._states = _get_states()
            _set_states(outer)


def _get_states() -> tuple[Any, Any, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        key = numpy_state["state"]["key"]
        numpy_state["state"]["key"] = key.tolist()  # restores twenty times faster than the array
    return random.getstate(), numpy_state, torch.get_rng_state()


def _set_states(states: tuple[Any, Any, Any]) -> None:
    python_state, numpy_state, torch_state = states
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)
