"""What a loader needs under DeepSpeed's sequence parallelism, which is called Ulysses. DeepSpeed is never imported.

DeepSpeed wraps the loader in an adapter. That takes one batch from each process of a group at once, and gives them out
one after another, over several steps of training. So a checkpoint may fall between two batches that the loader has both
delivered. It then holds the state from before them, and how many are done. A resume fetches all again, and drops those.
"""

import sys
from typing import Any

from shardmark.checkpoint.state import State, UlyssesStep
from shardmark.errors import warn

_MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"


def is_ulysses_adapter(value: object) -> bool:
    return any(base.__module__ == _MODULE for base in type(value).__mro__)


def calling_ulysses_adapter() -> Any:
    """DeepSpeed's adapter, if it has called the function that calls this one. Otherwise None.

    ``accelerator.prepare`` makes the adapter and tells the loader nothing, so the caller's frame is the only way to it.
    """
    caller = sys._getframe(1).f_back
    return caller.f_locals["self"] if caller and caller.f_globals.get("__name__") == _MODULE else None


class Ulysses:
    """Follows one adapter. It has no hook, so this takes the place of its method ``refill``, which fetches batches."""

    def __init__(self, adapter: Any, loader: Any) -> None:
        if not hasattr(adapter, "refill"):
            raise _unknown_deepspeed("refill")
        self.adapter = adapter
        self._loader = loader
        self._before: State | None = None  # the loader's state in front of the batches that were fetched last
        self._is_fetching = False
        self._refill, adapter.refill = adapter.refill, self._fetch

    def state_behind_loader(self) -> State | None:
        """Where training stands, or None if it has had all that the loader has delivered."""
        if self._before is None or not (self._is_fetching or self._waiting):
            return None
        state = self._before.copy()
        if not self._is_fetching:  # as a signal handler may find it
            state.ulysses_step = self._step(done=self.adapter.sp_world_size - len(self._waiting))
        return state

    def can_go_on_within(self, step: UlyssesStep) -> bool:
        """Whether the batches of that step are the same here as where it was saved."""
        return step == self._step(step.done) and step.done < step.group_size

    def drop_waiting_batches(self) -> None:
        self._waiting.clear()

    @property
    def _waiting(self) -> Any:
        if not hasattr(self.adapter, "micro_batches"):
            raise _unknown_deepspeed("micro_batches")
        return self.adapter.micro_batches

    def _step(self, done: int) -> UlyssesStep:
        settings = self._loader._settings()
        return UlyssesStep(done, self.adapter.sp_world_size, settings.rank.world_size, settings.batch_size)

    def _fetch(self) -> None:
        self._before = self._loader._upcoming(self._loader._loop.is_running)
        self._is_fetching = True
        try:
            self._refill()
            step = self._before.ulysses_step
            for _ in range(step.done if step and self.can_go_on_within(step) else 0):
                del self._waiting[0]
        finally:
            self._is_fetching = False


def warn_if_batches_repeat(step: UlyssesStep, ulysses: Ulysses | None) -> None:
    if not (ulysses and ulysses.can_go_on_within(step)):
        samples = step.done * step.batch_size * step.world_size // step.group_size
        warn(
            f"Up to {samples} samples come twice. The state was saved within a step of sequence parallelism, with "
            f"sp_size={step.group_size}, {step.world_size} processes and batches of {step.batch_size}. "
            "Those differ now, so that step starts again."
        )


def _unknown_deepspeed(name: str) -> RuntimeError:
    return RuntimeError(
        f"This release of DeepSpeed wraps loaders in a way that shardmark does not know: its adapter has no {name}. "
        "Upgrade shardmark, or install an older DeepSpeed."
    )
