"""What a ``Trainer`` gets in place of the loader. It has no ``set_epoch``, so the position is left to the loader."""

from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shardmark.checkpoint.state import State
from shardmark.errors import DataError
from shardmark.loader.loader import StatefulDataLoader


class Epochs:
    """One epoch after another, which Trainer sees as a single one without a length.

    ``read_step`` gives Trainer's count of optimizer steps.
    """

    def __init__(self, loader: StatefulDataLoader, read_step: Callable[[], int]) -> None:
        self.loader = loader
        self._read_step = read_step
        self._before_step: tuple[int, State] | None = None  # the state from before that step's first batch
        self.has_ended = False  # an epoch, with a batch of the current step
        self.skipped = 0  # the batches of its epoch that a resumed Trainer takes for done

    def __iter__(self) -> Iterator[Any]:
        return self.without_end()

    def without_end(self) -> Iterator[Any]:
        empty = 0  # the rest of a resumed epoch may be; a second one in a row means that there is no data
        while empty < 2:
            empty += 1
            for batch in self.loader._iterate(is_for_framework=True):
                empty = 0
                self.has_ended |= self.loader.end_of_dataloader
                yield batch
        raise DataError("The training stream gives no batches. Check its filters, and dataloader_drop_last.")

    def state_dict(self) -> dict[str, Any]:
        """The position after Trainer's last step. It fetches all of a step's batches first, and may then save."""
        if self._before_step and self._before_step[0] == self._read_step():
            return self.loader._save(self._before_step[1])
        return self.loader.state_dict()

    def begin_step(self) -> None:
        self._before_step = self._read_step(), self.loader._next_to_train_on()

    # Before 5.26, transformers resumes by building a loader from these attributes, and dropping its first batches.

    batch_size = None
    drop_last = False
    prefetch_factor = None
    collate_fn = staticmethod(lambda batch: batch)
    generator = torch.Generator()

    @property
    def dataset(self) -> Any:
        return _AfterPlaceholders(self)


class SizedEpochs(Epochs):
    """Each loop over it takes ``len`` batches, and the next goes on from there, so none is lost if that is off."""

    def __init__(self, loader: StatefulDataLoader, read_step: Callable[[], int]) -> None:
        super().__init__(loader, read_step)
        self._length = len(loader)
        self._batches = self.without_end()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        skipped, self.skipped = self.skipped, 0
        return islice(self._batches, self._length - skipped)


class _AfterPlaceholders(IterableDataset[Any]):
    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs

    def __len__(self) -> int:
        return len(self._epochs.loader.dataset)

    def __iter__(self) -> Iterator[Any]:
        return chain(repeat(None, self._epochs.skipped), self._epochs)
