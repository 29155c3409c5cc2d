"""What a loader needs when it is passed straight to Lightning's ``fit``. Lightning is never imported here.

Lightning does two things that would break a resume. It fetches one batch ahead from a loader that has no length, so the
loader's own state is one batch too far. And it does not always load the state that it has saved. To correct both, we
need Lightning's training loop, which counts the batches that it has trained on.
"""

import sys
from collections.abc import Iterator
from operator import attrgetter
from types import FrameType
from typing import Any

from shardmark.checkpoint.state import State

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # the same code is published under both names

# What this module uses of the training loop. Lightning promises none of it, so we check before we rely on it.
_FIT_LOOP_ATTRIBUTES = (
    "_combined_loader_states_to_load",
    "_data_fetcher",
    "epoch_loop.batch_progress.current.ready",
    "epoch_loop.batch_progress.is_last_batch",
    "epoch_loop.batch_progress.total.ready",
    "max_batches",
    "trainer.current_epoch",
    "trainer._checkpoint_connector._loaded_checkpoint",
)


class UnknownLightningError(RuntimeError):
    """Lightning no longer has something that this module relies on."""

    def at_first_batch(self) -> Iterator[Any]:
        """An iterator that raises this error. If ``__iter__`` raised it, Lightning's cleanup would fail and hide it."""
        yield from ()
        raise self


def calling_fit_loop(loader: object) -> Any:
    """Lightning's training loop, if it is among our callers and trains on this loader. Otherwise None.

    Lightning passes a loader nothing. Its hooks go only to modules, data modules and callbacks, and a loader cannot
    register one without the trainer. So the callers' frames are the only way to the loop. ``ResumableDataModule`` is
    given the trainer, and does not need this.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if loops := _loops_module(frame):
            owner = frame.f_locals.get("self")
            if isinstance(owner, _require(loops, "_EvaluationLoop", "_PredictionLoop")):
                return None  # validation runs inside the training loop, but its batches are not trained on
            if isinstance(owner, _require(loops, "_FitLoop")):
                return owner if _trains_on(owner, loader) else None
        frame = frame.f_back
    return None


def _loops_module(frame: FrameType) -> Any:
    """The module that has Lightning's loops, if this frame runs Lightning's code. Otherwise None."""
    module_name = str(frame.f_globals.get("__name__"))
    for package in _PACKAGES:
        if module_name.startswith(f"{package}."):
            return _require(sys.modules[package], "loops")
    return None


def _trains_on(fit_loop: Any, loader: object) -> bool:
    combined = _require(fit_loop, "_combined_loader")  # None until Lightning has asked for the training data
    if combined is None or loader not in _require(combined, "flattened"):
        return False
    _require(fit_loop, *_FIT_LOOP_ATTRIBUTES)
    return True


def _require(owner: Any, *paths: str) -> Any:
    """Reads attributes of one of Lightning's objects, as ``attrgetter`` does, and explains it if one is gone."""
    try:
        return attrgetter(*paths)(owner)
    except AttributeError as error:
        raise UnknownLightningError(
            f"This release of Lightning runs its loops in a way that shardmark does not know: {error}. "
            "Upgrade shardmark, or install an older Lightning."
        ) from error


