"""The adapter of map-style datasets. The sampler runs here, and workers fetch and collate.

The order is that of the sampler's draws. Step t goes to worker ``t % num_workers``.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import structs
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from shardmark.checkpoint.cursor import Cursor, parse_cursor, require
from shardmark.checkpoint.encoding import parse_state
from shardmark.checkpoint.fingerprint import check_same_recipe, option_lines
from shardmark.checkpoint.plan import Plan
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.distributed.ranks import RankAndSize
from shardmark.errors import StateMismatchError, damaged_state, warn
from shardmark.loader import identity, own_state
from shardmark.loader.adapter import SAY_IF_SHARDED, LoaderAdapter
from shardmark.loader.draws import OWNERS, Draws, SamplerCursor, first_cursor
from shardmark.loader.fetch import Fetch, Fetched, FetchJob
from shardmark.order.sequence import Piece
from shardmark.order.topology import batches_in_order
from shardmark.pipeline.forking import on_a_copy
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.signature import sign
from shardmark.planning.change import NO_CHANGE, ChangeReport
from shardmark.runtime.adapter import Gather, Iteration, Settings, Step
from shardmark.runtime.jobs import Executor, InlineExecutor
from shardmark.runtime.notices import Reports

_MAIN = "main"  # in place of a worker's number
_COMPARED_DRAWS = 256


class IndexedCursor(Cursor, frozen=True):
    """The own states of the sampler and of each process's copy of the dataset. Without any, there is no cursor."""

    rank: int
    workers: int
    sampler: SamplerCursor | None
    datasets: dict[str, object]  # by the number of the worker


class _Submitted(NamedTuple):
    worker: int
    job: FetchJob
    step: Step  # as yet without its batch
    sampler: SamplerCursor | None


def _unwrap_sampler(loader: DataLoader[Any]) -> tuple[Any, BatchSampler | None]:
    """The sampler whose draws are the order, and the plain ``BatchSampler`` around it, if there is one."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return (outer.sampler, outer) if type(outer) is BatchSampler else (outer, None)


def sampler_rank(loader: DataLoader[Any]) -> RankAndSize | None:
    """The rank and world size of a sampler that is already distributed."""
    for each in samplers_of(loader):
        if isinstance(getattr(each, "num_replicas", None), int) and hasattr(each, "rank"):
            return each.rank, each.num_replicas
    return None


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The one whose draws are the order, and any within it."""
    sampler, _ = _unwrap_sampler(loader)
    return [each for each in (sampler, getattr(sampler, "sampler", None)) if each is not None]


