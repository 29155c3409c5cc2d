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
    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        key = numpy_state["state"]["key"]
        numpy_state["state"]["key"] = key.tolist()  # restores twenty times faster than the array
    reseed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
