"""The loader that users hold. It picks an adapter for its dataset, and leaves the iteration to the one loop."""

import math
import weakref
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from types import GenericAlias
from typing import Any

import datasets
import msgspec
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from typing_extensions import Self

from shardmark.checkpoint.encoding import dump_state
from shardmark.checkpoint.state import State
from shardmark.dataset import StatefulIterableDataset, as_recipe, checked_lanes, refuse_loaded_state
from shardmark.distributed.ranks import find_rank, given_rank
from shardmark.errors import DataError, agreed, whole_number
from shardmark.loader import epochs
from shardmark.loader.accelerated import AcceleratedLoader, rank_of
from shardmark.loader.adapter import LoaderAdapter
from shardmark.loader.adapters import Adapters
from shardmark.loader.indexed import sampler_rank, samplers_of
from shardmark.loader.lightning_hooks import TrainingBatches, UnknownLightningError, calling_fit_loop
from shardmark.loader.pinning import pinned
from shardmark.loader.seeds import SeedFinder
from shardmark.loader.ulysses import Ulysses, calling_ulysses_adapter, warn_if_batches_repeat
from shardmark.pipeline.forking import copy_with_same_models, needs_this_process
from shardmark.pipeline.origins import Origin
from shardmark.planning.change import ChangeReport
from shardmark.planning.in_use import without_finished_passes
from shardmark.reports import explain
from shardmark.reports.profile import Profile, Setup, profile_of
from shardmark.runtime import boundaries
from shardmark.runtime.adapter import Settings, Step
from shardmark.runtime.collate import Collator
from shardmark.runtime.failure import Failure
from shardmark.runtime.jobs import InlineExecutor
from shardmark.runtime.loop import Hooks, Loop
from shardmark.runtime.progress import Objects
from shardmark.sources.source import Source

_STREAMS = (datasets.IterableDataset, StatefulIterableDataset)
_GENERATOR_INDEX = 9  # among DataLoader's arguments that follow ``shuffle``


