"""Reads one copy of a foreign iterable as a lane. Its own ``state_dict``, if it has one, is the cursor."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from shardmark import timing
from shardmark.checkpoint.state import LaneCursor, State, Totals
from shardmark.errors import StateMismatchError, summary
from shardmark.loader import own_state
from shardmark.loader.adapter import seed_shuffling
from shardmark.loader.foreign_findings import CopySeeds, are_copies, is_undecided, we_split
from shardmark.pipeline.global_generators import reseed
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.signature import sign
from shardmark.runtime.collate import Collator
from shardmark.runtime.failure import Failure, attempt
from shardmark.runtime.jobs import Job, Turn, pickle_samples
from shardmark.storage.retry import Notice


def parse_own_states(cursor: LaneCursor) -> list[Any]:
    """What the iterable and its iterator save themselves. Either may be None."""
    return own_state.parse(cursor.bookmark, 2)


@dataclass(frozen=True)
class ForeignReader:
    """Calling it with a job of one lane yields that lane's turns.

    While the first batches are yet to be compared, it stops after one, since the next one's seed depends on the result.
    The next job then goes on with the same iterator: a second one might not get the same samples.
    """

    dataset: Any
    collator: Collator
    sharded: bool | None
    goes_on: bool  # after an exception, which then takes the place of a batch
    _paused: dict[tuple[int, int, int], "_Reading"] = field(default_factory=dict)  # by epoch, lane and next sample

    def __call__(self, job: Job) -> Generator[list[Turn], None, None]:
        [(lane, start)] = job.starts.items()
        reading = self._paused.pop((job.state.epoch, lane, start), None) or _Reading(self, job)
        reading.job = job
        for turn in reading.turns:
            if is_undecided(job.state) and turn.size == job.state.turn_length:
                self._paused[job.state.epoch, lane, turn.stop] = reading
                yield [turn]
                return
            yield [turn]

    def first_cursor(self, state: State) -> LaneCursor | None:
        """Of an iterable that is between two epochs."""
        with seeded(CopySeeds(state, 0, bool(self.sharded)).opening()):
            saved = own_state.save_if_ready([self.dataset, None])
        return None if saved is None else LaneCursor(0, saved)


class _Reading:
    """One iterator of the iterable."""

    def __init__(self, reader: ForeignReader, job: Job) -> None:
        self.job = job
        self._reader = reader
        self._dataset = reader.dataset
        [(self._lane, self._start)] = job.starts.items()
        self.turns = self._read()

    @property
    def _seeds(self) -> CopySeeds:
        return CopySeeds(self.job.state, self._lane, bool(self._reader.sharded))

    def _read(self) -> Iterator[Turn]:
        turn_length, start = self.job.state.turn_length, self._start
        cursor = self.job.state.cursors.get(self._lane, LaneCursor())
        count, faults = (0, 0) if cursor.bookmark is None else (cursor.count, _faults(cursor))
        samples = self._open(cursor)
        warnings = []
        if count < start:
            warnings.append("The iterable has no state to resume from, and is replayed. Give it state_dict methods.")
        may_be_at_its_end = not count and cursor.bookmark is not None
        while True:
            with seeded(self._seeds.of_batch(count)), timing.step("the dataset's __iter__"):
                taken = attempt(_take, samples, turn_length, None if count else self._seeds.after_first_sample())
            has_failed = isinstance(taken, Failure)
            faults += has_failed
            if has_failed and not (self._reader.goes_on and (count >= start or faults <= _faults(cursor))):
                taken.throw()
            if may_be_at_its_end and taken == []:  # it took the state after the last epoch for one within this
                samples, may_be_at_its_end = self._open(LaneCursor()), False
                continue
            may_be_at_its_end = False
            size = turn_length if has_failed else len(taken)
            first, count = count, count + size
            if first < start and size < turn_length:
                raise StateMismatchError(f"The iterable ends after {count} samples, and the state has it at {start}.")
            if first < start and count == cursor.count and faults < _faults(cursor):
                raise StateMismatchError(
                    "A batch was left out after an exception that did not come again in the replay, so the iterable's "
                    "place is lost. Give it state_dict methods."
                )
            if first >= start:
                made = self._as_turn(taken, first)
                owners = [self._dataset, None if samples is self._dataset else samples]
                totals = {"": Totals(faults=faults)} if faults else {}
                after = LaneCursor(count, own_state.save(owners, warnings.append), totals)
                yield replace(made, cursor=after, notices=tuple(map(Notice, warnings)))
                warnings.clear()
            if size < turn_length:
                return

    def _as_turn(self, taken: list[Any] | Failure, first: int) -> Turn:
        """Without its cursor."""
        state, lane = self.job.state, self._lane
        is_compared = is_undecided(state) or are_copies(state) or (self._reader.sharded is None and we_split(state))
        if isinstance(taken, Failure):
            return Turn(lane, first, state.turn_length, taken, True, [], LaneCursor(), signature=summary(taken.error))
        turn = Turn(
            lane, first, len(taken), taken, False, [], LaneCursor(), signature=sign(taken) if is_compared else ""
        )
        if len(taken) < state.turn_length or not self.job.collates:
            return turn
        pickled = pickle_samples(taken) if self.job.keeps_samples and we_split(state) else None
        batch = self._reader.collator(taken, state.epoch, lane, first)
        return replace(turn, payload=batch, is_collated=True, pickled_samples=pickled)

    def _open(self, cursor: LaneCursor) -> Iterator[Any]:
        """In torchdata's order: the iterable's state, ``__iter__``, and then the state of what that returned."""
        dataset, seeds = self._dataset, self._seeds
        dataset_state, iterator_state = parse_own_states(cursor)
        with seeded(seeds.opening()):
            is_there = not cursor.count and own_state.save_if_ready([dataset, None]) == cursor.bookmark
            if not cursor.count and not is_there:
                _load_before_iter(dataset, dataset_state)
                reseed(seeds.opening())
            seed_shuffling(dataset, self.job.state.epoch, seeds.of_generator())
            if cursor.count:
                _load_before_iter(dataset, dataset_state)
            samples: Iterator[Any] = iter(dataset)
            if cursor.count and samples is dataset and own_state.save_if_ready([dataset, None]) != cursor.bookmark:
                iterator_state = dataset_state  # its __iter__ has started over
            own_state.load(samples, iterator_state if cursor.count else None)
        return samples


def _faults(cursor: LaneCursor) -> int:
    return sum(totals.faults for totals in cursor.totals.values())


def _take(samples: Iterator[Any], count: int, seed_after_first: int | None) -> list[Any]:
    """Without calling ``__iter__`` again, as ``islice`` would: many iterables start over and return themselves."""
    taken: list[Any] = []
    with suppress(StopIteration):
        while len(taken) < count:
            taken.append(next(samples))
            if len(taken) == 1 and seed_after_first is not None:
                reseed(seed_after_first)
    return taken


def _load_before_iter(dataset: Any, state: Any) -> None:
    try:
        own_state.load(dataset, state)
    except StateMismatchError:
        if not isinstance(dataset, Iterator):
            raise
        own_state.load(iter(dataset), state)  # it is its own iterator, and sets itself up in __iter__
