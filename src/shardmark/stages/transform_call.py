"""Calls a user's function on a block in each of the ways that datasets does: by row, by batch, or on a table."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.formatting import TableFormatter, TensorFormatter, get_formatter

from shardmark.errors import DataError, summary
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.features import Caster, as_table
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.origins import CurrentRow, Tag, Trace, trace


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


class Caller:
    def __init__(self, call: Call, lane: Lane) -> None:
        self._call = call
        self._lane = lane
        self._formatter = get_formatter(call.kind)

    def apply(self, block: Block, indices: range) -> Block:
        """The function's rows for a block that has some. Its skips are left to the caller."""
        if not isinstance(self._formatter, TableFormatter):
            return self._on_batch(block, indices) if self._call.batched else self._on_rows(block, indices)
        caster = Caster(block.features) if block.features else None
        if self._call.batched:
            return self._on_table(block, list(indices), caster)
        return join([self._on_table(block.cut(i, i + 1), index, caster) for i, index in enumerate(indices)])

    def _on_rows(self, block: Block, indices: range) -> Block:
        rows = self._lane.rows(block)
        results = self._results([dict(row) for row in rows], indices, block.tags)
        if self._call.filters:
            return _filtered(rows, block.tags, results)
        return Block(list(map(self._merge, rows, results, block.tags)), block.tags)

    def _on_batch(self, block: Block, indices: range) -> Block:
        batch = self._as_batch(block)
        [result] = self._results([dict(batch)], [list(indices)], block.tags)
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
                raise self._failure(error, tag) from error
        if inspect.isawaitable(results[0]):
            results = self._awaited(results, tags)
        for name in call.remove_columns:  # handing back the input does not undo remove_columns
            for given, result in zip(inputs, results):
                if result is given and isinstance(given, dict):
                    given.pop(name, None)
        return results

    def _awaited(self, awaitables: list[Any], tags: list[Tag]) -> list[Any]:
        with ThreadPoolExecutor(1) as thread:  # this one may already run a loop, as in a notebook
            results = thread.submit(asyncio.run, _gather(awaitables)).result()
        for result, tag in zip(results, tags):
            if isinstance(result, Exception):
                raise self._failure(result, tag) from result
        return results

    def _failure(self, error: Exception, tag: Tag) -> DataError:
        where = " on the batch that begins here" if self._call.batched else ""
        name = getattr(self._call.function, "__name__", type(self._call.function).__name__)
        return self._lane.error(f"the function {name} failed{where}: {summary(error)}", tag)


async def _gather(awaitables: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*awaitables, return_exceptions=True))


def _as_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _filtered(rows: list[Any], tags: list[Tag], mask: Sequence[Any]) -> Block:
    return Block(list(compress(rows, mask)), list(compress(tags, mask)))


def _output_tags(tags: list[Tag], count: int) -> list[Tag]:
    """Where a batched function changes the number of rows, each output may stem from any input."""
    if count == len(tags):
        return tags
    traces = list(map(trace, tags))
    codes = tuple(chain.from_iterable(each.codes for each in traces))
    credits = tuple(chain.from_iterable(each.credits for each in traces))
    return [Trace(codes, () if index else credits) for index in range(count)]
