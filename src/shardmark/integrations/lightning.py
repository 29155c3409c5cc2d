"""A ``LightningDataModule`` that resumes exactly, in mid-epoch and at an epoch's end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shardmark.checkpoint.state import State
from shardmark.integrations import _needs
from shardmark.loader.loader import StatefulDataLoader

with _needs("lightning"):
    from lightning.pytorch import LightningDataModule

__all__ = ["ResumableDataModule"]


@dataclass
class _View:
    """A loader without its state methods and its length, which Lightning would use wrongly."""

    batches: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.batches()


class ResumableDataModule(LightningDataModule):
    """Takes the training loader and, if you like, one for validation.

    Example::

        trainer.fit(model, datamodule=ResumableDataModule(loader), ckpt_path="last")
    """

    def __init__(self, train: StatefulDataLoader, val: StatefulDataLoader | None = None) -> None:
        super().__init__()
        self.train_loader = train
        self.val_loader = val
        self._fetched = 0  # Lightning fetches one batch more than it has trained on
        self._restored = False
        self._first = 0  # the open loop's first batch; Lightning may start a loop, fetch that, and start another
        self._before: State | None = None  # the state in front of the batch fetched last, while a loop is open
        if val is not None:  # Lightning validates if it finds the method
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]

    def train_dataloader(self) -> Any:
        return _View(self._training)

    def state_dict(self) -> dict[str, Any]:
        loader, trained = self.train_loader, self._trained()
        if self._before is None or self.trainer is None:
            return {"loader": loader.state_dict(), "batches": trained}
        state = self._before if self._fetched > trained else loader._snapshot()
        limited = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready >= self.trainer.num_training_batches
        if limited and not loader._endless:  # limit_train_batches has ended this epoch
            state = state.at_start(state.epoch + 1)
        return {"loader": loader._save(state), "batches": trained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.train_loader.load_state_dict(state_dict["loader"])
        self._fetched = state_dict["batches"]
        self._restored = True
        self._before = None

    def _trained(self) -> int:
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.ready if self.trainer else 0

    def _training(self) -> Iterator[Any]:
        loader = self.train_loader
        unused = self._before and self._fetched == self._trained() + 1
        if self._before and unused and (loader._endless or self._fetched == self._first):
            loader._rewind(self._before)
        if not self._restored:  # after a load, Lightning may ask for batches before it restores its own count
            self._fetched = self._trained()
        self._restored = False
        self._first = self._fetched + 1
        before = loader._upcoming(is_running=False)
        for batch in loader:
            self._fetched += 1
            self._before, before = before, loader._snapshot()
            yield batch
        self._before = None

    def _val_dataloader(self) -> Any:
        return _View(self._validation)

    def _validation(self) -> Iterator[Any]:
        """Always the first epoch from its start, wherever the sanity check or the last validation stopped."""
        loader = self.val_loader
        assert loader is not None
        loader._rewind(loader._snapshot().at_start(0))
        return iter(loader)
