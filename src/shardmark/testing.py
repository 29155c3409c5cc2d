"""A check that a loader resumes exactly, for your tests and ours. It uses nothing but ``state_dict`` and its twin."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

__all__ = ["assert_resumes"]

_STEPS_AFTER_A_CUT = 8
"""How far a resumed loader is read, unless it is one of those that are read to the end."""
_CUTS_READ_TO_THE_END = 4


def assert_resumes(make_loader: Callable[[], Any], *, steps: int = 100, cuts: Iterable[int] | None = None) -> None:
    """Cut a run at every step, and check that a new loader goes on with the same batches. States pass through JSON.

    Each new loader is read for eight batches. Four of them, spread over the run, are read to its end, since a loss
    may show only much later. A second run is restarted at every cut, each time from the one before.

    Args:
        make_loader: Builds the dataset and the loader anew.
        steps: The run is the first epoch, up to so many batches.
        cuts: The steps to cut at, if not all. The loader is read to the end of the run from each of them,
            so `cuts=range(steps + 1)` is the most thorough check, and the slowest.

    Example:
        ```python
        assert_resumes(lambda: StatefulDataLoader(web.shuffle(), batch_size=8), steps=5)
        ```
    """
    run = _UnbrokenRun(make_loader, steps)
    chosen: Sequence[int]
    read_to_the_end: Sequence[int]
    if cuts is None:
        chosen = range(len(run.states))
        read_to_the_end = chosen[1 :: math.ceil(len(chosen) / _CUTS_READ_TO_THE_END)]
    else:
        chosen = read_to_the_end = sorted({cut for cut in cuts if 0 <= cut < len(run.states)})

    first_cut = chosen[0] if chosen else steps
    chained = run.check_resume(run.states[0], start=0, stop=first_cut, save_at=first_cut)
    for cut, next_cut in pairwise([*chosen, steps]):
        stop = steps if cut in read_to_the_end else min(steps, cut + _STEPS_AFTER_A_CUT)
        saved = run.check_resume(run.states[cut], cut, stop, save_at=next_cut)
        # Where both runs saved the same state, that one resume has served the second run too.
        if chained != run.states[cut]:
            saved = run.check_resume(chained, cut, next_cut, save_at=next_cut)
        chained = saved


class _UnbrokenRun:
    """The batches of a loader that is never restarted, and its state as JSON before each of them and after the last."""

    def __init__(self, make_loader: Callable[[], Any], steps: int) -> None:
        self.make_loader = make_loader
        loader = make_loader()
        self.states = [json.dumps(loader.state_dict())]
        self.batches = []
        for batch in islice(loader, steps):
            self.batches.append(batch)
            self.states.append(json.dumps(loader.state_dict()))

    def check_resume(self, state: str, start: int, stop: int, save_at: int) -> str:
        """Check a new loader's batches from step ``start`` to ``stop``, and return its state at step ``save_at``."""
        loader, batches = self.make_loader(), self.batches
        loader.load_state_dict(json.loads(state))
        saved = json.dumps(loader.state_dict()) if save_at == start else ""
        step = start
        for batch in islice(loader, stop - start):
            if step >= len(batches) or not _same(batch, batches[step]):
                expected = repr(batches[step])[:500] if step < len(batches) else "the end of the epoch"
                raise AssertionError(f"Resumed at step {start}, batch {step} is {batch!r:.500}, not {expected}.")
            step += 1
            if step == save_at:
                saved = json.dumps(loader.state_dict())
        if step < min(len(batches), stop):
            raise AssertionError(f"Resumed at step {start}, the epoch ends at {step} batches, not {len(batches)}.")
        return saved


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping):
        has_same_keys = isinstance(second, Mapping) and set(first) == set(second)
        return has_same_keys and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return isinstance(second, list | tuple) and len(first) == len(second) and all(map(_same, first, second))
    if type(first) is type(second) and isinstance(first, str | bytes | int):
        return bool(first == second)
    try:
        if isinstance(first, torch.Tensor):
            torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
        else:
            np.testing.assert_equal(first, second)
    except (AssertionError, TypeError):
        return False
    return True