class IndexedAdapter(LoaderAdapter):
    """``tables`` is what ``describe_tables`` said of the dataset at first. The loader keeps it between adapters."""

    work: Fetch

    def __init__(self, loader: DataLoader[Any], settings: Settings, tables: dict[str, str]) -> None:
        self._tables = tables
        self._has_distributed_sampler = sampler_rank(loader) is not None
        sampler, batches = _unwrap_sampler(loader)
        batch_size, drop_last = (1, False) if batches is None else (batches.batch_size, batches.drop_last)
        super().__init__(loader.dataset, replace(settings, batch_size=batch_size, drop_last=drop_last))
        self.work = Fetch(self.dataset, settings.collator, draws_indices=batches is not None)
        self._draws_batches = settings.collator.batched and batches is None
        is_torchs = type(sampler) is DistributedSampler
        self._sampler = _undistributed(sampler, len(self.dataset)) if is_torchs else sampler
        self._splits_itself = not is_torchs and self._has_distributed_sampler
        self._rank, self._world_size = (0, 1) if self._splits_itself else settings.rank[:2]
        self._running: tuple[State, Draws] | None = None

    def fresh(self) -> State:
        sampler = f"{type(self._sampler).__name__} of {_size(self._sampler)}"
        if self._splits_itself:
            sampler += f", split over {self.settings.rank.world_size} ranks"
        lines = [f"map-style data of {_size(self.dataset)} items", sampler]
        if type(self._sampler) is DistributedSampler:
            lines += [f"seed={self._sampler.seed}", f"shuffle={self._sampler.shuffle}"]
        seeds = self.settings.seeds
        fingerprint = {"": [*lines, f"seed={seeds.loader}"]}
        return State(plan=Plan(seeds=seeds), fingerprint=fingerprint, reader_options={"": self._tables})

    def accept(self, saved: Mapping[str, Any]) -> State:
        return self._accept(parse_state(saved), compares_tables=True)

    def accept_changed(self, saved: Mapping[str, Any], gather: Gather) -> tuple[State, ChangeReport]:
        """Only the items may differ, as when each has been edited in its place."""
        state = parse_state(saved)
        are_same = option_lines(state, self.fresh()) == option_lines(self.fresh(), state)
        return self._accept(state, False), NO_CHANGE if are_same else ChangeReport(("the items are others",), 0)

    def _accept(self, state: State, compares_tables: bool) -> State:
        """At the start of an epoch their order does no harm."""
        fresh = self.fresh()
        if compares_tables and state.position and option_lines(state, fresh) != option_lines(fresh, state):
            raise StateMismatchError(
                "The dataset has other items than when the state was saved, or has them in another order. Seed any "
                "shuffle() or random_split. If each item is still in its place, load the state with strict=False."
            )
        state.reader_options, state.old_plan = fresh.reader_options, None
        check_same_recipe(state, fresh)
        self.adopt(state, fresh)
        return state

    def shared_settings(self, state: State) -> list[str]:
        return super().shared_settings(msgspec.structs.replace(state, reader_options={}))

    def reshuffles(self) -> bool:
        sampler = getattr(self._sampler, "sampler", self._sampler)
        return bool(getattr(sampler, "shuffle", hasattr(sampler, "generator")))

    def has_own_data(self, state: State, gather: Gather) -> bool:
        if self._has_distributed_sampler:  # the program has said how to split it
            return False
        if self.settings.rank.group is None:
            warn(
                "Without a process group, the ranks cannot compare their data, and the loader splits it. "
                + SAY_IF_SHARDED
            )
            return False
        samples, draws = zip(*gather([identity.sample(self.dataset), self._sign_draws(state.epoch)]))
        are_copies = len(set(draws)) == 1 and identity.are_copies([identity.Sampled(*each) for each in samples])
        if are_copies is None:
            raise ValueError(f"The ranks cannot tell whether they have the same dataset. {SAY_IF_SHARDED}")
        return not are_copies

    def _sign_draws(self, epoch: int) -> str:
        """A sampler may be what gives each rank its part. A copy of it runs, since it may remember its draws."""

        def first_draws(sampler: Any) -> str | None:
            return sign(Draws(sampler, self.settings.seeds.sampler, epoch, lambda _: None).take(_COMPARED_DRAWS))

        signature = None
        if type(self._sampler) not in (SequentialSampler, RandomSampler):
            with suppress(Exception):  # the run itself will say so, if it fails there too
                signature = on_a_copy(first_draws, self._sampler)
        return f"{_size(self._sampler)} {signature}"

    def adopt(self, saved: State, fresh: State) -> None:
        has_lanes = (saved.lanes, saved.turn_length) != (1, 1) or saved.ends or saved.weights or saved.plan.tree
        require(not has_lanes, "it has lanes, which map-style data has not")
        if not saved.cursors:
            return
        cursor = parse_cursor(IndexedCursor, saved.cursors[0].bookmark)
        if cursor is None:
            raise damaged_state("its cursor is empty")
        for each in (cursor.sampler.first, cursor.sampler.last) if cursor.sampler else ():
            own_state.parse(each, OWNERS)
        for each in cursor.datasets.values():
            own_state.parse(each, 1)
        saved.cursors[0] = LaneCursor(saved.cursors[0].count, self._for_this_process(cursor))

    def _for_this_process(self, cursor: IndexedCursor) -> IndexedCursor:
        """Another rank's cursor, or one for other workers, as far as it holds here."""
        sampler, datasets, workers = cursor.sampler, cursor.datasets, self.settings.num_workers
        is_other_rank = cursor.rank != self.settings.rank.rank
        if is_other_rank and self._splits_itself and sampler:
            sampler = None
            warn("The sampler's saved state is another rank's, so it is run again from the start of the epoch instead.")
        if workers != cursor.workers and datasets:
            copies = [datasets[name] for name in sorted(datasets, key=lambda name: name == _MAIN)]
            datasets = {_MAIN: copies[0]}
            if any(each != copies[0] for each in copies):
                warn(
                    f"The dataset's own states were saved with num_workers={cursor.workers}, and differ. With "
                    f"num_workers={workers} all copies start from one of them, so what depends on them may change."
                )
        return IndexedCursor(self.settings.rank.rank, workers, sampler, datasets)

    def with_own_states(self, state: State) -> State:
        datasets = self._cursor_of(state).datasets | self._main_dataset()
        return _with_cursors(state, self._cursors(0, first_cursor(self._sampler), datasets))

    def refreshed(self, state: State) -> State:
        running, draws = self._running or (None, None)
        if not running or (running.epoch, running.step) != (state.epoch, state.step) or not draws or not state.cursors:
            return state
        cursor, is_in_step = self._cursor_of(state), draws.count == state.position
        datasets = cursor.datasets | (self._main_dataset() if is_in_step or self.settings.num_workers else {})
        sampler = draws.cursor() if is_in_step and cursor.sampler else cursor.sampler
        return _with_cursors(state, self._cursors(state.cursors[0].count, sampler, datasets))

    def peek_executor(self, state: State, reports: Reports) -> Executor:
        """A sampler or a dataset that has a state of its own is copied."""
        if own_state.has_state(self._sampler) or own_state.has_state(getattr(self._sampler, "sampler", None)):
            self._sampler = copy.deepcopy(self._sampler, {id(self.dataset): self.dataset})
        if own_state.has_state(self.dataset):
            self.dataset = copy.deepcopy(self.dataset)
        self.settings = replace(self.settings, prefetch_factor=1)
        return InlineExecutor(replace(self.work, dataset=self.dataset))

    def step_size(self, state: State) -> int:
        return self._world_size * self.settings.batch_size

    def length(self, state: Callable[[], State]) -> int:
        return self.count_steps(len(self._sampler), self._world_size)

    def explain(self, state: State, steps: int) -> dict[str, Any]:
        return {
            "data": state.fingerprint[""],
            "read by": "seeking",
            "ranks": self.settings.rank.world_size,
            "resume": "draws the sampler's indices again, and loads no item twice",
        }

    def steps(self, iteration: Iteration) -> Generator[Step, None, None]:
        state, executor = iteration.state, iteration.executor
        draws, datasets = self._start(iteration)
        self._running = state, draws
        workers = (step % executor.count for step in itertools.count(state.step))
        planned = self._plan_steps(state, draws)
        submitted: deque[_Submitted] = deque()
        to_load = {worker: datasets.get(str(worker)) for worker in range(self.settings.num_workers)}

        def unfinished(worker: int) -> list[FetchJob]:
            first, *others = (each.job for each in submitted if each.worker == worker)
            return [first._replace(dataset_state=datasets.get(str(worker))), *others]

        position = state.position
        while True:
            room = executor.count * self.settings.prefetch_factor - len(submitted)
            for job, step in itertools.islice(planned, room):
                worker = next(workers)
                submitted.append(_Submitted(worker, job, step, draws.cursor()))
                executor.submit(worker, job._replace(dataset_state=to_load.pop(worker, None)))
            if not submitted:
                break
            worker, _, step, sampler = submitted[0]
            fetched: Fetched = executor.receive(worker, partial(unfinished, worker))
            submitted.popleft()
            for message in fetched.warnings:
                iteration.reports.warn_once(message)
            if fetched.dataset_state is not None:
                datasets = datasets | {str(worker) if self.settings.num_workers else _MAIN: fetched.dataset_state}
            position += step.advance
            yield structs.replace(step, batch=fetched.batch, cursors=self._cursors(position, sampler, datasets))
        lasting = datasets if self.settings.persistent_workers else {}
        iteration.next_cursors = self._cursors(0, first_cursor(self._sampler), lasting | self._main_dataset())
        iteration.is_idle = True

    def _start(self, iteration: Iteration) -> tuple[Draws, dict[str, object]]:
        """The sampler at the position, and the states from which the copies of the dataset go on."""
        state = iteration.state
        if not iteration.restores_objects:
            state.cursors = self.with_own_states(state).cursors
        if not state.position:  # a table that the program changes, such as a cache, cannot identify the dataset
            unchanged = identity.describe_tables(self.dataset).items() & self._tables.items()
            state.reader_options = {"": dict(sorted(unchanged))}
        cursor = self._cursor_of(state)
        main = cursor.datasets.get(_MAIN)
        if main is not None and cursor.datasets | self._main_dataset() != cursor.datasets:
            with seeded(0):  # in case it sets the global generators
                own_state.load(self.dataset, *own_state.parse(main, 1))
        draws = Draws(self._sampler, self.settings.seeds.sampler, state.epoch, iteration.reports.warn_once)
        if cursor.sampler:
            draws.restore(cursor.sampler, state.cursors[0].count)
        draws.skip_to(state.position)
        return draws, cursor.datasets

    def _main_dataset(self) -> dict[str, object]:
        if not own_state.has_state(self.dataset):
            return {}
        with seeded(0):  # in case it saves the global generators
            saved = own_state.save_if_ready([self.dataset])
        return {} if saved is None else {_MAIN: saved}

    def _cursor_of(self, state: State) -> IndexedCursor:
        cursor = parse_cursor(IndexedCursor, state.cursors[0].bookmark) if state.cursors else None
        return cursor or IndexedCursor(0, 0, None, {})

    def _cursors(self, count: int, sampler: SamplerCursor | None, datasets: dict[str, object]) -> dict[int, LaneCursor]:
        if sampler in (None, SamplerCursor(None)) and not datasets:
            return {}
        cursor = IndexedCursor(self.settings.rank.rank, self.settings.num_workers, sampler, datasets)
        return {0: LaneCursor(count, cursor)}

    def _plan_steps(self, state: State, order: Draws) -> Iterator[tuple[FetchJob, Step]]:
        step_size, position = self.step_size(state), state.position
        key = (self.settings.function_seed, state.epoch, self.settings.rank.rank if self._splits_itself else 0)
        while draws := order.take(step_size):
            if len(draws) < step_size and self.settings.drop_last:
                return
            yield self._plan_step(draws, position, key)
            position += len(draws)

    def _plan_step(self, draws: list[Any], position: int, key: tuple[int, ...]) -> tuple[FetchJob, Step]:
        advance = len(draws)
        samples = sum(map(len, draws)) if self._draws_batches else len(draws)
        if self._draws_batches and len(draws) < self._world_size:
            draws = _one_for_each_rank(draws, self._world_size, self.settings.needs_equal_batches)
        batches = batches_in_order([Piece(0, 0, len(draws))], self._world_size)
        picks = [[i for _, start, stop in batch for i in range(start, stop)] for batch in batches]
        own = [draws[i] for i in picks[self._rank]]
        delivered = sum(len(draws[i]) if self._draws_batches else 1 for batch in picks for i in batch)
        tags = list(own[0]) if self._draws_batches else own
        job = FetchJob(key, own, [position + i for i in picks[self._rank]])
        return job, Step(None, tags, advance, samples, delivered - samples, {})


