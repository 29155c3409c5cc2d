"""Looks into a stream of datasets, which is a tree of iterables with files or a generator at each leaf.

The names here are datasets' private ones. The tests run on its oldest and its newest release.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsInt

import datasets
import numpy as np
from datasets import DownloadConfig, IterableDataset
from datasets.utils.file_utils import _prepare_path_and_storage_options
from datasets.utils.sharding import _shuffle_gen_kwargs

from shardmark.order.seeds import derive_seed
from shardmark.storage.files import Location

Step = Any
"""One of datasets' iterables."""

LEAVES = ("", "Arrow", "ShuffledDataSources", "ShuffledDataSourcesArrow")
INVISIBLE = ("RebatchedArrow", "InterleavedShards")  # they change how rows travel, and not which there are
_FILE_LISTS = ("files_iterables", "files", "tar_paths")


@contextmanager
def relying_on_private_names() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise RuntimeError(
            f"datasets {datasets.__version__} builds its streams in a way that shardmark does not know: {error}. "
            "Upgrade shardmark, or install an older datasets."
        ) from error


def top_step(stream: IterableDataset) -> Step:
    """The tree as one process would iterate it in its first epoch."""
    plain = object.__new__(type(stream))  # ``copy.copy`` would share the stream's attributes with it
    vars(plain).update(vars(stream))
    plain._distributed = None
    plain._epoch = 0
    plain._starting_state_dict = None
    return plain._prepare_ex_iterable_for_iteration()


@relying_on_private_names()
def node_split(stream: IterableDataset) -> tuple[int, int] | None:
    """The rank and world size given to ``split_dataset_by_node``. We do that split, and datasets does not."""
    return stream._distributed and (stream._distributed.rank, stream._distributed.world_size)


def kind_of(step: Step) -> str:
    """The name of its class, less the endings that all have."""
    if not type(step).__module__.startswith("datasets."):
        return "unknown"
    return type(step).__name__.removesuffix("Iterable").removesuffix("Examples").removesuffix("MultiSources")


def children(step: Step) -> list[Step]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else list(getattr(step, "ex_iterables", ()))


def all_steps(step: Step) -> Iterator[Step]:
    yield step
    for child in children(step):
        yield from all_steps(child)


def seed_of(step: Step) -> int:
    """A seed of ours that stands for the state of the step's generator."""
    return _seed_for(step.generator)


def seed_of_draws(step: Step) -> int | None:
    """The same for an interleave, except that seed 0 stays 0. None if it has no seed."""
    has_seed = hasattr(step, "generator") and not is_unseeded(step)
    return seed_of(step) ^ _seed_for(np.random.default_rng(0)) if has_seed else None


def _seed_for(generator: np.random.Generator) -> int:
    state = generator.bit_generator.state["state"]
    return derive_seed(sorted(map(str, state.values()))) % 2**32


