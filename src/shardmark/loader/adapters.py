"""Picks the adapter for a loader's dataset, and settles with the other ranks what a first loop needs."""

import datetime
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from shardmark.checkpoint.encoding import dump_state, parse_state
from shardmark.checkpoint.plan import Seeds
from shardmark.dataset import StatefulIterableDataset
from shardmark.distributed.ranks import DataRank
from shardmark.errors import StateMismatchError, warn
from shardmark.loader.adapter import SAY_IF_SHARDED, LoaderAdapter
from shardmark.loader.foreign import ForeignAdapter
from shardmark.loader.identity import describe_tables
from shardmark.loader.indexed import IndexedAdapter, sampler_rank
from shardmark.loader.own_parts import OWN_PART, OwnPartAdapter, for_own_part
from shardmark.loader.recipe_adapter import Definition
from shardmark.loader.seeds import SeedFinder
from shardmark.loader.streams import StreamAdapter
from shardmark.runtime.adapter import Settings
from shardmark.runtime.loop import Loop


class Adapters:
    """What a loader keeps between its adapters. Each method takes the loader, which this must not keep alive.

    ``settings`` are always the loader's as they are now. Their seeds are replaced here.
    """

    def __init__(self, loop: Loop, seed_finder: SeedFinder, sharded: bool | None, shuffles_stream: bool) -> None:
        self.seed_finder = seed_finder
        self.may_find_own_parts = True  # not once a framework has taken the loader's length for the epoch's
        self._loop = loop
        self._sharded = sharded
        self._shuffles_stream = shuffles_stream
        self._has_own_part = bool(sharded)
        self._compared_as: tuple[int, int] | None = None  # the rank and world size
        self._tables: dict[str, str] | None = None

    def current(self, loader: DataLoader[Any], settings: Settings) -> LoaderAdapter:
        return self._make(loader, settings.with_seeds(self._seeds(settings.rank)), self._has_own_part)

    def for_peek(self, loader: DataLoader[Any], settings: Settings) -> LoaderAdapter:
        seeds = self._seeds(settings.rank)
        if not seeds.are_settled:
            self.seed_finder.probe_worker_init(loader.dataset, settings)
            seeds = self.seed_finder.for_peek(seeds, settings.rank)
        return self._make(loader, settings.with_seeds(seeds), self._has_own_part)

    def for_state(
        self, loader: DataLoader[Any], settings: Settings, saved: Mapping[str, Any]
    ) -> tuple[LoaderAdapter, Mapping[str, Any]]:
        """The adapter that is to load a state, and the state to give it."""
        state = parse_state(saved)
        seeds = self.seed_finder.for_state(state.plan.seeds, settings.rank)
        has_own_part = self._has_own_part or (self._sharded is None and OWN_PART in state.findings)
        adapter = self._make(loader, settings.with_seeds(seeds), has_own_part)
        if OWN_PART not in state.findings or isinstance(adapter, OwnPartAdapter):
            return adapter, saved
        if state.position:
            raise StateMismatchError(
                "The state is of ranks that each had their own part of the data. "
                "Use as many ranks and sharded=True, or a state from the start of an epoch."
            )
        del state.findings[OWN_PART]
        return adapter, dump_state(state)

    def note_loaded(self, adapter: LoaderAdapter) -> None:
        self._has_own_part |= isinstance(adapter, OwnPartAdapter)

    def for_loop(self, loader: DataLoader[Any], settings: Settings) -> LoaderAdapter:
        """Before a first loop, it waits for the other ranks."""
        rank, progress = settings.rank, self._loop.progress
        seeds = self._seeds(rank)
        if not seeds.are_settled:
            self.seed_finder.probe_worker_init(loader.dataset, settings)
            seeds = self.seed_finder.settled(seeds, rank, partial(self._loop.gather, settings, "to agree on a seed"))
            progress.take_seeds(self._make(loader, settings.with_seeds(seeds), self._has_own_part).fresh())
            self._agree_on_date(settings)

        adapter = self.current(loader, settings)
        if self._sharded is not None or self._has_own_part or rank.world_size == 1 or self._compared_as == rank[:2]:
            return adapter
        gather = partial(self._loop.gather, settings, "to compare its data")
        if not adapter.has_own_data(progress.fix(adapter.fresh), gather):
            self._compared_as = rank[:2]
            return adapter
        return self._with_own_part(loader, settings)

    def _agree_on_date(self, settings: Settings) -> None:
        """The ranks' clocks may lie on both sides of midnight, so all take the first one's day."""
        state = self._loop.progress.state
        if state and state.plan.date:
            days = self._loop.gather(settings, "to agree on the date", state.plan.date.toordinal())
            state.plan = replace(state.plan, date=datetime.date.fromordinal(days[0]))

    def _with_own_part(self, loader: DataLoader[Any], settings: Settings) -> LoaderAdapter:
        progress = self._loop.progress
        assert progress.state
        if progress.state.position or not self.may_find_own_parts:
            raise ValueError(f"The ranks have different datasets or samplers. {SAY_IF_SHARDED}")
        warn(
            "The ranks have different datasets or samplers, so each delivers all of its own, and len(loader) now "
            "counts that. Pass sharded=True to confirm. If they should have the same, seed whatever orders them."
        )
        self._has_own_part = True
        adapter = self.current(loader, settings)
        progress.move(adapter.fresh().at_start(progress.epoch))
        return adapter

    def _seeds(self, rank: DataRank) -> Seeds:
        state = self._loop.progress.state
        return state.plan.seeds if state else self.seed_finder.before_first_loop(rank)

    def _make(self, loader: DataLoader[Any], settings: Settings, has_own_part: bool) -> LoaderAdapter:
        dataset = loader.dataset
        recipe = dataset if isinstance(dataset, StatefulIterableDataset) else None
        if recipe is None and isinstance(dataset, IterableDataset):
            return ForeignAdapter(dataset, settings, self._sharded)
        # split_dataset_by_node and a DistributedSampler only say how all the data is to be split.
        is_split_by_program = (sampler_rank(loader) if recipe is None else recipe._rank) is not None
        if has_own_part and settings.rank.world_size > 1 and not is_split_by_program:
            part = self._make(loader, for_own_part(settings), has_own_part=False)
            return OwnPartAdapter(part, settings, is_endless=recipe is not None and recipe._node.endless)
        if recipe is not None:
            return StreamAdapter(recipe, self._definition(recipe, settings.seeds), settings)
        self._tables = describe_tables(dataset) if self._tables is None else self._tables
        return IndexedAdapter(loader, settings, self._tables)

    def _definition(self, recipe: StatefulIterableDataset, seeds: Seeds) -> Definition:
        definition = (recipe.shuffle(seeds.loader) if self._shuffles_stream else recipe)._definition()
        return (
            definition if seeds.are_of_old_format else definition._replace(root=definition.root.with_seed(seeds.loader))
        )