def _one_for_each_rank(batches: list[Any], world_size: int, must_be_equal: bool) -> list[list[Any]]:
    """Cuts up a batch sampler's last batches. They are joined only if need be, since they may not go together."""
    parts = [list(batch) for batch in batches]
    indices = [index for part in parts for index in part]
    if must_be_equal or len(indices) <= world_size:
        shares = batches_in_order([Piece(0, 0, len(indices))], world_size)
        return [[index for _, start, stop in share for index in indices[start:stop]] for share in shares]
    while len(parts) < world_size:
        at = parts.index(max(parts, key=len))
        half = len(parts[at]) // 2
        parts[at : at + 1] = parts[at][:half], parts[at][half:]
    return parts


def _with_cursors(state: State, cursors: dict[int, LaneCursor]) -> State:
    return msgspec.structs.replace(state, cursors=cursors)


def _undistributed(sampler: DistributedSampler[Any], items: int) -> DistributedSampler[Any]:
    """Undo its split, so that ours can change at a resume."""
    whole = copy.copy(sampler)
    whole.num_samples = whole.total_size = sampler.total_size if sampler.drop_last else items
    whole.rank = 0
    whole.num_replicas = 1
    return whole


def _size(sized: Any) -> int | str:
    size = identity.count(sized)
    return "?" if size is None else size
