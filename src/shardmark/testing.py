"""A check that a loader resumes exactly, for your tests and ours. It uses nothing but ``state_dict`` and its twin."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

__all__ = ["assert_resumes"]


def assert_resumes(make_loader: Callable[[], Any], *, steps: int = 100, cuts: Iterable[int] | None = None) -> None:
    """Cut a run at every step, and check that a new loader goes on with the same batches. States pass through JSON.

    A second run is restarted at every cut, each time from the one before.

    Args:
        make_loader: Builds the dataset and the loader anew.
        steps: The run is the first epoch, up to so many batches.
        cuts: The steps to cut at, if not all.

    Example:
        ```python
        assert_resumes(lambda: StatefulDataLoader(web.shuffle(), batch_size=8), steps=5)
        ```
    """
    loader = make_loader()
    states = [json.dumps(loader.state_dict())]
    batches = []
    for batch in islice(loader, steps):
        batches.append(batch)
        states.append(json.dumps(loader.state_dict()))
    del loader

    def resume(state: str, start: int, count: int) -> str:
        loader = make_loader()
        loader.load_state_dict(json.loads(state))
        step = start
        for batch in islice(loader, count):
            if step >= len(batches) or not _same(batch, batches[step]):
                expected = repr(batches[step])[:500] if step < len(batches) else "the end of the epoch"
                raise AssertionError(f"Resumed at step {start}, batch {step} is {batch!r:.500}, not {expected}.")
            step += 1
        if step < min(len(batches), start + count):
            raise AssertionError(f"Resumed at step {start}, the epoch ends at {step} batches, not {len(batches)}.")
        return json.dumps(loader.state_dict())

    chosen = range(len(states)) if cuts is None else sorted({cut for cut in cuts if 0 <= cut < len(states)})
    chained, at = states[0], 0
    for cut in chosen:
        resume(states[cut], cut, steps - cut)
        chained, at = resume(chained, at, cut - at), cut
    resume(chained, at, steps - at)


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
