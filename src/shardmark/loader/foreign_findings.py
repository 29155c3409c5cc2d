"""What has been found out about how a foreign iterable splits itself, and the seeds that follow from it."""

from dataclasses import dataclass

from shardmark.checkpoint.state import State
from shardmark.order.seeds import derive_seed

# The state's findings, each a list of one number.
RANK = "rank"  # that saved it
DISTINCT_LANES = "lanes"  # how many workers began with data of their own
PARTED = "parted"  # the epoch in which workers that began as copies stopped being so
WE_SPLIT = "stride"  # 1 if all ranks have the same data, and each keeps its own batches of it
TOLD = "told"  # it is there if the run began with sharded=True


def we_split(state: State) -> bool:
    return bool(state.findings.get(WE_SPLIT, [1])[0])


def is_undecided(state: State) -> bool:
    """Whether the first batches are yet to be compared."""
    return WE_SPLIT not in state.findings or (state.lanes > 1 and DISTINCT_LANES not in state.findings)


def began_as_copies(state: State) -> bool:
    return state.lanes > 1 and state.findings.get(DISTINCT_LANES) == [1]


def are_copies(state: State) -> bool:
    """Whether all workers have given the same samples so far."""
    return began_as_copies(state) and PARTED not in state.findings


@dataclass(frozen=True)
class CopySeeds:
    """The seeds of one worker's copy in one epoch.

    All copies begin under one seed, so that an iterable that shuffles and then splits itself covers the data. Those
    that are found to have data of their own then get seeds of their own.
    """

    state: State
    lane: int
    is_told_sharded: bool

    def opening(self) -> int:
        return derive_seed(self.state.plan.seeds.functions, self.state.epoch, self._rank_from_the_start)

    def of_generator(self) -> int:
        return derive_seed(self.state.plan.seeds.sampler, self._rank_from_the_start)

    def of_batch(self, samples_before: int) -> int:
        state = self.state
        shares_seeds = began_as_copies(state) and state.epoch <= state.findings.get(PARTED, [state.epoch])[0]
        lane = self.lane if samples_before and not shares_seeds else 0
        has_own_part = samples_before and not we_split(state) and not state.plan.seeds.are_of_old_format
        rank = state.findings[RANK][0] if has_own_part else self._rank_from_the_start
        return derive_seed(state.plan.seeds.functions, state.epoch, rank, lane, samples_before)

    def after_first_sample(self) -> int | None:
        """Ranks that need not compare their first batches have seeds of their own from the second sample on."""
        if TOLD not in self.state.findings:
            return None
        return derive_seed(self.of_batch(0), self.state.findings[RANK])

    @property
    def _rank_from_the_start(self) -> int:
        """In runs of the old formats, ``sharded=True`` gave each rank its own seeds from the start."""
        return self.state.findings[RANK][0] if self.is_told_sharded and self.state.plan.seeds.are_of_old_format else 0
