"""A ``Trainer`` whose checkpoints hold the position in the stream, so that a resume replays nothing."""

import copy
import inspect
from collections.abc import Sized
from contextlib import nullcontext
from typing import Any

import datasets
import torch

from shardmark.dataset import StatefulIterableDataset, as_recipe
from shardmark.errors import StateMismatchError, warn
from shardmark.integrations import _needs
from shardmark.integrations.trainer_view import Epochs, SizedEpochs
from shardmark.integrations.trl_recipes import refuse_own_layout, standing_in
from shardmark.loader.accelerated import rank_of, refuse_other_batches
from shardmark.loader.loader import StatefulDataLoader
from shardmark.loader.ulysses import is_ulysses_adapter
from shardmark.runtime.boundaries import FIELDS

with _needs("transformers"):
    from transformers import DefaultFlowCallback, Trainer, TrainerCallback

__all__ = ["ResumableTrainer", "ResumableTrainerMixin"]

_KEY = "shardmark"  # in the stateful_callbacks of trainer_state.json
_STREAMS = (datasets.IterableDataset, StatefulIterableDataset)


class ResumableTrainerMixin:
    """Makes any subclass of `Trainer` resume a stream exactly. Datasets that are no streams are left to that class.

    Args:
        *args: Those of that class.
        strict_data: With `False`, a resume goes on although the dataset's stages, lanes or files differ, as
            `load_state_dict(state, strict=False)` does. What changed is logged.
        **kwargs: Those of that class.

    Attributes:
        train_loader: The `StatefulDataLoader` once training has begun, for `stats()` and `provenance()`.

    Example:
        ```python
        class ResumableSFTTrainer(ResumableTrainerMixin, SFTTrainer):
            pass
        ```
    """

    train_loader: StatefulDataLoader | None = None
    _epochs: Epochs | None = None

    def __init__(self: Any, *args: Any, strict_data: bool = True, **kwargs: Any) -> None:
        self._strict_data = strict_data
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        refuse_own_layout(type(self), call.arguments)
        is_trls = any(base.__module__.startswith("trl.") for base in type(self).__mro__)
        with standing_in(self, call.arguments) if is_trls else nullcontext():
            super().__init__(*call.args, **call.kwargs)

    def get_train_dataloader(self: Any) -> Any:
        """Each call gives a new loader. That of the first call in a run is the one that is trained on and saved."""
        if not isinstance(self.train_dataset, _STREAMS):
            return super().get_train_dataloader()  # type: ignore[misc]
        epochs = _training_epochs(self)
        if self._epochs is None:
            self._epochs, self.train_loader = epochs, epochs.loader
        return epochs

    def _inner_training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._epochs = self.train_loader = None
        own_loader = _OwnLoaderForCallbacks(self)
        self.callback_handler.callbacks.insert(0, own_loader)
        try:
            return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.callback_handler.remove_callback(own_loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._epochs is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._epochs is not None:
            self._epochs.begin_step()
        return super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        data = self.eval_dataset if data is None else data
        if not isinstance(data, _STREAMS):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        loader = _loader(self, data, self.args.eval_batch_size, "evaluation")
        loader.set_epoch(0)  # each evaluation is meant to repeat it
        return self.accelerator.prepare(loader)

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        loader = self.callback_handler.eval_dataloader
        is_ours = isinstance(loader, StatefulDataLoader) and loader._loop.is_running
        if loss is not None and is_ours and loader.end_of_dataloader:
            loss = _loss_of_last_step(self.accelerator, loader, loss)
        return loss, *others

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, _STREAMS):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        in_file_order = copy.copy(as_recipe(test_dataset))
        in_file_order._lanes = 1
        return ResumableTrainerMixin.get_eval_dataloader(self, in_file_order)

    def _maybe_log_save_evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a length Trainer sees one long epoch, so what it does at an epoch's end is asked for here."""
        if self.train_loader and self.train_loader._marks_last and self._epochs.has_ended:
            self._epochs.has_ended = False
            DefaultFlowCallback().on_epoch_end(self.args, self.state, self.control)
        return super()._maybe_log_save_evaluate(*args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.train_loader is not None and self.args.should_save:
            self.state.stateful_callbacks[_KEY] = self._epochs.state_dict()
        super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _load_callback_state(self: Any) -> None:
        saved = self.state.stateful_callbacks.pop(_KEY, None)
        super()._load_callback_state()  # type: ignore[misc]
        if self.train_loader is None:
            return
        if not self.args.ignore_data_skip:
            self._epochs.skipped = _batches_taken_for_done(self)
        try:
            if saved is None:
                raise StateMismatchError("This checkpoint has no position in the stream: another Trainer made it.")
            self.train_loader.load_state_dict(saved, strict=self._strict_data)
        except StateMismatchError as error:
            if not self.args.ignore_data_skip:
                raise StateMismatchError(
                    f"{error} To keep the weights and start the data from its beginning, set ignore_data_skip=True."
                ) from None
            warn(f"{error} As ignore_data_skip is set, the data starts from its beginning.")


class ResumableTrainer(ResumableTrainerMixin, Trainer):
    """`Trainer`, with the same arguments and `strict_data`. Its checkpoints hold the position in the stream.

    Example:
        ```python
        trainer = ResumableTrainer(model, TrainingArguments("output", max_steps=2, report_to=[]), train_dataset=data)
        trainer.train()  # or train(resume_from_checkpoint=True)
        ```
    """


class _OwnLoaderForCallbacks(TrainerCallback):
    """Callbacks are handed the training loader. One that looked at a batch of it would take that from the run.

    This is also where Trainer shows whether it has wrapped that loader for DeepSpeed's sequence parallelism.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, train_dataloader: Any, **kwargs: Any) -> None:
        if (epochs := self._trainer._epochs) is None:
            return
        self._trainer.callback_handler.train_dataloader = _training_epochs(self._trainer)
        if is_ulysses_adapter(train_dataloader):
            epochs.loader._follow_ulysses(train_dataloader)
            # Trainer counts out each epoch. The adapter would report its end one step late, and that step be empty.
            train_dataloader.iter = epochs.without_end()


def _training_epochs(trainer: Any) -> Epochs:
    args, is_sized = trainer.args, isinstance(trainer.train_dataset, Sized)
    strategy = (
        "group_by_length" if getattr(args, "group_by_length", False) else getattr(args, "train_sampling_strategy", "")
    )
    if strategy not in ("", "random", "sequential"):
        raise ValueError(
            f"{strategy} needs all lengths ahead, which a stream lacks. Use the recipe's batch_by_length or pack."
        )
    loader = _loader(trainer, trainer.train_dataset, trainer._train_batch_size, "training")
    refuse_other_batches(trainer.accelerator, has_short_last_step=not loader.drop_last and not loader._endless)
    loader._prefers_file_order = strategy == "sequential"
    loader._marks_last = "epoch" in (args.save_strategy, args.eval_strategy, args.logging_strategy) and not is_sized
    loader.set_epoch(loader.epoch)  # a new run is meant to repeat that of an earlier one
    return (SizedEpochs if is_sized else Epochs)(loader, lambda: int(trainer.state.global_step))


def _loss_of_last_step(accelerator: Any, loader: StatefulDataLoader, loss: torch.Tensor) -> torch.Tensor:
    """Trainer counts a process's loss once for each sample of a full batch, and keeps the first ``remainder`` counts.

    The last batches are short. So all processes give the mean over the step's samples, and as many counts are kept.
    """
    rank, world_size, _ = loader._settings().rank
    assert loader._loop.last
    samples = loader._loop.last.step.samples
    batch_size = (samples + loader.padding) // world_size
    own_samples = loss.new_tensor(min(batch_size, max(0, samples - rank * batch_size)), dtype=torch.float32)
    if world_size == accelerator.num_processes:
        loader.remainder = samples
    mean: torch.Tensor = accelerator.reduce(loss * own_samples, "sum") / accelerator.reduce(own_samples, "sum")
    return mean.to(loss.dtype)


def _batches_taken_for_done(trainer: Any) -> int:
    """As Trainer works it out at a resume."""
    accumulation = trainer.args.gradient_accumulation_steps
    is_sized = isinstance(trainer._epochs, Sized)
    steps_per_epoch = max(1, -(-len(trainer._epochs) // accumulation)) if is_sized else trainer.args.max_steps
    return int(trainer.state.global_step % steps_per_epoch * accumulation)


def _loader(trainer: Any, data: Any, batch_size: int, purpose: str) -> StatefulDataLoader:
    args = trainer.args
    context = getattr(args, "dataloader_multiprocessing_context", None) if args.dataloader_num_workers else None
    rank, world_size = rank_of(trainer.accelerator, getattr(trainer.model, "_tp_size", None) or 1)
    loader = StatefulDataLoader(
        data,
        batch_size,
        collate_fn=trainer._get_collator_with_removed_columns(trainer.data_collator, description=purpose),
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        drop_last=args.dataloader_drop_last,
        prefetch_factor=args.dataloader_prefetch_factor,
        persistent_workers=args.dataloader_persistent_workers and purpose == "training",
        multiprocessing_context=context,
        in_order=getattr(args, "dataloader_in_order", True),
        seed=args.seed if args.data_seed is None else args.data_seed,
        rank=rank,
        world_size=world_size,
    )
    loader._model_fields = _boundary_fields_of(trainer.accelerator.unwrap_model(trainer.model))
    return loader


def _boundary_fields_of(model: Any) -> tuple[str, ...]:
    """Trainer leaves out the columns that a model does not take, so these must be left out too."""
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return tuple(name for name in FIELDS if takes_any or name in parameters)
