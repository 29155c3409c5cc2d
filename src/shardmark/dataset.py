"""The recipe that users build: a stream, and what is done to it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import datasets
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmark.errors import StateMismatchError
from shardmark.lanes import Recipe
from shardmark.node import Node, Policy, Shuffling, positive
from shardmark.order import consumed, walk
from shardmark.progress import Progress
from shardmark.runs import Inline, Reports, Runs
from shardmark.stages import columns
from shardmark.stages.format import Format, Formatting
from shardmark.stages.mix import Mix, as_schedule
from shardmark.stages.pack import Pack, Packing
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.tokenize import Tokenize
from shardmark.stages.transform import Call, Transform
from shardmark.state import BRANCH, MAX_LANES, State, dump
from shardmark.translate import split_of, translate

LANES_PER_RANK = 8
Names = str | Sequence[str]


class StatefulIterableDataset(IterableDataset[Any]):
    """A ``datasets`` stream with one order and an exact resume. Each method returns a new recipe::

        data = StatefulIterableDataset(stream).shuffle(seed=0).tokenize(tokenizer).pack(2048).repeat(None)

    ``lanes`` pins the order across world sizes (default: 8 a rank). ``on_error="skip"`` passes over up to
    ``max_skipped`` bad rows and corrupt files an epoch. A read fails after ``retry_seconds`` without progress.
    Alone or in another loader it splits by worker, and by rank only when given ``rank`` and ``world_size``.
    """

    _asked: torch.Tensor | None  # how often set_epoch was called, and with what; persistent workers see it
    _heard: int

    def __init__(
        self,
        source: Any,
        *,
        lanes: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        max_skipped: int = 1000,
        retry_seconds: float = 600,
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        if lanes is not None and positive("lanes", lanes) > MAX_LANES:
            raise ValueError(f"lanes must be at most {MAX_LANES}, not {lanes}.")
        if not retry_seconds >= 0:
            raise ValueError(f"retry_seconds must not be negative, and is {retry_seconds!r}.")
        self._lanes, self._seat = lanes and int(lanes), seat(rank, world_size)
        if isinstance(source, datasets.IterableDataset):
            self._seat = one("rank and world size", self._seat, split_of(source))
            source = translate(
                source, Policy(on_error == "skip", positive("max_skipped", max_skipped, 0), retry_seconds)
            )
        elif not isinstance(source, Node):
            pick = " Pick a split." if isinstance(source, Mapping) else ""
            raise TypeError(
                f"The source must come from load_dataset(..., streaming=True), and is a {type(source).__name__}.{pick} "
                "StatefulDataLoader takes other datasets directly."
            )
        self._reset(source)

    def shuffle(self, seed: int = 0, buffer_size: int = 1000, spread: int | None = None) -> "StatefulIterableDataset":
        """Shuffle anew in each epoch and pass, in windows of ``buffer_size`` rows a lane from ``spread`` places."""
        places = None if spread is None else positive("spread", spread)
        shuffling = Shuffling(positive("seed", seed, 0), positive("buffer_size", buffer_size), places)
        return self._then(Shuffle(self._node, shuffling))

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        features: Any = None,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "StatefulIterableDataset":
        """As in datasets, within each lane. Random numbers resume exactly. Indices are unique, and not file order."""
        inputs, removed = input_columns and columns.listed(input_columns), columns.listed(remove_columns or [])
        if function is None:
            node = columns.remove(self._node, removed)
        else:
            arguments = (with_indices, inputs, batched, batch_size, drop_last_batch, removed, fn_kwargs or {})
            node = Transform(self._node, Call(function, False, *arguments))
        return self._then(node if features is None else Format(node, Formatting(features)))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "StatefulIterableDataset":
        """Keep the rows for which ``function`` is true, as in datasets."""
        if function is None:
            return self._then(self._node)
        inputs = input_columns and columns.listed(input_columns)
        call = Call(function, True, with_indices, inputs, batched, batch_size, fn_kwargs=fn_kwargs or {})
        return self._then(Transform(self._node, call))

    def select_columns(self, column_names: Names) -> "StatefulIterableDataset":
        """Keep only these columns. The others are not read, unless a function before this may need them."""
        return self._then(columns.select(self._node, column_names))

    def remove_columns(self, column_names: Names) -> "StatefulIterableDataset":
        """Drop these columns."""
        return self._then(columns.remove(self._node, column_names))

    def repeat(self, num_times: int | None) -> "StatefulIterableDataset":
        """Make an epoch of so many passes, or of endless ones for None. A shuffle before it is new in each pass."""
        return self._then(Repeat(self._node, None if num_times is None else max(0, num_times)))

    def tokenize(self, tokenizer: Any, column: str = "text", *, fast: bool = True) -> "StatefulIterableDataset":
        """Replace ``column`` with ``input_ids``, as ``tokenizer(text)`` gives them.

        With ``fast``, another encoder does the work if it is installed and agrees with the tokenizer.
        """
        return self._then(Tokenize(self._node, tokenizer, column, fast))

    def pack(
        self,
        seq_len: int,
        mode: Literal["concat", "whole"] = "concat",
        *,
        position_ids: bool = False,
        labels: bool = False,
        eos_token_id: int | None = None,
        pad_token_id: int | None = None,
        columns: Sequence[str] | None = None,
        window: int = 256,
    ) -> "StatefulIterableDataset":
        """Pack ``input_ids`` into tensors of ``seq_len``, with EOS after each document.

        "concat" joins documents end to end, and drops under one sequence a lane at the end of a pass. "whole" fits
        them into ``window`` sequences at a time and pads; a longer one is first cut into pieces of ``seq_len``.
        ``columns`` are packed alongside (default: all that have a number for each token).
        """
        if mode not in ("concat", "whole"):
            raise ValueError(f'mode must be "concat" or "whole", not {mode!r}.')
        length, window = positive("seq_len", seq_len), positive("window", window)
        names = [columns] if isinstance(columns, str) else columns
        packing = Packing(length, mode, eos_token_id, pad_token_id, position_ids, labels, names, window)
        return self._then(Pack(self._node, packing))

    def set_epoch(self, epoch: int) -> None:
        """Pick the next pass. Another loader's workers iterate copies, so there it is needed for a reshuffle."""
        self._progress.set_epoch(epoch)
        if self._asked is None:
            self._asked = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._asked[0], self._asked[1] = self._heard + 1, epoch
        self._heard += 1

    def state_dict(self) -> dict[str, Any]:
        """The position of this dataset's own iteration. Under ``StatefulDataLoader``, save the loader's."""
        if get_worker_info() and self._progress.finished:  # the epoch goes on in the other workers
            return dump(self._progress.finished)
        return self._progress.save(self._fresh)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        fresh = self._fresh()

        def adopt(saved: State) -> None:
            if saved.eras and saved.eras[-1].schedule != fresh.eras[0].schedule and self._part()[1] > 1:
                raise StateMismatchError("Only a StatefulDataLoader can change a mixture's weights in workers.")
            self._recipe.adopt(saved, fresh)

        self._progress.load(state, fresh, self._lanes, adopt)

    def __iter__(self) -> Iterator[Any]:
        if self._asked is not None and int(self._asked[0]) != self._heard:  # in a persistent worker
            self._heard, epoch = self._asked.tolist()
            self._progress.set_epoch(epoch)
        self._progress.begin(counts=bool(get_worker_info()))
        return self._samples()

    def _samples(self) -> Iterator[Any]:
        progress, (part, parts) = self._progress, self._part()
        state = progress.fix(self._fresh)
        self._recipe.prepare(state)
        counts = consumed(range(part, state.lanes, parts), 1, state.ends, state.position)
        hosts = Inline(self._recipe)
        try:
            runs = Runs(hosts, state, counts, False, self._recipe.policies, self._reports)

            def probe(lane: int, turn: int) -> None:
                if lane not in state.ends and not runs.get(lane, turn).size:
                    state.ends[lane] = turn

            for piece in walk(counts, 1, state.ends, probe):
                [sample] = runs.get(piece.lane, piece.start).payload
                progress.deliver(1, runs.release([piece]))
                yield sample
                if progress.state is not state:
                    raise RuntimeError("The dataset was moved or iterated again while this loop was running.")
            progress.finish(runs.finish(counts))
        finally:
            hosts.release(idle=False)

    def _part(self) -> tuple[int, int]:
        (rank, world_size), worker = self._seat or (0, 1), get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return rank + world_size * index, world_size * workers

    def _fresh(self) -> State:
        state = self._recipe.fresh(self._lanes or LANES_PER_RANK * (self._seat or (0, 1))[1], 1)
        state.fingerprint[""].append("iterated alone, as part {} of {}".format(*self._part()))
        return state

    def _then(self, node: Node) -> "StatefulIterableDataset":
        recipe = copy.copy(self)
        recipe._reset(node)
        return recipe

    def _reset(self, node: Node) -> None:
        self._node, self._recipe = node, Recipe(node, 0)
        self._progress, self._reports = Progress(node.endless), Reports()
        self._asked, self._heard = None, 0


