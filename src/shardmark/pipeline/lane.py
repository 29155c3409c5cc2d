"""What a node is told about the lane that it works for, and what it does about a bad row."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmark import timing
from shardmark.checkpoint.plan import Key
from shardmark.errors import DataError, FetchError, summary
from shardmark.pipeline.block import Block, Skip
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.origins import Tag, first_code
from shardmark.storage.retry import is_network_error


@dataclass(frozen=True)
class FaultPolicy:
    """What to do about faults. It never changes the order, so it is no part of the fingerprint."""

    skip: bool = False
    max_skipped: int = 1000
    retry_seconds: float = 600

    def reject(self, error: DataError, source: str, rows: int = 1, files: int = 0) -> Skip:
        """Raise for bad data, or return the record of skipping it."""
        if not self.skip:
            reason = f'{error.reason} (on_error="skip" passes over bad data)'
            raise DataError(reason, error.file, error.row) from error.__cause__
        return Skip(source, rows, files, str(error))

    def check_count(self, faults: int, last: Skip) -> None:
        if faults > self.max_skipped:
            raise DataError(
                f"More than max_skipped={self.max_skipped} bad rows or files in one epoch. The last: {last.message}"
            )


@dataclass(slots=True)
class Gauge:
    """A node sets this before it yields a block: how much of all its data this lane had been through, and now has."""

    before: float = 0
    after: float = 0


@dataclass
class LaneWeights:
    """What a lane and its mixture tell each other about changes of weights."""

    first_draws: dict[int, int] = field(default_factory=dict)  # by the position of a change, where the plan lacks it
    draws: int = 0  # that the mixture has made so far


def all_columns(name: str) -> bool:
    return True


@dataclass(frozen=True)
class Lane:
    """A lane as one node sees it. A stage tells its input something by handing it a changed copy."""

    context: ProcessContext
    index: int
    count: int  # of lanes
    seed: int  # of the user's functions
    key: Key  # for seeds: the epoch, then the branches and passes on the way down
    neighbours: Sequence[int] = (0,)  # the lanes that this process reads, as this node sees them
    date: datetime.date | None = None  # as in the plan
    branch: str = ""
    source: int = 0  # the number, within the recipe, of the source that is being read
    passes: int = 0  # that are over
    is_repeated: bool = False
    wants: Callable[[str], bool] = all_columns  # whether anything above needs a column
    weights: LaneWeights = field(default_factory=LaneWeights)
    scope: Key = ()  # tells apart the passes that have one key, for what lanes share
    is_continued: bool = True  # it is in its first pass, which after a change is the rest of an earlier one
    only_verifies: bool = False  # it is opened to compare the checks of its cursor, so all inputs are to be opened
    needs_time: bool = False  # a shuffled concatenation merges its rows with others by their time
    last_to_touch_values: object = None  # the node whose values go into the samples as they are
    gauge: Gauge = field(default_factory=Gauge)
    done: dict[str, float] = field(default_factory=dict)  # the latest of each input of a combination, by branch

    def share(self, index: int) -> int:
        """The part of the data that a lane reads. It moves with each pass, so that no rows are favoured."""
        return (index + self.passes) % self.count

    def error(self, reason: str, tag: Tag) -> DataError:
        """An error that names a row's file and number."""
        return self.context.origins.error(reason, first_code(tag))

    def rows(self, block: Block) -> list[Any]:
        """A block's rows, or an error that names the one that does not decode."""
        if block.table is None and not block.decode:
            return block.rows()
        try:
            with timing.step(timing.DECODING):
                return block.rows()
        except Exception:
            self.sound_rows(block, FaultPolicy(), Block.rows, "does not decode")
            raise

    def decoded(self, block: Block) -> Block:
        """The block with nothing left to decode."""
        return Block(self.rows(block), block.tags, block.skips) if block.decode else block

    def sound_rows(self, block: Block, policy: FaultPolicy, attempt: Callable[[Block], object], fault: str) -> Block:
        """The rows on which ``attempt`` succeeds. The others are rejected, one by one."""
        sound = []
        skips = block.skips
        for index, tag in enumerate(block.tags):
            try:
                attempt(block.cut(index, index + 1))
                sound.append(index)
            except (DataError, ImportError, MemoryError):
                raise
            except Exception as error:
                bad_row = self.error(f"{fault}: {summary(error)}", tag)
                if is_network_error(error):
                    raise FetchError(*bad_row.args) from error
                skips += (policy.reject(bad_row, self.context.origins.branch(first_code(tag))),)
        return replace(block.pick(np.array(sound, dtype=np.intp)), skips=skips)
