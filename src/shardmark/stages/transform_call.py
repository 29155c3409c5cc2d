"""Calls a user's function on a block in each of the ways that datasets does: by row, by batch, or on a table."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets.formatting import TableFormatter, TensorFormatter, get_formatter

from shardmark.errors import DataError, summary
from shardmark.pipeline.block import Block, Skip, join, no_rows
from shardmark.pipeline.features import Caster, as_table
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import CurrentRow, SharedCodes, Tag, Trace, first_code, trace
from shardmark.stages.event_loop import await_all


@dataclass(frozen=True)
class Call:
    """A function and the arguments of datasets' ``map`` or ``filter``."""

    function: Callable[..., Any]
    filters: bool = False
    with_indices: bool = False
    input_columns: Sequence[str] | None = None
    batched: bool = False
    batch_size: int | None = 1000
    drop_last_batch: bool = False
    remove_columns: Sequence[str] = ()
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    kind: str | None = None  # of with_format
    skips_errors: bool = False
    takes_rows: bool = False  # a batch as a list of dicts, as ``apply`` gives it

    @property
    def function_name(self) -> str:
        """Lambdas are told apart by their lines."""
        function = getattr(self.function, "func", self.function)
        name = getattr(function, "__name__", type(function).__name__)
        return f"lambda at line {function.__code__.co_firstlineno}" if name == "<lambda>" else str(name)


class _Failure(NamedTuple):
    """In place of a result, where errors are skipped."""

    error: DataError


