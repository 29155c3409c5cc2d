"""Runs users' code under seeded global generators, so that its random numbers resume exactly.

Only one thread of a process may do so at a time: the one that iterates.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardmark.pipeline.global_generators import get_states, reseed, set_states


class GlobalGenerators:
    """A worker clears ``in_use``: it has no training loop whose random numbers must be left alone."""

    in_use = True


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, and then put the training loop's back."""
    if not GlobalGenerators.in_use:
        reseed(seed)
        yield
        return
    outer = get_states()
    reseed(seed)
    try:
        yield
    finally:
        set_states(outer)


class PrivateGenerators:
    """Global generators for code that runs now and then, and goes on with the random numbers where it stopped."""

    def __init__(self) -> None:
        self._states = get_states()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = get_states()
        set_states(self._states)
        try:
            yield
        finally:
            self._states = get_states()
            set_states(outer)
