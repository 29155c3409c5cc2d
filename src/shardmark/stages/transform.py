"""map and filter: users' functions, run on fixed blocks of a lane under seeded generators."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.formatting import TableFormatter, TensorFormatter, get_formatter

from shardmark.blocks import Block, join
from shardmark.errors import DataError, summary
from shardmark.features import Caster
from shardmark.node import Blocks, Lane, Node, Stage, Tap
from shardmark.origins import Tag, Trace, Trail, trace
from shardmark.randomness import derive, seeded
from shardmark.stages.format import as_table

_ROWS = 32  # under one seed: seeding costs more than most functions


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


class Transform(Stage):
    """Cursor: the input's mark, and how many rows it has given."""

    def __init__(self, parent: Node, call: Call) -> None:
        settings = f"batch_size={call.batch_size}{', drop_last_batch' * call.drop_last_batch}" if call.batched else ""
        super().__init__(parent, f"{'filter' if call.filters else 'map'}({settings})")
        if call.batched and (call.batch_size or 0) <= 0 and parent.endless:
            raise ValueError("An endless stream does not fit into one batch: give a batch_size.")
        self.call = call
        self.size = _ROWS if not call.batched else call.batch_size if (call.batch_size or 0) > 0 else sys.maxsize
        self.depth = sum(isinstance(node, Transform) for _, node in parent.nodes())

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        mark, seen = cursor or (None, 0)
        return self._blocks(self.parent.tap(lane, mark, wants=lambda column: True), lane, seen)

    def _blocks(self, tap: Tap, lane: Lane, seen: int) -> Blocks:
        apply = _Applier(self.call, lane).apply
        while block := tap.next(self.size or _ROWS):
            count = len(block.tags)
            if count and not (self.call.batched and self.call.drop_last_batch and count < (self.size or 0)):
                with seeded(derive(lane.seed, lane.key, lane.index, self.depth, seen)):
                    result = apply(block, range(seen * lane.count + lane.index, sys.maxsize, lane.count)[:count])
            else:
                result = Block([], [])
            seen, result.skips = seen + count, block.skips
            yield result, (tap.mark(), seen)


class _Applier:
    def __init__(self, call: Call, lane: Lane) -> None:
        self.call, self.lane, self.formatter = call, lane, get_formatter(call.kind)
        tables = isinstance(self.formatter, TableFormatter)
        self.apply = self._tables if tables else self._batch if call.batched else self._rows

    def _rows(self, block: Block, indices: range) -> Block:
        rows = self.lane.rows(block)
        results = self._results([dict(row) for row in rows], indices, block.tags)
        if self.call.filters:
            return Block(list(compress(rows, results)), list(compress(block.tags, results)))
        return Block([self._merge(*each) for each in zip(rows, results, block.tags)], block.tags)

    def _batch(self, block: Block, indices: range) -> Block:
        if block.columnar and not block.decode:
            batch = block.data.to_pydict()
        else:
            rows = self.lane.rows(block)
            batch = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
        if isinstance(self.formatter, TensorFormatter):
            batch = self.formatter.recursive_tensorize(batch)
        [result] = self._results([dict(batch)], [list(indices)], block.tags)
        columns = batch | {"": result} if self.call.filters else self._merge(batch, result, block.tags[0])
        if len(set(map(len, columns.values()))) > 1:
            lengths = {name or "the mask": len(values) for name, values in columns.items()}
            raise self.lane.error(f"the columns differ in length: {lengths}; see remove_columns=", block.tags[0])
        names = list(batch if self.call.filters else columns)
        rows = [dict(zip(names, values)) for values in zip(*columns.values())]
        if self.call.filters:
            return Block(list(compress(rows, result)), list(compress(block.tags, result)))
        return Block(rows, _tags(block.tags, len(rows)))

    def _tables(self, block: Block, indices: range) -> Block:
        caster = Caster(block.features) if block.features else None
        outputs: list[Block] = []
        for part in [block] if self.call.batched else [block.cut(i, i + 1) for i in range(len(block.tags))]:
            table = as_table(part.data if part.columnar or caster else self.lane.rows(part), caster)
            given = table if self.call.input_columns else self.formatter.format_batch(table)
            index = list(indices) if self.call.batched else indices[len(outputs)]
            [result] = self._results([given], [index], part.tags)
            if self.call.filters:
                mask = np.asarray(result).reshape(-1)
                outputs.append(Block(table, part.tags).pick(np.flatnonzero(mask.astype(bool))))
                continue
            table = pa.Table.from_pandas(result) if hasattr(result, "iloc") else pa.table(result)
            table = table.drop_columns([name for name in self.call.remove_columns if name in table.column_names])
            outputs.append(Block(table, _tags(part.tags, len(table))))
        return join(outputs)

    def _merge(self, given: dict[str, Any], result: Any, tag: Tag) -> dict[str, Any]:
        if result is not None and not isinstance(result, (dict, Mapping)):
            raise self.lane.error(f"map's function returned a {type(result).__name__}, not a dict", tag)
        if self.call.remove_columns:
            given = {name: value for name, value in given.items() if name not in self.call.remove_columns}
        return {**given, **result} if result else given

    def _results(self, inputs: list[Any], indices: Sequence[Any], tags: list[Tag]) -> list[Any]:
        call = self.call
        results = []
        for given, index, tag in zip(inputs, indices, tags):
            Trail.leave(tag)
            try:
                args = [given] if call.input_columns is None else [given[name] for name in call.input_columns]
                results.append(call.function(*args, *[index] * call.with_indices, **call.fn_kwargs))
            except Exception as error:
                raise self._failure(error, tag) from error
        if inspect.isawaitable(results[0]):
            with ThreadPoolExecutor(1) as thread:  # this one may already run a loop, as in a notebook
                results = thread.submit(asyncio.run, _gather(results)).result()
            for result, tag in zip(results, tags):
                if isinstance(result, Exception):
                    raise self._failure(result, tag) from result
        for given, result in zip(inputs, results) if call.remove_columns else ():
            if result is given and isinstance(given, dict):  # handing back the input does not undo remove_columns
                for name in call.remove_columns:
                    given.pop(name, None)
        return results

    def _failure(self, error: Exception, tag: Tag) -> DataError:
        where = " on the batch that begins here" if self.call.batched else ""
        name = getattr(self.call.function, "__name__", type(self.call.function).__name__)
        return self.lane.error(f"the function {name} failed{where}: {summary(error)}", tag)


async def _gather(awaitables: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*awaitables, return_exceptions=True))


def _tags(tags: list[Tag], count: int) -> list[Tag]:
    """Where a batched function changes the number of rows, each output may stem from any input."""
    if count == len(tags):
        return tags
    codes, credit = (tuple(chain.from_iterable(part)) for part in zip(*map(trace, tags)))
    return [Trace(codes, () if i else credit) for i in range(count)]
