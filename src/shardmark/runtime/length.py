"""The number of samples in an epoch, for a recipe that has asked for one with ``with_length``."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

from shardmark.checkpoint.state import State
from shardmark.errors import DataError
from shardmark.formats.parquet import ParquetReader
from shardmark.order.deal import Span
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.planning.trials import unnoticed
from shardmark.runtime.adapter import Step
from shardmark.runtime.jobs import Job
from shardmark.runtime.notices import Reports
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source

_MAX_FOOTERS = 1000  # of more files than this, the dataset card is believed
_THREADS = 16
_SURPLUS_STEPS = 1000  # are read beyond a wrong length, to name the right one
_ALL = 1 << 47


class Length:
    """``given`` is the user's number. Otherwise it is found when it is first needed, and kept."""

    def __init__(self, given: int | None) -> None:
        self.given = given
        self._known = given
        self._counted: dict[int, int] = {}  # by the lanes, on which pack and its like depend

    @property
    def is_counted(self) -> bool:
        return bool(self._counted)

    def of(self, recipe: Recipe, state: State) -> int:
        key = state.lanes
        if self._known is None and key not in self._counted:
            self._known = rows_without_reading(recipe.described, recipe)
        if self._known is not None:
            return self._known
        if key not in self._counted:
            self._counted[key] = _count(recipe, state.at_start(0))
        return self._counted[key]

    def checked(self, steps: Iterator[Step], recipe: Recipe, state: State, reports: Reports) -> Iterator[Step]:
        """The steps. The last one by the length waits for the end, since a framework will not ask for more."""
        length, position = self.of(recipe, state), state.position
        last = None
        for step in steps:
            position += step.advance
            if position > length:
                surplus = islice(steps, 0 if self._known is None else _SURPLUS_STEPS)
                self._compare(length, position + sum(each.advance for each in surplus), state, reports)
            if last:
                yield last
            last = step if position + step.advance > length else None
            if not last:
                yield step
        self._compare(length, position, state, reports)
        if last:
            yield last

    def _compare(self, length: int, seen: int, state: State, reports: Reports) -> None:
        is_complete = len(state.ends) == state.lanes
        samples = state.shift + sum(state.ends.values()) if is_complete else seen
        found = f"{samples:,}" if is_complete else f"at least {samples:,}"
        if samples == length:
            return
        if self._known is None or state.last_change:  # as happens with pack, or with a filter that draws at random
            message = (
                f"The length is {length:,} samples, and this epoch has {found}. All are delivered, but len() is off."
            )
            reports.warn_once(message, topic="length")
            return
        claim = "the dataset card says" if self.given is None else "with_length was given"
        raise DataError(f"The epoch has {found} samples, and {claim} {length:,}. Give with_length the right number.")


def rows_without_reading(node: AnyNode, recipe: Recipe) -> int | None:
    """None if only a pass over the data can tell."""
    if isinstance(node, Source):
        return _source_rows(node, recipe)
    if node.count_rows(0) is None:
        return None
    parts = [rows_without_reading(each, recipe) for each in node.inputs().values()]
    return None if None in parts else node.count_rows(sum(filter(None, parts)))


def _source_rows(source: Source, recipe: Recipe) -> int | None:
    reader = source.described
    if source.holdouts or source.excluded or source.policy.skip:
        return None
    rows = reader.listing.declared_rows
    if isinstance(reader, ParquetReader) and (rows is None or len(reader.files) <= _MAX_FOOTERS):
        rows = _rows_in_footers(reader, recipe)
    return None if rows is None else len(range(rows)[source.rows.start : source.rows.stop])


def _rows_in_footers(reader: ParquetReader, recipe: Recipe) -> int:
    with closing(ProcessContext([0], recipe.origins)) as context, ThreadPoolExecutor(_THREADS) as threads:
        lane = Lane(context, 0, 1, 0, (0,))
        reader.prepare(lane)
        files = [file for file, size in enumerate(reader.sizes()) if size]
        return sum(threads.map(lambda file: reader.find(reader.reading(lane, Span(file)), _ALL)[0], files))


def _count(recipe: Recipe, state: State) -> int:
    """Run the recipe once, with no more lanes open than a rank has."""
    counter = Recipe(recipe.described, recipe.seed, lambda lane, block, start: None, recipe.cluster)
    counter.prepare(state)
    return unnoticed(counter.root, partial(_count_in_lanes, state), counter)


def _count_in_lanes(state: State, counter: Recipe) -> int:
    samples = 0
    for first in range(0, state.lanes, LANES_PER_RANK):
        lanes = range(first, min(first + LANES_PER_RANK, state.lanes))
        results = counter(Job(state, dict.fromkeys(lanes, 0), collates=True))
        samples += sum(turn.size for turns in results for turn in turns)
    return samples