def mix(sources: Mapping[str, Any], weights: Mapping[Any, Any]) -> StatefulIterableDataset:
    """An endless mixture of recipes or streams, by name. Each source starts again when it runs out::

        mix({"web": web, "code": code}, {"web": 0.8, "code": 0.2})
        mix({"web": web, "code": code}, {0: {"web": 4, "code": 1}, 1_000_000: {"web": 1, "code": 1}})

    The second form changes the weights at a number of samples. A resume may change weights and sources.
    """
    if not isinstance(sources, Mapping) or not all(isinstance(n, str) and n and BRANCH not in n for n in sources):
        raise TypeError(f"sources must be a dict by name, and a name is some text without {BRANCH!r}.")
    schedule = as_schedule(weights, set(sources))
    recipes = {name: as_recipe(sources[name]) for name in sorted(sources)}
    nodes = {name: each._node if each._node.endless else Repeat(each._node, None) for name, each in recipes.items()}
    mixed = StatefulIterableDataset(Mix(nodes, schedule, "endless"))
    mixed._lanes = one("lanes", *(recipe._lanes for recipe in recipes.values()))
    mixed._seat = one("rank and world size", *(recipe._seat for recipe in recipes.values()))
    return mixed


def as_recipe(source: Any) -> StatefulIterableDataset:
    return source if isinstance(source, StatefulIterableDataset) else StatefulIterableDataset(source)


def seat(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or positive("rank", rank, 0) >= positive("world_size", world_size):
        raise ValueError(f"Give both rank and world_size, the first below the second, not {rank} and {world_size}.")
    return int(rank), int(world_size)


def one(what: str, *values: Any) -> Any:
    """The value that several places may give, or None."""
    given = set(values) - {None}
    if len(given) > 1:
        raise ValueError(f"The {what} are given more than once, as {sorted(given)}. Keep one.")
    return given.pop() if given else None
