"""Seeds and permutations of our own, so that no library upgrade reorders a run.

Released orders depend on every bit of what these return, and on the exact values that callers pass.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. Any stretch of its multiples lies evenly over the 64-bit numbers."""


def digest(*parts: object) -> str:
    """Sixteen hex digits for plain values: numbers, strings, and tuples or lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts), 16)


def random_keys(size: int, seed: int) -> NDArray[np.uint64]:
    """The first outputs of SplitMix64. It is a bijection, so no two are equal."""
    keys: NDArray[np.uint64] = np.arange(1, size + 1, dtype=np.uint64) * GOLDEN + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(size: int, seed: int) -> NDArray[np.intp]:
    """The numbers below ``size`` in a random order. No keys tie, so every sorting algorithm agrees."""
    return np.argsort(random_keys(size, seed))
