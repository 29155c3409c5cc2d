"""Lets trl prepare a recipe as it prepares a stream: it tokenizes, truncates and packs a stand-in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import datasets

from shardmark.dataset import StatefulIterableDataset
from shardmark.hf.stand_in import StandIn
from shardmark.hf.translate import translate
from shardmark.loader.loader import StatefulDataLoader

_DATASETS = ("train_dataset", "eval_dataset")


def refuse_own_layout(trainer: type, arguments: Mapping[str, Any]) -> None:
    """trl's trainers that build their own loader repeat prompts across ranks and steps, which ours would undo."""
    given = [each for name in _DATASETS for each in _each(arguments.get(name))]
    if not any(isinstance(each, datasets.IterableDataset | StatefulIterableDataset) for each in given):
        return
    for base in trainer.__mro__:
        # Older releases of DPOTrainer override the method only to precompute, which they cannot do for a stream.
        if (
            base.__module__.startswith("trl.")
            and "get_train_dataloader" in vars(base)
            and base.__name__ != "DPOTrainer"
        ):
            raise TypeError(
                f"{base.__name__} lays out its batches itself, for example to repeat each prompt, and "
                "ResumableTrainerMixin would replace that with plain batches. Use it without the mixin."
            )


@contextmanager
def standing_in(trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Put stand-ins among the constructor's arguments, and afterwards recipes on the trainer again."""
    given, config = {name: arguments.get(name) for name in _DATASETS}, arguments.get("args")
    for name in (name for name in _DATASETS if name in arguments):
        arguments[name] = _for_each(given[name], given[name], lambda recipe, _: _stand_in(recipe))
    train = given["train_dataset"]
    if _is_packed(train) and hasattr(config, "dataset_kwargs"):
        config.dataset_kwargs = (config.dataset_kwargs or {}) | {"skip_prepare_dataset": True}  # type: ignore[union-attr]
    hides_length = hasattr(train, "__len__") and isinstance(train, StatefulIterableDataset)
    max_steps = getattr(config, "max_steps", None)
    if hides_length and config is not None:  # Trainer insists on one or the other
        config.max_steps = max(1, config.max_steps)
    try:
        yield
    finally:
        if hides_length and config is not None:
            config.max_steps = max_steps
    packs = bool(getattr(config, "packing", False))
    for name, data in given.items():
        if any(isinstance(each, StatefulIterableDataset) for each in _each(data)):
            recipes = _for_each(data, getattr(trainer, name), lambda recipe, stream: _prepared(recipe, stream, packs))
            setattr(trainer, name, recipes)


def _each(data: Any) -> list[Any]:
    return list(data.values()) if isinstance(data, Mapping) else [data]


def _for_each(given: Any, current: Any, change: Any) -> Any:
    """``current``, changed wherever the user gave a recipe. Evaluation may have several datasets by name."""
    if isinstance(given, Mapping) and any(isinstance(each, StatefulIterableDataset) for each in given.values()):
        return {name: _for_each(each, current[name], change) for name, each in given.items()}
    return change(given, current) if isinstance(given, StatefulIterableDataset) else current


def _is_packed(data: Any) -> bool:
    return isinstance(data, StatefulIterableDataset) and any(node.makes_batches for _, node in data._node.nodes())


def _stand_in(recipe: StatefulIterableDataset) -> Any:
    first_rows: list[Any] = []

    def rows() -> Iterator[Any]:
        """trl looks at the first row many times, which is read once. Only a look at more reads on."""
        loader = StatefulDataLoader(recipe, collate_fn=list, seed=0, rank=0, world_size=1)
        if not first_rows:
            first_rows.extend(loader.peek())
        yield dict(first_rows[0])
        loader.seek(1)
        yield from (row for [row] in loader)

    return StandIn(recipe._node, rows).as_stream()


def _prepared(recipe: StatefulIterableDataset, stream: Any, packs: bool) -> StatefulIterableDataset:
    """trl drops next to no row unless it packs, so a length that the user gave stays."""
    if _is_packed(recipe):
        return recipe
    prepared = recipe._then(translate(stream, recipe._node.policy, cache=None))
    return prepared.with_length(None if packs else recipe._length.given) if recipe._length else prepared
