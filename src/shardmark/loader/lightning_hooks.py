"""What a loader needs when it is given to Lightning's ``fit`` as it is. Lightning is never imported here.

Lightning tells a loader nothing, so we find its trainer among the callers. Two of its habits would break a resume: it
fetches one batch ahead of a loader that has no length, and it does not always load the state that it has saved.
"""

import sys
from collections.abc import Iterator
from typing import Any

from shardmark.checkpoint.state import State

_FRAMES = 12  # between Lightning's loop and the loader


def calling_fit_loop(loader: object) -> Any:
    """Lightning's ``_FitLoop``, if that is among the callers and has this loader for its training data."""
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES):
        if (frame := frame.f_back) is None:
            break
        if "lightning" in frame.f_globals.get("__name__", ""):
            name = type(owner := frame.f_locals.get("self")).__name__
            if name in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop"):
                training = getattr(owner._combined_loader, "flattened", ()) if name == "_FitLoop" else ()
                return owner if loader in training else None
    return None


class TrainingBatches:
    """Hands a loader's batches to Lightning, and knows the state in front of one that it has not trained on."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._fetched = 0
        self._restored = False
        self._first = 0  # the open loop's first batch; Lightning may start a loop, fetch that, and start another
        self._before: State | None = None  # the state in front of the batch fetched last, while a loop is open

    def state_dict(self, fit_loop: Any) -> dict[str, Any]:
        loader = self.loader
        if self._before is None or fit_loop is None:
            return dict(loader._state_dict())
        state = self._before if self._fetched > trained(fit_loop) else loader._snapshot()
        is_over = fit_loop.epoch_loop.batch_progress.current.ready >= fit_loop.max_batches
        if is_over and not loader._endless:  # by its length or by limit_train_batches, so the loop never ran out
            state = state.at_start(state.epoch + 1)
        return dict(loader._save(state))

    def load_state_dict(self, state: Any, batches: int) -> None:
        self.loader.load_state_dict(state)
        self._fetched = batches
        self._restored = True
        self._before = None

    def load_what_lightning_will_not(self, fit_loop: Any) -> None:
        """It drops the states at an epoch's end, and loads them too late if the model has asked for a length."""
        checkpoint = fit_loop.trainer._checkpoint_connector._loaded_checkpoint
        saved = checkpoint.get("loops", {}).get("fit_loop")
        states = saved["state_dict"].get("combined_loader") if saved else fit_loop._combined_loader_states_to_load
        if states:
            loaders = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
            batches = saved["epoch_loop.batch_progress"]["total"]["ready"] if saved else trained(fit_loop)
            self.load_state_dict(states[loaders.index(self.loader)], batches)

    def batches(self, fit_loop: Any) -> Iterator[Any]:
        loader = self.loader
        unused = self._before and self._fetched == trained(fit_loop) + 1
        if self._before and unused and (loader._endless or self._fetched == self._first):
            loader._rewind(self._before)
        if not self._restored:  # after a load, Lightning may ask for batches before it restores its own count
            self._fetched = trained(fit_loop)
        self._restored = False
        self._first = self._fetched + 1
        before = loader._upcoming(is_running=False)
        for batch in loader._iterate():
            self._fetched += 1
            self._before, before = before, loader._snapshot()
            if fit_loop and self._fetched == self._first + (fit_loop._data_fetcher.length is None):
                _restart_count(fit_loop)  # Lightning is about to train on the loop's first batch
            yield batch
        self._before = None


def _restart_count(fit_loop: Any) -> None:
    """Resumed at an epoch's end, Lightning may count the next epoch's batches on from there.

    That would shift its accumulation of gradients, and cut short an epoch that has a length.
    """
    progress = fit_loop.epoch_loop.batch_progress
    if progress.is_last_batch:
        fit_loop._data_fetcher.fetched -= min(progress.current.ready, fit_loop._data_fetcher.fetched)
        progress.current.reset()


def trained(fit_loop: Any) -> int:
    """The batches of the whole run that Lightning has taken up."""
    return int(fit_loop.epoch_loop.batch_progress.total.ready) if fit_loop else 0
