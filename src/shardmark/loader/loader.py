"""The loader that users hold. It picks an adapter for its dataset, and leaves the iteration to the one loop."""

import math
import weakref
from collections.abc import Generator, Iterator, Mapping
from types import GenericAlias
from typing import Any

import datasets
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import Self

from shardmark.checkpoint.encoding import dump_state
from shardmark.checkpoint.state import State
from shardmark.dataset import StatefulIterableDataset, as_recipe
from shardmark.distributed.ranks import find_rank, given_rank
from shardmark.errors import agreed, whole_number
from shardmark.loader import explain
from shardmark.loader.accelerated import AcceleratedLoader, rank_of
from shardmark.loader.adapter import LoaderAdapter
from shardmark.loader.foreign import ForeignAdapter
from shardmark.loader.indexed import IndexedAdapter, sampler_rank, warn_of_own_generator
from shardmark.loader.lightning_hooks import TrainingBatches, calling_fit_loop
from shardmark.loader.pinning import pinned
from shardmark.loader.streams import StreamAdapter
from shardmark.pipeline.origins import Origin
from shardmark.runtime.adapter import Settings, Step
from shardmark.runtime.change import ChangeReport
from shardmark.runtime.collate import Collator
from shardmark.runtime.failure import Failure
from shardmark.runtime.loop import Hooks, Loop
from shardmark.runtime.progress import Objects

_GENERATOR_INDEX = 9  # among DataLoader's arguments that follow ``shuffle``


