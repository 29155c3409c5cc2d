"""Runs users' code under seeded global generators, so that its random numbers resume exactly.

Only one thread of a process may do so at a time: the one that iterates.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardmark.pipeline.global_generators import get_states, reseed, set_states


class GlobalGenerators:
    """Whether a training loop in this process uses the global generators, so that we must put their states back.

    A worker process has no training loop. It sets ``in_use`` to False, which saves it that work.
    """

    in_use = True


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the ``with`` block, and then put back the states that they had before it."""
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
    """Separate states of the global generators, for code that runs in turns with the training loop, such as a sampler.

    Each ``active`` block goes on with the random numbers where the last one stopped.
    """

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