class TrainingBatches:
    """Hands a loader's batches to Lightning, and saves the position after the last batch that it has trained on."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._fetched = 0  # how many batches Lightning has fetched in the whole run
        self._restored = False  # whether a state was loaded since the last loop over the loader began
        self._first = 0  # what ``_fetched`` is once the current loop has given its first batch
        self._before: State | None = None  # the state before the batch fetched last, or None between loops

    def state_dict(self, fit_loop: Any) -> dict[str, Any]:
        loader = self.loader
        if self._before is None or fit_loop is None:
            return dict(loader._state_dict())
        state = self._before if self._fetched > trained(fit_loop) else loader._snapshot()
        is_over = fit_loop.epoch_loop.batch_progress.current.ready >= fit_loop.max_batches
        if is_over and not loader._endless:
            # Lightning ends the epoch at the loader's length or at limit_train_batches. It asks for no further batch,
            # so the loader has not moved on to the next epoch by itself.
            state = state.at_start(state.epoch + 1)
        return dict(loader._save(state))

    def load_state_dict(self, state: Any, batches: int) -> None:
        self.loader.load_state_dict(state)
        self._fetched = batches
        self._restored = True
        self._before = None

    def load_what_lightning_will_not(self, fit_loop: Any) -> None:
        """Load the loader's state from the checkpoint that Lightning is resuming from, if there is one.

        Lightning ignores the loaders' states in a checkpoint from an epoch's end. It also loads them too late if the
        model has asked for the number of batches, as ``trainer.estimated_stepping_batches`` does.
        """
        checkpoint = fit_loop.trainer._checkpoint_connector._loaded_checkpoint
        saved = checkpoint.get("loops", {}).get("fit_loop")
        states = saved["state_dict"].get("combined_loader") if saved else fit_loop._combined_loader_states_to_load
        if states:
            loaders = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
            batches = saved["epoch_loop.batch_progress"]["total"]["ready"] if saved else trained(fit_loop)
            self.load_state_dict(states[loaders.index(self.loader)], batches)

    def batches(self, fit_loop: Any) -> Iterator[Any]:
        """One loop over the loader.

        Lightning may begin a loop, fetch a batch ahead, and then drop that loop for a new one. The new loop gives that
        batch again, if it was the dropped loop's first or if the stream is endless.
        """
        loader = self.loader
        self._begin_at_lightnings_epoch(fit_loop)
        unused = self._before and self._fetched == trained(fit_loop) + 1
        if self._before and unused and (loader._endless or self._fetched == self._first):
            loader._rewind(self._before)
        if not self._restored:  # after a load, Lightning may ask for batches before it restores its own count
            self._fetched = trained(fit_loop)
        self._restored = False
        self._first = self._fetched + 1
        before = loader._upcoming(is_running=False)
        has_rough_length = _trains_on_whole_epochs(fit_loop) and loader._has_counted_length  # Lightning has asked
        loader._marks_last |= has_rough_length
        length = len(loader) if has_rough_length else 0
        for batch in loader._iterate(is_for_framework=True):
            self._fetched += 1
            self._before, before = before, loader._snapshot()
            if fit_loop and self._fetched == self._first + (fit_loop._data_fetcher.length is None):
                _restart_count(fit_loop)  # Lightning is about to train on the loop's first batch
            if has_rough_length:
                number = fit_loop._data_fetcher.fetched + 1
                _end_epoch_at(fit_loop, number if loader.end_of_dataloader else max(length, number + 1))
            yield batch
        self._before = None

    def _begin_at_lightnings_epoch(self, fit_loop: Any) -> None:
        """With ``reload_dataloaders_every_n_epochs``, a new loader takes over in a later epoch."""
        loader = self.loader
        loader._adapters.may_find_own_parts = False
        if fit_loop and not self._first and not loader._loop.progress.is_epoch_chosen and not loader.epoch:
            loader.set_epoch(fit_loop.trainer.current_epoch)


def _trains_on_whole_epochs(fit_loop: Any) -> bool:
    """Whether Lightning is to end each epoch where its one loader does."""
    if not fit_loop or len(fit_loop._combined_loader.flattened) > 1:
        return False
    limit = fit_loop.trainer.limit_train_batches
    return isinstance(limit, float) and limit == 1


def _end_epoch_at(fit_loop: Any, batches: int) -> None:
    """Lightning reads a loader's length once. But with a random filter or ``pack``, each epoch has its own."""
    trainer = fit_loop.trainer
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
        trainer.val_check_batch = batches
    fit_loop.max_batches = fit_loop._data_fetcher.length = batches


def _restart_count(fit_loop: Any) -> None:
    """Set Lightning's count of the epoch's batches back to 0, if it still holds the count of the epoch before.

    That can happen after a resume at an epoch's end. It would shift the accumulation of gradients, and cut short an
    epoch that has a length.
    """
    progress = fit_loop.epoch_loop.batch_progress
    if progress.is_last_batch:
        fit_loop._data_fetcher.fetched -= min(progress.current.ready, fit_loop._data_fetcher.fetched)
        progress.current.reset()


def trained(fit_loop: Any) -> int:
    """How many batches Lightning has begun to train on, in the whole run."""
    return int(fit_loop.epoch_loop.batch_progress.total.ready) if fit_loop else 0