class StatefulDataLoader(AcceleratedLoader, DataLoader[Any]):
    """A ``DataLoader`` that resumes exactly, on any number of workers and ranks::

        loader = StatefulDataLoader(stream, batch_size=8, num_workers=4)
        state = loader.state_dict()  # at any step, on any one rank
        loader.load_state_dict(state)  # on every rank, before the loop

    It takes a ``datasets`` stream, a ``StatefulIterableDataset``, or any torch dataset, and torch's arguments.
    ``seed`` seeds ``shuffle=True``, samplers, your functions and the collator. The data rank comes from ``rank``
    and ``world_size``, from ``group`` (a process group or ``DeviceMesh``), or from torch.distributed.
    ``sharded`` says whether a foreign iterable splits itself by rank; by default we find out.
    torchdata's ``snapshot_every_n_steps`` is accepted and has no effect, since every step can be saved.
    """

    _lightning: TrainingBatches | None = None  # once Lightning iterates it
    _marks_last = False  # whether a framework needs ``end_of_dataloader`` although it has not prepared the loader

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *args: Any,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        sharded: bool | None = None,
        snapshot_every_n_steps: int | None = 1,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, datasets.IterableDatasetDict | datasets.DatasetDict):
            raise TypeError(f"This is a dict of the splits {list(dataset)}: pick one.")
        generator = args[_GENERATOR_INDEX] if len(args) > _GENERATOR_INDEX else kwargs.get("generator")
        self._seed = generator.initial_seed() if generator and not seed else whole_number("seed", seed, 0)
        is_stream = isinstance(dataset, datasets.IterableDataset | StatefulIterableDataset)
        if is_stream:
            dataset = as_recipe(dataset).shuffle(self._seed) if shuffle else as_recipe(dataset)
        in_order = kwargs.pop("in_order", True)  # torch 2.5 lacks it. Our batches are always in order.
        super().__init__(dataset, batch_size, None if is_stream else shuffle, *args, **kwargs)
        self.in_order = in_order
        if not is_stream and not seed and not generator:
            warn_of_own_generator(self)
        implied_rank = dataset._rank if is_stream else sampler_rank(self)
        self._rank = agreed("rank and world size", given_rank(rank, world_size), implied_rank)
        self._group = group
        self._sharded = sharded
        self._endless: bool = is_stream and dataset._node.endless
        self._loop = Loop(self._endless)
        weakref.finalize(self, self._loop.close)  # at exit, too

    @property
    def epoch(self) -> int:
        """The epoch of the running loop, or else of the next."""
        return self._loop.progress.epoch

    @property
    def padding(self) -> int:
        """How many repeats fill up the end of the last step, over all ranks. Only an epoch's last step has any."""
        return self._loop.last.step.padding if self._loop.last else 0

    def set_epoch(self, epoch: int) -> None:
        """Pick the next loop's epoch. Naming that of a state just loaded keeps its position."""
        self._loop.set_next_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain JSON. It waits for no worker and no rank."""
        fit_loop = self._lightning and calling_fit_loop()
        return self._lightning.state_dict(fit_loop) if self._lightning and fit_loop else self._state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> ChangeReport | None:
        """Go on from any one rank's state. ``StateMismatchError`` leaves the loader as it was.

        With ``strict=False`` the recipe may differ. Sources go on where they were, and changed stages start afresh::

            report = loader.load_state_dict(state, strict=False)  # the same state on every rank
            print(report.changes, report.max_repeated_rows)
        """
        if not strict:
            return self._loop.load_changed(self._adapter(), state_dict)
        self._loop.load(self._adapter(), state_dict)
        return None

    def close(self) -> None:
        """Stop the workers and threads at once, as leaving ``with loader:`` does. The state stays."""
        self._loop.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def seek(self, step: int) -> None:
        """Make the next batch number ``step`` of this epoch, from 0. Call it on every rank."""
        adapter = self._adapter()
        self._loop.progress.seek(step, adapter.step_size(self._state()), adapter.fresh)

    def skip(self, steps: int) -> None:
        """Pass over so many steps. Later states keep that."""
        self.seek(self._state().step + whole_number("steps", steps, 0))

    def peek(self) -> Any:
        """The next batch, without consuming it or involving another rank. ``provenance`` then describes it."""
        adapter = self._adapter()
        state = self._upcoming(self._loop.is_running)
        adapter.prepare(state)
        step = self._loop.peek(adapter, state, adapter.peek_executor(state, self._loop.reports))
        if step is None:
            raise IndexError(f"Epoch {state.epoch} has no batch {state.step}.")
        return self._to_device(step.batch)

    def provenance(self) -> list[list[Origin]]:
        """For each sample of the last batch, the rows that went into it."""
        last = self._loop.last
        if last is None:
            raise RuntimeError("There is no last batch yet: iterate, or call peek().")
        return last.adapter.provenance(last.step.tags)

    def explain(self, steps: int = 100_000) -> str:
        """The plan: how each source is read, the memory, what a resume costs, and a mixture's passes in ``steps``."""
        return explain.render(self._plan(whole_number("steps", steps)))

    def stats(self) -> dict[str, float]:
        """Counts for a logger. Those of data cover this epoch on all ranks; the rest, this loader's life here."""
        state = self._loop.progress.finished or self._state()
        self._loop.collect_cursors(state)
        reports = self._loop.reports
        return explain.totals(state) | {
            "progress": 1.0 if self._loop.progress.finished else self._progress(state),
            "retries": reports.retries,
            "worker_restarts": reports.worker_restarts,
            "padding": self.padding,
            "wait_seconds": reports.wait_seconds,
        }

    def __class_getitem__(cls, sample_type: Any) -> GenericAlias:
        return GenericAlias(cls, sample_type)

    def __bool__(self) -> bool:
        """As for any ``DataLoader``, and true for one that has no length."""
        try:
            return isinstance(self.dataset, StatefulIterableDataset) or len(self) > 0
        except TypeError:
            return True

    def __len__(self) -> int:
        return self._adapter().length(self._state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if (fit_loop := calling_fit_loop()) is None:
            return self._iterate()
        if self._lightning is None:
            self._lightning = TrainingBatches(self)
            self._lightning.load_what_lightning_will_not(fit_loop)
        return self._lightning.batches(fit_loop)

    def _iterate(self) -> Iterator[Any]:
        ticket = self._loop.take_over()
        self._loop.progress.begin()
        if isinstance(self.dataset, StatefulIterableDataset):
            return self._batches(ticket)
        if self.num_workers and self.worker_init_fn:  # whose errors torchdata raises here
            self._loop.start_workers(self._adapter())
        return _GoesOnAfterErrors(self._batches(ticket))

    def _batches(self, ticket: int) -> Generator[Any, None, None]:
        hooks = Hooks(
            self._adapter,
            overtaken="The loader was closed, or a newer loop over it has taken over. To look at a batch, use peek().",
            finish_batch=self._finish_batch,
            looks_ahead=self._marks_last or self._accelerator is not None,
            prepare_steps=pinned if self.pin_memory else iter,
        )
        with self._as_active_loader():
            yield from self._loop.batches(ticket, hooks)
            self.end_of_dataloader = True

    def _finish_batch(self, step: Step, is_last: bool) -> Any:
        remainder = step.samples if step.padding else 0
        if (is_last, remainder) != (self.end_of_dataloader, self.remainder):  # DataLoader's __setattr__ is slow
            self.end_of_dataloader, self.remainder = is_last, remainder
        return self._to_device(step.batch)

    def _adapter(self) -> LoaderAdapter:
        dataset, settings = self.dataset, self._settings()
        if isinstance(dataset, StatefulIterableDataset):
            return StreamAdapter(dataset, dataset._definition(), settings)
        if isinstance(dataset, IterableDataset):
            return ForeignAdapter(dataset, settings, self._sharded)
        return IndexedAdapter(self, settings)

    def _settings(self) -> Settings:
        rank = self._rank
        if rank is None and self._group is None and self._accelerator:
            rank = rank_of(self._accelerator)
        return Settings(
            rank=find_rank(rank, self._group),
            seed=self._seed,
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            collator=Collator(self.collate_fn, self.batch_sampler is not None, self._seed),
            timeout=self.timeout,
            num_workers=self.num_workers,
            prefetch_factor=max(1, self.prefetch_factor or 1),
            persistent_workers=self.persistent_workers,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
        )

    def _progress(self, state: State) -> float:
        if isinstance(self.dataset, StatefulIterableDataset):
            return min(state.progress().get("", 0.0), math.inf if self._endless else 1.0)
        try:
            return state.step / max(1, len(self))
        except TypeError:
            return 0.0

    def _state_dict(self) -> dict[str, Any]:
        self._loop.collect_cursors(self._loop.progress.state)
        return self._loop.progress.save(self._fresh, self._with_own_states)

    def _with_own_states(self, state: State) -> State:
        last = self._loop.last
        if self._loop.progress.objects is Objects.BETWEEN_EPOCHS:
            return self._adapter().with_own_states(state)
        return last.adapter.refreshed(state) if last and isinstance(last.adapter, LoaderAdapter) else state

    def _fresh(self) -> State:
        return self._adapter().fresh()

    def _state(self) -> State:
        return self._loop.progress.current(self._fresh)

    def _plan(self, steps: int = 100_000) -> dict[str, Any]:
        return self._adapter().explain(self._snapshot(), steps)

    # The rest is for frameworks that fetch batches ahead of their use.

    def _snapshot(self) -> State:
        return self._state().copy()

    def _upcoming(self, is_running: bool) -> State:
        return self._loop.progress.upcoming(self._fresh, is_running)

    def _save(self, snapshot: State) -> dict[str, Any]:
        """As ``state_dict``, for an earlier moment."""
        self._loop.collect_cursors(snapshot)
        return dump_state(snapshot)

    def _rewind(self, snapshot: State) -> None:
        """Take back the batches since then."""
        self._loop.stop()
        self._loop.progress.move(snapshot.copy())


class _GoesOnAfterErrors(Iterator[Any]):
    """A generator ends when it raises, and torch's iterators do not."""

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches = batches
        self.close = batches.close

    def __next__(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, Failure):
            batch.throw()
        return batch
