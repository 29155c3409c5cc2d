"""Copies the next batch to pinned memory in a thread, while the training loop uses the one before."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from shardmark.runtime.adapter import Step


def pinned(steps: Iterator[Step]) -> Iterator[Step]:
    """The steps as they are if there is no accelerator."""
    set_device = _device_setter()
    return _pinned(steps, set_device) if set_device else steps


def _device_setter() -> Callable[[], None] | None:
    """A new thread would otherwise take up memory on the first GPU."""
    if not torch.accelerator.is_available():
        return None
    return partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())


def _pinned(steps: Iterator[Step], set_device: Callable[[], None]) -> Iterator[Step]:
    """An error in reading a step comes after the step before it, as it does without pinning."""
    with ThreadPoolExecutor(1, "shardmark-pin", set_device) as thread:
        waiting: list[Future[Step]] = []
        try:
            for step in steps:
                waiting.append(thread.submit(_pin, step))
                if len(waiting) > 1:
                    ready, waiting = waiting, []
                    yield ready[0].result()
                    waiting = ready[1:]
        except Exception:
            yield from (future.result() for future in waiting)
            raise
        yield from (future.result() for future in waiting)


def _pin(step: Step) -> Step:
    return step._replace(batch=pin_memory(step.batch))  # type: ignore[no-untyped-call]