def is_unseeded(step: Step) -> bool:
    """numpy then took 128 bits from the system. Its older releases also do so for a copy, whose state does not fit."""
    bits = step.generator.bit_generator
    entropy = getattr(bits.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64 and str(type(bits)(entropy).state) == str(bits.state)


def before_shuffle(leaf: Step, shuffle: Step) -> Step:
    """A copy of a leaf whose shards are in the order that they had before a shuffle above it permuted them."""
    if kind_of(leaf).startswith("ShuffledDataSources"):
        return unshuffled(leaf)
    numbers = {key: list(range(len(each))) for key, each in leaf.kwargs.items() if isinstance(each, list)}
    permuted = _shuffle_gen_kwargs(copy.deepcopy(shuffle.generator), numbers)
    restored = {key: [leaf.kwargs[key][index] for index in np.argsort(each)] for key, each in permuted.items()}
    return with_arguments(leaf, lambda _: leaf.kwargs | restored)


@relying_on_private_names()
def epoch_of(stream: IterableDataset) -> SupportsInt:
    """The tensor that the stream's ``set_epoch`` writes into."""
    epoch: SupportsInt = stream._epoch
    return epoch


def reduce_stream(stream: IterableDataset) -> Any:
    """What ``__reduce__`` would give, less its hold on all the process's Hub file systems and their tokens."""
    attributes = {name: value for name, value in vars(stream).items() if not name.endswith("hffs_cache")}
    return object.__new__, (type(stream),), attributes


@relying_on_private_names()
def has_loaded_state(stream: IterableDataset) -> bool:
    return bool(stream._starting_state_dict)


def with_arguments(step: Step, arguments_of: Callable[[Step], dict[str, Any]]) -> Step:
    """A copy of a tree that shares no progress with it, and whose leaves get other arguments."""
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = with_arguments(step.ex_iterable, arguments_of)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = [with_arguments(child, arguments_of) for child in step.ex_iterables]
    elif kind_of(step) in LEAVES:
        step.kwargs = arguments_of(step)
    return step


def unshuffled(leaf: Step) -> Step:
    """A copy of a leaf. datasets 4 has leaves that would permute their files."""
    leaf = copy.copy(leaf)
    if kind_of(leaf).startswith("ShuffledDataSources"):
        leaf.__class__ = type(leaf).__mro__[1]
    return leaf


def builder_of(leaf: Step) -> Any:
    """The builder behind a leaf if it is one that reads files, or else None."""
    generate = getattr(leaf, "generate_tables_fn", None) or getattr(leaf, "generate_examples_fn", None)
    builder: Any = getattr(generate, "__self__", None)
    return builder if format_of(builder) and getattr(builder.config, "data_files", None) else None


def format_of(builder: Any) -> str:
    """The name of datasets' own class. For a Hub repo it makes a subclass that is named after the repo."""
    for base in type(builder).__mro__:
        is_packaged = base.__module__.startswith("datasets.packaged_modules.")
        if is_packaged and hasattr(sys.modules[base.__module__], base.__name__):
            return base.__name__
        if any(name.startswith("_generate_") for name in vars(base)):  # a builder of the user's, with rows of its own
            break
    return ""


def file_entries(leaf: Step) -> tuple[str, list[Any]]:
    """The name of the leaf's argument that lists its files, and that list."""
    for key in _FILE_LISTS if builder_of(leaf) else ():
        entries = leaf.kwargs.get(key)
        if isinstance(entries, list) and all(isinstance(_entry_url(entry), str) for entry in entries):
            return key, entries
    return "", []


def declared_rows(leaf: Step) -> int | None:
    """What the dataset card says of the split that a leaf reads, if it reads all of that as the card describes it."""
    builder = builder_of(leaf)
    if not builder or builder.config_id != builder.config.name:  # load_dataset was given files or options
        return None
    urls = sorted(split_entry(entry)[1] for entry in file_entries(leaf)[1])
    for name, split in (builder.info.splits or {}).items():
        if urls == sorted(builder.config.data_files.get(name, ())) and split.num_examples:
            return int(split.num_examples)
    return None


def split_entry(entry: Any) -> tuple[str, str]:
    """An entry's chain of decompressors, as in ``gzip://name::``, and the URL of its file."""
    chain, separator, url = str(_entry_url(entry)).rpartition("::")
    return chain + separator, url


def locations_of(leaf: Step) -> list[Location]:
    builder = builder_of(leaf)
    config = builder and DownloadConfig(token=builder.token, storage_options=builder.storage_options)
    return [location_of(url, config, chain) for chain, url in map(split_entry, file_entries(leaf)[1])]


def location_of(url: str, config: DownloadConfig | None, chain: str = "") -> Location:
    """With the options that datasets would give its file system."""
    url, options = _prepare_path_and_storage_options(url, config) if "://" in url else (url, {})
    return Location(url, options, chain)


def _entry_url(entry: Any) -> Any:
    """An entry is a URL, or a lazy iterable that was made from one."""
    return getattr(entry, "args", [entry])[0]
