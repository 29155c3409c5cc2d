"""Copies the next batch to pinned memory in a thread, while the training loop uses the one before."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import structs
from torch.utils.data._utils.pin_memory import pin_memory

from shardmark.compat import device_setter
from shardmark.runtime.adapter import Step
from shardmark.runtime.failure import Failure


def pinned(steps: Iterator[Step]) -> Iterator[Step]:
    """The steps as they are if there is no accelerator."""
    set_device = device_setter()  # a new thread would otherwise take up memory on the first GPU
    return _pinned(steps, set_device) if set_device else steps


def _pinned(steps: Iterator[Step], set_device: Callable[[], None]) -> Iterator[Step]:
    """An error in reading a step comes after the step before it, as it does without pinning."""
    with ThreadPoolExecutor(1, "shardmark-pin", set_device) as thread:
        waiting: list[Future[Step]] = []
        try:
            for step in steps:
                waiting.append(thread.submit(_pin, step))
                ahead = 0 if isinstance(step.batch, Failure) else 1
                while len(waiting) > ahead:
                    ready, waiting = waiting, []
                    yield ready[0].result()
                    waiting = ready[1:]
        except Exception:
            yield from (future.result() for future in waiting)
            raise
        yield from (future.result() for future in waiting)


def _pin(step: Step) -> Step:
    return structs.replace(step, batch=pin_memory(step.batch))  # type: ignore[no-untyped-call]