class Caller:
    def __init__(self, call: Call, lane: Lane) -> None:
        self._call = call
        self._lane = lane
        self._formatter = get_formatter(call.kind)

    def apply(self, block: Block, indices: Sequence[int]) -> Block:
        """The function's rows for a block that has some, with the skips of those on which it failed."""
        block = replace(block, skips=())
        is_table = isinstance(self._formatter, TableFormatter)
        if not self._call.batched and not is_table:
            return self._on_rows(block, indices)
        if not self._call.batched:
            return join([self._together(block.cut(i, i + 1), indices[i : i + 1]) for i in range(len(block))])
        result = self._together(block, indices)
        if result.skips and len(block) > 1:  # find the rows that are to blame
            return join([self._together(block.cut(i, i + 1), indices[i : i + 1]) for i in range(len(block))])
        return result

    def _together(self, block: Block, indices: Sequence[int]) -> Block:
        if self._call.takes_rows:
            return self._on_buffer(block)
        if not isinstance(self._formatter, TableFormatter):
            return self._on_batch(block, indices)
        caster = Caster(block.features, keeps_others=True) if block.features else None
        return self._on_table(block, list(indices) if self._call.batched else indices[0], caster)

    def _on_rows(self, block: Block, indices: Sequence[int]) -> Block:
        rows, tags = self._lane.rows(block), block.tags
        results = self._results([dict(row) for row in rows], indices, tags)
        skips: tuple[Skip, ...] = ()
        if self._call.skips_errors:
            skips = tuple(self._skip(each, tag) for each, tag in zip(results, tags) if isinstance(each, _Failure))
            is_sound = [not isinstance(each, _Failure) for each in results]
            rows, tags, results = (list(compress(each, is_sound)) for each in (rows, tags, results))
        if self._call.filters:
            return replace(_filtered(rows, tags, results), skips=skips)
        return Block(list(map(self._merge, rows, results, tags)), tags, skips)

    def _on_buffer(self, block: Block) -> Block:
        """A row that is handed back keeps its origin. A new one may stem from any row of the buffer."""
        given = [dict(row) for row in self._lane.rows(block)]
        unclaimed = {id(row): tag for row, tag in zip(given, block.tags)}
        [result] = self._results([list(given)], [None], block.tags)
        try:
            rows = list(result)
        except Exception as error:
            raise self._failure(error, block.tags[0]) from error
        if not all(isinstance(row, dict) for row in rows):
            raise self._lane.error("apply's function must return or yield dicts", block.tags[0])
        own_tags = [unclaimed.pop(id(row), None) for row in rows]
        if None not in own_tags:
            return Block(rows, [tag for tag in own_tags if tag is not None])
        return Block(rows, _shared_tags(block.tags, len(rows)))

    def _skip(self, failure: _Failure, tag: Tag) -> Skip:
        return Skip(self._lane.context.origins.branch(first_code(tag)), 1, 0, str(failure.error))

    def _on_batch(self, block: Block, indices: Sequence[int]) -> Block:
        batch = self._as_batch(block)
        [result] = self._results([dict(batch)], [list(indices)], block.tags)
        if isinstance(result, _Failure):
            return no_rows(self._skip(result, block.tags[0]))
        if self._call.filters:
            self._check_lengths(batch | {"the mask": result}, block.tags[0])
            return _filtered(_as_rows(batch), block.tags, result)
        columns = self._merge(batch, result, block.tags[0])
        self._check_lengths(columns, block.tags[0])
        rows = _as_rows(columns)
        return Block(rows, _output_tags(block.tags, len(rows)))

    def _on_table(self, block: Block, index: int | list[int], caster: Caster | None) -> Block:
        table = as_table(block.data if block.table is not None or caster else self._lane.rows(block), caster)
        given = table if self._call.input_columns else self._formatter.format_batch(table)
        [result] = self._results([given], [index], block.tags)
        if isinstance(result, _Failure):
            return no_rows(self._skip(result, block.tags[0]))
        if self._call.filters:
            mask = np.asarray(result).reshape(-1).astype(bool)
            return Block(table, block.tags).pick(np.flatnonzero(mask))
        table = pa.Table.from_pandas(result) if hasattr(result, "iloc") else pa.table(result)
        table = table.drop_columns([name for name in self._call.remove_columns if name in table.column_names])
        return Block(table, _output_tags(block.tags, len(table)))

    def _as_batch(self, block: Block) -> dict[str, Any]:
        block = self._lane.decoded(block)
        if block.table is None:
            batch = {name: [row.get(name) for row in block.data] for name in block.column_names()}
        else:
            batch = block.table.to_pydict()
        if isinstance(self._formatter, TensorFormatter):
            batch = self._formatter.recursive_tensorize(batch)
        return batch

    def _check_lengths(self, columns: Mapping[str, Any], tag: Tag) -> None:
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) > 1:
            raise self._lane.error(f"the columns differ in length: {lengths}; see remove_columns=", tag)

    def _merge(self, given: dict[str, Any], result: Any, tag: Tag) -> dict[str, Any]:
        if result is not None and not isinstance(result, (dict, Mapping)):  # dict first, which is faster
            raise self._lane.error(f"map's function returned a {type(result).__name__}, not a dict", tag)
        if self._call.remove_columns:
            given = {name: value for name, value in given.items() if name not in self._call.remove_columns}
        return {**given, **result} if result else given

    def _results(self, inputs: list[Any], indices: Sequence[Any], tags: list[Tag]) -> list[Any]:
        call = self._call
        results = []
        for given, index, tag in zip(inputs, indices, tags):
            CurrentRow.set(tag)
            try:
                args = [given] if call.input_columns is None else [given[name] for name in call.input_columns]
                if call.with_indices:
                    args.append(index)
                results.append(call.function(*args, **call.fn_kwargs))
            except Exception as error:
                results.append(self._skipped(error, tag))
        if inspect.isawaitable(results[0]) or (call.skips_errors and any(map(inspect.isawaitable, results))):
            results = self._awaited(results, tags)
        for name in call.remove_columns:  # handing back the input does not undo remove_columns
            for given, result in zip(inputs, results):
                if result is given and isinstance(given, dict):
                    given.pop(name, None)
        return results

    def _awaited(self, results: list[Any], tags: list[Tag]) -> list[Any]:
        awaited = iter(await_all(list(filter(inspect.isawaitable, results))))
        results = [next(awaited) if inspect.isawaitable(each) else each for each in results]
        return [self._skipped(each, tag) if isinstance(each, Exception) else each for each, tag in zip(results, tags)]

    def _skipped(self, error: Exception, tag: Tag) -> _Failure:
        if not self._call.skips_errors or isinstance(error, MemoryError):
            raise self._failure(error, tag) from error
        return _Failure(self._failure(error, tag))

    def _failure(self, error: Exception, tag: Tag) -> DataError:
        where = " on the batch that begins here" if self._call.batched else ""
        return self._lane.error(f"the function {self._call.function_name} failed{where}: {summary(error)}", tag)


def _as_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _filtered(rows: list[Any], tags: list[Tag], mask: Sequence[Any]) -> Block:
    return Block(list(compress(rows, mask)), list(compress(tags, mask)))


def _output_tags(tags: list[Tag], count: int) -> list[Tag]:
    """Where a batched function changes the number of rows, each output may stem from any input."""
    return tags if count == len(tags) else _shared_tags(tags, count)


def _shared_tags(tags: list[Tag], count: int) -> list[Tag]:
    traces = list(map(trace, tags))
    codes = SharedCodes(chain.from_iterable(each.codes for each in traces))
    codes.rows_made = count
    credits = tuple(chain.from_iterable(each.credits for each in traces))
    codes.credits = credits
    return [Trace(codes, () if index else credits) for index in range(count)]