class StatefulDataLoader(AcceleratedLoader, DataLoader[Any]):
    """A `DataLoader` that resumes exactly, on any number of workers and ranks.

    Args:
        dataset: A stream from `load_dataset(streaming=True)`, a `StatefulIterableDataset`, or any torch dataset.
        batch_size: The samples of a batch on one rank. `None` gives single samples.
        shuffle: Whether to shuffle anew in each epoch. It works on streams too.
        *args: The further arguments of torch's `DataLoader`.
        seed: Seeds `shuffle=True`, a bare `shuffle()`, mixtures, samplers, your functions and the collator. By default
            it is that of `generator=`, or of a loaded state, or else the first rank's `torch.initial_seed()`.
        rank: This process's data rank. By default it comes from `group`, or from `torch.distributed`.
        world_size: The number of data ranks. Give it together with `rank`.
        group: The data-parallel process group, or a `DeviceMesh`.
        sharded: `True` if each rank has its own part of the data, and `False` if the loader is to split it. By default
            the ranks compare their data.
        lanes: As in `StatefulIterableDataset`, for a stream or a recipe.
        strict: The default of `load_state_dict`, and so also of the loads that a framework makes.
        snapshot_every_n_steps: As in torchdata. It has no effect, since every step can be saved.
        **kwargs: As in torch: `num_workers`, `collate_fn`, `drop_last` and so on. `timeout` also bounds the wait
            for other ranks. Batches always come in order.

    Example:
        ```python
        loader = StatefulDataLoader(stream, batch_size=8, shuffle=True, num_workers=2)
        ```
    """

    _lightning: TrainingBatches | None = None  # once Lightning iterates it
    _ulysses: Ulysses | None = None  # once DeepSpeed's sequence parallelism has wrapped it
    _prefers_file_order = False  # as in ``Settings``
    _model_fields: tuple[str, ...] | None = None  # of the boundaries, those that a trainer's model takes
    _marks_last = False  # whether a framework needs ``end_of_dataloader`` although it has not prepared the loader

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *args: Any,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        sharded: bool | None = None,
        lanes: int | None = None,
        strict: bool = True,
        snapshot_every_n_steps: int | None = 1,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, datasets.IterableDatasetDict | datasets.DatasetDict):
            raise TypeError(f"This is a dict of the splits {list(dataset)}: pick one.")
        generator = args[_GENERATOR_INDEX] if len(args) > _GENERATOR_INDEX else kwargs.get("generator")
        named_seed = None if seed is None else whole_number("seed", seed, 0)
        named_seed = generator.initial_seed() if generator and not named_seed else named_seed
        is_stream = isinstance(dataset, _STREAMS)
        self._given = dataset  # which for a stream is not the recipe that ``self.dataset`` is
        self._lanes = checked_lanes(lanes)
        self._strict = strict
        if is_stream:
            dataset = self._as_recipe(dataset)
        elif lanes is not None:
            raise ValueError("lanes= is for streams and recipes, and this dataset is neither.")
        in_order = kwargs.pop("in_order", True)  # torch 2.5 lacks it. Our batches are always in order.
        super().__init__(dataset, batch_size, None if is_stream else shuffle, *args, **kwargs)
        self.in_order = in_order
        implied_rank = dataset._rank if is_stream else sampler_rank(self)
        self._rank = agreed("rank and world size", given_rank(rank, world_size), implied_rank)
        self._group = group
        self._loop = Loop(self._endless)
        shufflers = [dataset] if isinstance(dataset, IterableDataset) else samplers_of(self)
        own_generator = next(filter(None, (getattr(each, "generator", None) for each in shufflers)), None)
        seed_finder = SeedFinder(named_seed, own_generator, is_told_rank=self._rank is not None)
        self._adapters = Adapters(self._loop, seed_finder, sharded, shuffles_stream=is_stream and bool(shuffle))
        self._epochs_elsewhere = self._watch_epochs()
        weakref.finalize(self, self._loop.close)  # at exit, too

    @property
    def epoch(self) -> int:
        """The epoch of the running loop, or else of the next.

        Example:
            ```python
            for epoch in range(loader.epoch, 2):  # after load_state_dict, this starts at the saved epoch
                for batch in loader:
                    pass
            ```
        """
        self._follow_epochs_elsewhere()
        return self._loop.progress.epoch

    @property
    def padding(self) -> int:
        """How many repeats end the last step, over all ranks. Only an epoch's last has any, and under one a rank.

        Example:
            ```python
            for batch in loader:
                is_padded = loader.padding > 0
            ```
        """
        return self._loop.last.step.padding if self._loop.last else 0

    def set_epoch(self, epoch: int) -> None:
        """Pick the next loop's epoch. This is optional, since a loop that runs out moves on to the next by itself.

        Args:
            epoch: Counted from 0. Naming that of a state just loaded keeps its position.

        Example:
            ```python
            loader.set_epoch(3)
            ```
        """
        self._epochs_elsewhere.take_news()
        self._loop.set_next_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain JSON. It waits for no worker and no rank.

        Another thread or a signal handler may call it too.

        Example:
            ```python
            state = loader.state_dict()  # on any one rank
            ```
        """
        if behind := self._ulysses and self._ulysses.state_behind_loader():
            return self._save(behind)
        fit_loop = self._lightning and calling_fit_loop(self)
        return self._lightning.state_dict(fit_loop) if self._lightning and fit_loop else self._state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool | None = None) -> ChangeReport | None:
        """Go on from any one rank's state. Call it on every rank.

        Args:
            state_dict: What `state_dict` returned, on this cluster or another.
            strict: With `False` the stages, lanes and files may differ. Sources go on where they were, and changed
                stages start afresh. If nothing has changed, the resume is exact. The default is the loader's.

        Returns:
            What changed, if `strict` is `False`. It is logged too.

        Raises:
            StateMismatchError: The state is damaged, or is for other data. The loader stays as it was.

        Example:
            ```python
            loader.load_state_dict(state)
            ```
        """
        adapter, state_dict = self._adapters.for_state(self, self._settings(), state_dict)
        report = None
        if self._strict if strict is None else strict:
            self._loop.load(adapter, state_dict)
        else:
            report = self._loop.load_changed(adapter, state_dict)
        self._adapters.note_loaded(adapter)
        self._epochs_elsewhere.take_news()  # the state is newer
        if self._ulysses:
            self._ulysses.drop_waiting_batches()
        return report

    def change(self, dataset: Any = None, batch_size: int | None = None) -> ChangeReport:
        """Go on with another recipe or batch size, from the next batch on. Call it on every rank at the same step.

        It works within a running loop, and loses no row. New weights and a new batch size also repeat none.

        Args:
            dataset: A stream or recipe, which may differ as under `strict=False`. `shuffle=True` applies to it too.
            batch_size: The samples of a batch on one rank.

        Returns:
            What changed.

        Raises:
            StateMismatchError: The dataset cannot take over. The loader stays as it was.

        Example:
            ```python
            for step, batch in enumerate(loader):
                if step == 3:
                    loader.change(batch_size=16)
            ```
        """
        changed = self._changed_attributes(dataset, batch_size)
        self._adapter_for_loop()  # which settles the seeds
        state = self._with_own_states(self._upcoming(self._loop.is_running))
        before = {name: vars(self)[name] for name in changed}
        vars(self).update(changed)  # DataLoader forbids setting them
        try:
            report = self._loop.change(self._adapter(), state, self._endless)
        except BaseException:
            vars(self).update(before)
            raise
        self._epochs_elsewhere = self._watch_epochs()
        self._epochs_elsewhere.take_news()
        self._take_position_from_dataset()
        return report

    def close(self) -> None:
        """Stop the workers and threads at once, as leaving `with loader:` does. The state stays.

        Example:
            ```python
            loader.close()
            ```
        """
        self._loop.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def seek(self, step: int) -> None:
        """Move within this epoch. Call it on every rank. A step in front of the loaded state is reached by replaying.

        Args:
            step: The number of the next batch, from 0.

        Example:
            ```python
            loader.seek(12)
            ```
        """
        self._follow_epochs_elsewhere()
        adapter = self._adapter()
        self._loop.progress.seek(step, adapter.step_size(self._state()), adapter.fresh)

    def skip(self, steps: int) -> None:
        """Pass over some steps, on every rank. Later states keep that.

        Args:
            steps: How many.

        Example:
            ```python
            loader.skip(3)
            ```
        """
        self._follow_epochs_elsewhere()
        if not self._loop.is_running:
            self._loop.progress.take_back_look()
        self.seek(self._state().step + whole_number("steps", steps, 0))

    def peek(self) -> Any:
        """The next batch, without consuming it or involving another rank. `provenance` then describes it.

        Example:
            ```python
            batch = loader.peek()
            ```
        """
        self._follow_epochs_elsewhere()
        adapter = self._adapters.for_peek(self, self._settings())
        state = self._upcoming(self._loop.is_running)
        state.plan = msgspec.structs.replace(state.plan, seeds=adapter.settings.seeds)
        adapter.prepare(state)
        try:
            step = self._loop.peek(adapter, state.copy(), adapter.peek_executor(state, self._loop.reports))
        except DataError as error:
            if not needs_this_process(error) or self.num_workers:
                raise
            step = self._loop.peek(adapter, state, InlineExecutor(copy_with_same_models(adapter.work)))
        finally:
            self._forget_own_set_epoch()
        if step is None:
            raise IndexError(f"Epoch {state.epoch} has no batch {state.step}.")
        return self._to_device(step.batch)

    def provenance(self) -> list[list[Origin]]:
        """For each sample of the last batch, the rows that went into it.

        In plain JSON Lines and text, the first call for a part of a file counts the lines in front of it. A batched
        `map` that changes the number of rows gives each output the origins of its whole batch. One that keeps the
        number is taken to keep the order.

        Example:
            ```python
            loader.peek()
            source, file, row = loader.provenance()[0][0]
            ```
        """
        last = self._loop.last
        if last is None:
            raise RuntimeError("There is no last batch yet: iterate, or call peek().")
        return last.adapter.provenance(last.step.tags)

    def explain(self, steps: int = 100_000) -> str:
        """The plan as text: how each source is read, the memory that it needs, and what a resume costs.

        Args:
            steps: The length of the run, from which a mixture's passes over each source are estimated.

        Example:
            ```python
            print(loader.explain())
            ```
        """
        return explain.render(explain.condensed(self._plan(whole_number("steps", steps))))

    def stats(self) -> dict[str, float]:
        """Counts for a logger, as a flat dict.

        | Keys | Cover |
        |---|---|
        | `epoch`, `step`, `samples`, `padding` | This epoch |
        | `rows`, `skipped_rows`, `skipped_files` | The epoch on all ranks |
        | `tokens`, `labelled_tokens` | The same for delivered `input_ids` without padding, and `labels` but for -100 |
        | `dropped_tokens`, `overlong_rows` | The same for all that `pack` left out, and the rows that were too long |
        | `rows/NAME`, `tokens/NAME`, `passes/NAME` | The same for each source of a mixture |
        | `progress` | The share of the epoch that is done, by bytes on disk; the passes of an endless stream |
        | `retries`, `worker_restarts`, `wait_seconds` | This loader's life in this process |

        For generators, `progress` is 0 until the epoch ends.

        Example:
            ```python
            print(f"{loader.stats()['progress']:.0%} of the epoch")
            ```
        """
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

    def profile(self) -> Profile:
        """The seconds that each step has taken since this loader was made, and a verdict on what holds training up.

        What a thread has read ahead counts only for as long as it was waited for.

        Example:
            ```python
            for batch in loader:
                pass
            print(loader.profile())
            ```
        """
        setup = Setup(self.num_workers)
        if isinstance(self.dataset, StatefulIterableDataset):
            root, lanes = self.dataset._node, -(-self._state().lanes // self._settings().rank.world_size)
            lacks_cache = any(source.described.listing.lacks_cache for source in root.find(Source))
            encoders = {node.explained().get("encoders") for _, node in root.nodes()}
            setup = Setup(self.num_workers, lanes, lacks_cache, has_slow_encoder=bool(encoders - {None, "fastokens"}))
        return profile_of(self._loop.reports, setup)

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
        if (adapter := calling_ulysses_adapter()) is not None:
            self._follow_ulysses(adapter)
        try:
            fit_loop = calling_fit_loop(self)
        except UnknownLightningError as error:
            return error.at_first_batch()
        if fit_loop is None:
            return self._iterate()
        if self._lightning is None:
            self._lightning = TrainingBatches(self)
            self._lightning.load_what_lightning_will_not(fit_loop)
        return self._lightning.batches(fit_loop)

    def _iterate(self, is_for_framework: bool = False) -> Iterator[Any]:
        """A framework has its own rules for epochs, and never takes a look."""
        self._take_position_from_dataset()
        ticket = self._loop.take_over()
        if not is_for_framework:
            self._follow_epochs_elsewhere()
        self._loop.progress.begin(may_look=not is_for_framework)
        if isinstance(self.dataset, StatefulIterableDataset):
            return self._batches(ticket)
        if self.num_workers and self.worker_init_fn:  # whose errors torchdata raises here
            self._adapters.seed_finder.probe_worker_init(self.dataset, self._settings())
        return _GoesOnAfterErrors(self._batches(ticket))

    def _batches(self, ticket: int) -> Generator[Any, None, None]:
        hooks = Hooks(
            self._adapter_for_loop,
            overtaken="The loader was closed, or a newer loop over it has taken over. To look at a batch, use peek().",
            finish_batch=self._finish_batch,
            looks_ahead=self._marks_last or self._accelerator is not None,
            prepare_steps=pinned if self.pin_memory else iter,
        )
        batches, accelerator = self._loop.batches(ticket, hooks), self._accelerator
        self._become_active_loader()
        try:
            try:
                first = list(islice(batches, 1))
            finally:
                self._forget_own_set_epoch()
            while first:
                yield first.pop()
            yield from batches
            self.end_of_dataloader = True
        finally:
            self._stop_being_active_loader(accelerator)
            batches.close()
        if finished := self._loop.progress.finished:
            epochs.note_finished(self._given, finished)

    def _adapter_for_loop(self) -> LoaderAdapter:
        adapter, progress = self._adapters.for_loop(self, self._settings()), self._loop.progress
        if not progress.is_epoch_chosen and not progress.epoch and not self._loop.last and adapter.reshuffles():
            epochs.warn_if_finished(self._given, progress.current(adapter.fresh))
        if progress.state and (step := progress.state.ulysses_step):
            warn_if_batches_repeat(step, self._ulysses)
        return adapter

    def _watch_epochs(self) -> epochs.EpochWatcher:
        return epochs.EpochWatcher([self._given, self.dataset, *samplers_of(self)])

    def _follow_epochs_elsewhere(self) -> None:
        """Runs of the old formats ignored them, so the epoch that such a run is in is finished first."""
        if self._loop.is_running or (epoch := self._epochs_elsewhere.take_news()) is None:
            return
        progress = self._loop.progress
        if not (progress.is_as_loaded and self._state().position and self._state().plan.seeds.are_of_old_format):
            progress.set_epoch(epoch)

    def _forget_own_set_epoch(self) -> None:
        """The loop has passed its epoch on to a sampler or an iterable, which is no news. A stream gets none."""
        if not isinstance(self.dataset, StatefulIterableDataset):
            self._epochs_elsewhere.take_news()

    def _take_position_from_dataset(self) -> None:
        """From now on the loader has the position, and the dataset must not be asked for it."""
        for dataset in (self._given, self.dataset):
            refuse_loaded_state(dataset)
            if isinstance(dataset, StatefulIterableDataset):
                dataset._is_read_by_loader = True

    def _finish_batch(self, step: Step, is_last: bool) -> Any:
        remainder = step.samples if step.padding else 0
        if (is_last, remainder) != (self.end_of_dataloader, self.remainder):  # DataLoader's __setattr__ is slow
            self.end_of_dataloader, self.remainder = is_last, remainder
        return self._to_device(step.batch)

    @property
    def _endless(self) -> bool:
        return isinstance(self.dataset, StatefulIterableDataset) and self.dataset._node.endless

    @property
    def _has_counted_length(self) -> bool:
        """Whether ``len`` is the count of one epoch, which the next need not keep to."""
        length = self.dataset._length if isinstance(self.dataset, StatefulIterableDataset) else None
        return length is not None and length.is_counted

    def _as_recipe(self, stream: Any) -> StatefulIterableDataset:
        refuse_loaded_state(stream)
        recipe = as_recipe(stream)
        if self._lanes is not None:
            recipe = recipe._then(recipe._node)
            recipe._lanes = agreed("lanes", self._lanes, recipe._lanes)
        return recipe

    def _changed_attributes(self, dataset: Any, batch_size: int | None) -> dict[str, Any]:
        changed: dict[str, Any] = {}
        if dataset is not None:
            if not isinstance(dataset, _STREAMS) or not isinstance(self.dataset, StatefulIterableDataset):
                raise TypeError("change() can only replace a stream or a recipe, and only with another.")
            changed["_given"], changed["dataset"] = dataset, self._as_recipe(dataset)
            agreed("rank and world size", self._rank, changed["dataset"]._rank)
        if batch_size is not None:
            if self.batch_size is None:
                raise ValueError(
                    "This loader has no batch_size to change: it gives single samples, or has a batch_sampler."
                )
            changed["batch_size"] = whole_number("batch_size", batch_size)
            changed["batch_sampler"] = BatchSampler(self.sampler, changed["batch_size"], self.drop_last)
        return changed

    def _adapter(self) -> LoaderAdapter:
        return self._adapters.current(self, self._settings())

    def _boundary_fields(self) -> tuple[str, ...]:
        nodes = (
            [node for _, node in self.dataset._node.nodes()]
            if isinstance(self.dataset, StatefulIterableDataset)
            else []
        )
        if self._model_fields is not None:
            return self._model_fields if any(node.restarts_positions for node in nodes) else ()
        return boundaries.FIELDS if any(node.marks_boundaries for node in nodes) else ()

    def _settings(self) -> Settings:
        rank = self._rank
        if rank is None and self._group is None and self._accelerator:
            rank = rank_of(self._accelerator)
        return Settings(
            rank=find_rank(rank, self._group),
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            collator=Collator(self.collate_fn, self.batch_sampler is not None, boundary_fields=self._boundary_fields()),
            timeout=self.timeout,
            num_workers=self.num_workers,
            prefetch_factor=max(1, self.prefetch_factor or 1),
            persistent_workers=self.persistent_workers,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
            needs_equal_batches=self._accelerator is not None,
            prefers_file_order=self._prefers_file_order,
        )

    def _take_data_seed(self, seed: int) -> None:
        self._adapters.seed_finder.name_unless_named(seed)

    def _progress(self, state: State) -> float:
        if isinstance(self.dataset, StatefulIterableDataset):
            return min(state.progress().get("", 0.0), math.inf if self._endless else 1.0)
        try:
            return state.step / max(1, len(self))
        except TypeError:
            return 0.0

    def _state_dict(self) -> dict[str, Any]:
        return self._loop.progress.save(self._fresh, self._completed)

    def _completed(self, state: State) -> State:
        self._loop.collect_cursors(state)
        return self._with_own_states(state) if self._loop.is_at_rest else state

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

    def _follow_ulysses(self, adapter: Any) -> None:
        if not (self._ulysses and self._ulysses.adapter is adapter):
            self._ulysses = Ulysses(adapter, self)

    def _next_to_train_on(self) -> State:
        behind = self._ulysses and self._ulysses.state_behind_loader()
        return behind or self._upcoming(self._loop.is_running)

    def _save(self, snapshot: State) -> dict[str, Any]:
        """As ``state_dict``, for an earlier moment."""
        self._loop.collect_cursors(snapshot)
        return dump_state(without_finished_passes(snapshot))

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
