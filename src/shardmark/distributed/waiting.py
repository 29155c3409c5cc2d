"""Waiting for other ranks, in a way that ends with their names."""

import time
from collections.abc import Iterable, Iterator


def polls(longest_sleep: float = 0.1) -> Iterator[float]:
    """The seconds waited so far, with ever longer sleeps in between."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        yield waited
        time.sleep(min(longest_sleep, 0.0001 + waited / 10))


def timed_out(rank: int, seconds: float, missing: Iterable[int], purpose: str) -> TimeoutError:
    names = ", ".join(f"rank {other}" for _, other in zip(range(20), missing))
    return TimeoutError(f"Rank {rank} waited {seconds:g} s for {names} {purpose}.")
