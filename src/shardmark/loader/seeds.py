"""Finds the seeds of a run wherever a program gives them to torch's loader, and makes them the same on all ranks."""

import random
from collections.abc import Generator

import numpy as np
import torch
from msgspec.structs import replace

from shardmark.checkpoint.plan import Seeds
from shardmark.distributed import first_seeds
from shardmark.distributed.ranks import DataRank
from shardmark.errors import warn
from shardmark.order.seeds import derive_seed
from shardmark.pipeline.signature import sign
from shardmark.runtime.adapter import Gather, Settings
from shardmark.runtime.lookup import IndexLookup
from shardmark.runtime.notices import Reports
from shardmark.runtime.workers import WorkerPool

_UNSEEDED = torch.Generator().initial_seed()
_PROBED_WORKER_SEED = 0x1234_5678_9ABC  # any number of over 32 bits, as a worker's seed is
_PEEK_PATIENCE_SECONDS = 2


class SeedFinder:
    """``named`` is from ``seed=`` or ``generator=``. ``generator`` is that of the sampler or the iterable."""

    def __init__(self, named: int | None, generator: object, is_told_rank: bool) -> None:
        self._named = named
        self._generator = generator
        self._is_told_rank = is_told_rank
        self._has_worker_init = self._has_probed = False
        self._of_worker_init: int | None = None
        if named is None:
            first_seeds.announce_seed(torch.initial_seed())

    def name_unless_named(self, seed: int) -> None:
        self._named = seed if self._named is None else self._named

    def before_first_loop(self, rank: DataRank, patience: float = 0) -> Seeds:
        """What they would be now, as far as this process can tell without the others."""
        is_guess = self._hears_first_process(rank) and not first_seeds.is_first_process()
        announced = first_seeds.announced_seed(patience) if is_guess and self._named is None else None
        return replace(self._own(rank, announced), are_settled=False, are_guessed=is_guess)

    def for_state(self, saved: Seeds, rank: DataRank) -> Seeds:
        """A state's seeds win, unless the program names another."""
        return saved if self._named in (None, saved.loader) else self._own(rank)

    def for_peek(self, so_far: Seeds, rank: DataRank) -> Seeds:
        """As ``settled``, without a word to another rank."""
        seeds = self.before_first_loop(rank, _PEEK_PATIENCE_SECONDS) if so_far.are_guessed else so_far
        return self._with_worker_init(seeds, rank)

    def settled(self, so_far: Seeds, rank: DataRank, gather: Gather) -> Seeds:
        """Those of the first loop, given those of the state before it. All ranks must call it."""
        own = self._with_worker_init(self._own(rank) if so_far.are_guessed else so_far, rank)
        if not _can_agree(rank) and _seed_of(self._generator) not in (None, own.loader):
            warn(
                "The generator of the sampler or the iterable is not used, since the ranks have no process group in "
                "which to agree on its seed. Pass seed= to the loader."
            )
        if not self._hears_first_process(rank):
            return own
        numbers = [own.loader, own.sampler, own.functions]
        if first_seeds.count_processes() == rank.world_size:
            first = Seeds(*gather(numbers)[0])
        elif self._named is None or self._generator is not None or self._has_worker_init:
            first = Seeds(*first_seeds.of_first_process(numbers, [self._named or 0] * 3, rank.world_size))
        else:
            first = own
        return first if self._named in (None, first.loader) else own  # the ranks will then say that they disagree

    def probe_worker_init(self, dataset: object, settings: Settings) -> None:
        """Start the first worker once more, to learn whether ``worker_init_fn`` seeds the global generators.

        That must be known before any worker reads, since no sample may depend on which worker makes it.
        """
        self._has_worker_init = settings.worker_init_fn is not None
        if self._has_probed or not settings.num_workers or settings.worker_init_fn is None:
            return
        pool = WorkerPool(_report_seed, dataset, IndexLookup(dataset), settings, _PROBED_WORKER_SEED, Reports())
        try:
            pool.submit(0, _PROBED_WORKER_SEED)
            [self._of_worker_init] = pool.receive(0, lambda: [_PROBED_WORKER_SEED])
        finally:
            pool.release(is_idle=False)
        self._has_probed = True

    def _own(self, rank: DataRank, announced: int | None = None) -> Seeds:
        if self._named is not None:
            loader = self._named
        elif rank.world_size == first_seeds.count_processes() == 1 or self._hears_first_process(rank):
            loader = torch.initial_seed() if announced is None else announced
            first_seeds.announce_seed(loader)
        else:
            loader = 0
        sampler = _seed_of(self._generator) if _can_agree(rank) else None
        if sampler is not None and self._named not in (None, sampler):
            sampler = derive_seed(loader, sampler)
        return Seeds(loader, loader if sampler is None else sampler, loader)

    def _with_worker_init(self, seeds: Seeds, rank: DataRank) -> Seeds:
        steers = self._of_worker_init is not None and _can_agree(rank)
        functions = derive_seed(seeds.loader, self._of_worker_init) if steers else seeds.loader
        return Seeds(seeds.loader, seeds.sampler, functions)

    def _hears_first_process(self, rank: DataRank) -> bool:
        """Not if it is told that it is the only rank: it may then be alone, or be one of several replicas."""
        has_only_replicas = rank.world_size == 1 and not self._is_told_rank
        return first_seeds.can_be_reached() and (rank.group is not None or has_only_replicas)


def _can_agree(rank: DataRank) -> bool:
    return rank.world_size == 1 or rank.group is not None


def _seed_of(generator: object) -> int | None:
    """None for one of torch that nobody has seeded, and for anything that is no generator."""
    if isinstance(generator, torch.Generator):
        return None if generator.initial_seed() == _UNSEEDED else generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        return derive_seed(sign(generator.bit_generator.state))
    if isinstance(generator, np.random.RandomState):
        return derive_seed(sign(generator.get_state()))
    return derive_seed(generator.getstate()) if type(generator) is random.Random else None


def _report_seed(worker_seed: int) -> Generator[list[int | None], None, None]:
    """Runs after ``worker_init_fn``. One that only hands the worker's own seed on, as is usual, adds nothing."""
    draws = [random.random(), np.random.random(), torch.rand(()).item()]
    usual = []
    for seed in (worker_seed, worker_seed % 2**32):
        of_torch = torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
        usual += [random.Random(seed).random(), np.random.RandomState(seed % 2**32).random(), of_torch]
    yield [None if set(draws) <= set(usual) else derive_seed(draws)]
