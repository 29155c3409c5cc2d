"""A ``LightningDataModule`` that resumes exactly, in mid-epoch and at an epoch's end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from shardmark.dataset import StatefulIterableDataset
from shardmark.integrations import _needs
from shardmark.loader.lightning_hooks import TrainingBatches, trained
from shardmark.loader.loader import StatefulDataLoader

with _needs("lightning"):
    from lightning.fabric.utilities.data import sized_len
    from lightning.pytorch import LightningDataModule
    from lightning_utilities.core.apply_func import apply_to_collection

__all__ = ["ResumableDataModule"]


class _View:
    """A loader without its state methods, which Lightning would use wrongly."""

    def __init__(self, loader: StatefulDataLoader, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class _SizedView(_View):
    def __len__(self) -> int:
        return len(self._loader)


class ResumableDataModule(LightningDataModule):
    """Hands loaders to Lightning, and saves the training loader's position with each checkpoint.

    Args:
        train: The training loader.
        val: A validation loader, or a list or dict of them. Each validation starts from the top.

    Example:
        ```python
        datamodule = ResumableDataModule(loader)  # trainer.fit(module, datamodule=datamodule, ckpt_path="last")
        ```
    """

    def __init__(
        self,
        train: StatefulDataLoader,
        val: StatefulDataLoader | Sequence[StatefulDataLoader] | Mapping[str, StatefulDataLoader] | None = None,
    ) -> None:
        super().__init__()
        self.train_loader = train
        self.val_loader = val
        self._training = TrainingBatches(train)
        if val is not None:  # Lightning validates if it finds the method
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]

    def train_dataloader(self) -> Any:
        return _view(self.train_loader, lambda: self._training.batches(self._fit_loop))

    def state_dict(self) -> dict[str, Any]:
        return {"loader": self._training.state_dict(self._fit_loop), "batches": trained(self._fit_loop)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.load_state_dict(state_dict["loader"], state_dict["batches"])

    @property
    def _fit_loop(self) -> Any:
        return self.trainer and self.trainer.fit_loop

    def _val_dataloader(self) -> Any:
        return apply_to_collection(
            self.val_loader, StatefulDataLoader, lambda loader: _view(loader, partial(_from_the_start, loader))
        )


def _view(loader: StatefulDataLoader, batches: Callable[[], Iterator[Any]]) -> _View:
    """Lightning ends an epoch at its length. That of a foreign iterable stays hidden, since it is often a guess."""
    data = loader.dataset
    is_guess = isinstance(data, IterableDataset) and not isinstance(data, StatefulIterableDataset)
    return _View(loader, batches) if is_guess or sized_len(loader) is None else _SizedView(loader, batches)


def _from_the_start(loader: StatefulDataLoader) -> Iterator[Any]:
    """Always the first epoch, wherever the sanity check or the last validation stopped."""
    loader._adapters.may_find_own_parts = False
    loader._rewind(loader._snapshot().at_start(0))
    loader.set_epoch(0)
    return loader._iterate(is_for_framework=True)
