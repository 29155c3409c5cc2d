"""Seeds and permutations of our own, so that no library upgrade reorders a run."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. Any stretch of its multiples lies evenly over the 64-bit numbers."""


def digest(*parts: object) -> str:
    """Sixteen hex digits for plain values: numbers, strings, and tuples or lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def derive(*parts: object) -> int:
    return int(digest(*parts), 16)


def permutation(size: int, seed: int) -> NDArray[np.intp]:
    """Sort by SplitMix64. It is a bijection, so no keys tie and every sorting algorithm agrees."""
    keys = np.arange(1, size + 1, dtype=np.uint64) * GOLDEN + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)))


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class Generators:
    """The process's global generators. A worker clears ``shared``: it has no training loop to protect."""

    shared = True


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run users' code under seeded global generators, and leave the training loop's as they were."""
    if not Generators.shared:
        reseed(seed)
        yield
        return
    python, torchs = random.getstate(), torch.get_rng_state()
    numpys: Any = np.random.get_state(legacy=False)
    if numpys["bit_generator"] == "MT19937":
        numpys["state"]["key"] = numpys["state"]["key"].tolist()  # restores twenty times faster than the array
    reseed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpys)
        torch.set_rng_state(torchs)
