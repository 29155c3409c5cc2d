"""A ``Trainer`` whose checkpoints hold the position in the stream, so that a resume replays nothing."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import datasets

from shardmark.dataset import StatefulIterableDataset, as_recipe
from shardmark.errors import DataError, StateMismatchError, warn
from shardmark.integrations import _needs
from shardmark.loader.loader import StatefulDataLoader

with _needs("transformers"):
    from transformers import DefaultFlowCallback, Trainer

    from shardmark.integrations.accelerate import data_rank

__all__ = ["ResumableTrainer", "ResumableTrainerMixin"]

_KEY = "shardmark"  # in the stateful_callbacks of trainer_state.json
_STREAMS = (datasets.IterableDataset, StatefulIterableDataset)


class ResumableTrainerMixin:
    """Put it in front of any subclass of ``Trainer``. Datasets that are no streams are left to that class::

        class ResumableSFTTrainer(ResumableTrainerMixin, SFTTrainer): ...

    ``train_loader`` is the ``StatefulDataLoader`` once training has begun, for ``stats()`` and ``provenance()``.
    """

    train_loader: StatefulDataLoader | None = None
    _epochs: "_Epochs | None" = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        _refuse_own_layout(type(self), call.arguments)
        ours = {}
        if hasattr(self, "_prepare_dataset"):  # trl takes only datasets' own types, and looks at a first row
            ours = {name: data for name, data in call.arguments.items() if isinstance(data, StatefulIterableDataset)}
        for name, data in ours.items():
            first = StatefulDataLoader(data, collate_fn=list, rank=0, world_size=1).peek()
            call.arguments[name] = datasets.Dataset.from_list(first).to_iterable_dataset()
            config = call.arguments["args"]
            config.dataset_kwargs = (config.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
        super().__init__(*call.args, **call.kwargs)
        vars(self).update(ours)

    def get_train_dataloader(self: Any) -> Any:
        if not isinstance(self.train_dataset, _STREAMS):
            return super().get_train_dataloader()  # type: ignore[misc]
        self.train_loader = _loader(self, self.train_dataset, self._train_batch_size, "training")
        self.train_loader._marks_last = "epoch" in (
            self.args.save_strategy,
            self.args.eval_strategy,
            self.args.logging_strategy,
        )
        self._epochs = _Epochs(self.train_loader)
        return self._epochs

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Epochs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        data = self.eval_dataset if data is None else data
        if not isinstance(data, _STREAMS):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        return self.accelerator.prepare(_loader(self, data, self.args.eval_batch_size, "evaluation"))

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, _STREAMS):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        in_file_order = copy.copy(as_recipe(test_dataset))
        in_file_order._lanes = 1
        return ResumableTrainerMixin.get_eval_dataloader(self, in_file_order)

    def _maybe_log_save_evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer sees one long epoch, so what it does at an epoch's end is asked for here."""
        if self._epochs and self._epochs.has_ended:
            self._epochs.has_ended = False
            DefaultFlowCallback().on_epoch_end(self.args, self.state, self.control)
        return super()._maybe_log_save_evaluate(*args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.train_loader is not None and self.args.should_save:
            self.state.stateful_callbacks[_KEY] = self.train_loader.state_dict()
        super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _load_callback_state(self: Any) -> None:
        saved = self.state.stateful_callbacks.pop(_KEY, None)
        super()._load_callback_state()  # type: ignore[misc]
        if self.train_loader is None:
            return
        try:
            if saved is None:
                raise StateMismatchError("This checkpoint has no position in the stream: another Trainer made it.")
            self.train_loader.load_state_dict(saved)
        except StateMismatchError as error:
            if not self.args.ignore_data_skip:
                raise StateMismatchError(
                    f"{error} To keep the weights and start the data from its beginning, set ignore_data_skip=True."
                ) from None
            warn(f"{error} As ignore_data_skip is set, the data starts from its beginning.")


class ResumableTrainer(ResumableTrainerMixin, Trainer):
    """``Trainer``, with the same arguments.

    Example::

        ResumableTrainer(model, args, train_dataset=stream).train(resume_from_checkpoint=True)
    """


def _refuse_own_layout(trainer: type, arguments: Mapping[str, Any]) -> None:
    """trl's trainers that build their own loader repeat prompts across ranks and steps, which ours would undo."""
    given = [arguments.get("train_dataset"), arguments.get("eval_dataset")]
    given += [each for named in given if isinstance(named, Mapping) for each in named.values()]
    for base in trainer.__mro__ if any(isinstance(each, _STREAMS) for each in given) else ():
        if base.__module__.startswith("trl.") and "get_train_dataloader" in vars(base):
            raise TypeError(
                f"{base.__name__} lays out its batches itself, for example to repeat each prompt, and "
                "ResumableTrainerMixin would replace that with plain batches. Use it without the mixin."
            )


class _Epochs:
    """One epoch after another. With no ``len`` and no ``set_epoch``, Trainer leaves the position to the loader."""

    def __init__(self, loader: StatefulDataLoader) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self.has_ended = False  # an epoch, with a batch of the current step

    def __iter__(self) -> Iterator[Any]:
        empty = 0  # the rest of a resumed epoch may be; a second one in a row means that there is no data
        while empty < 2:
            empty += 1
            for batch in self.loader:
                empty = 0
                self.has_ended |= self.loader.end_of_dataloader
                yield batch
        raise DataError("The training stream gives no batches. Check its filters, and dataloader_drop_last.")


def _loader(trainer: Any, data: Any, batch_size: int, purpose: str) -> StatefulDataLoader:
    args = trainer.args
    context = args.dataloader_multiprocessing_context if args.dataloader_num_workers else None
    return StatefulDataLoader(
        data,
        batch_size,
        collate_fn=trainer._get_collator_with_removed_columns(trainer.data_collator, description=purpose),
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        drop_last=args.dataloader_drop_last,
        prefetch_factor=args.dataloader_prefetch_factor,
        persistent_workers=args.dataloader_persistent_workers and purpose == "training",
        multiprocessing_context=context,
        seed=args.seed if args.data_seed is None else args.data_seed,
        **data_rank(trainer.accelerator),  # type: ignore[arg-type]
    )
