"""Takes rows out of Arrow tables of many chunks, faster than Arrow does."""

from collections.abc import Container
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.pipeline.nested import types_within

_WIDE_VALUE_BYTES = 1024  # on average over the columns, since a slice costs as much again for each
_VIEWS_OF_TEXTS = {pa.string().id: pa.string_view(), pa.binary().id: pa.binary_view()}
_TEXTS_OF_VIEWS = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_VIEW_RECORD = np.dtype("V16")
_VIEW_TYPE_IDS = {*_TEXTS_OF_VIEWS, pa.list_view(pa.null()).id, pa.large_list_view(pa.null()).id}


def holds_ids(kind: pa.DataType) -> bool:
    """Tokens come in several types, of which Arrow can find one that holds them all."""
    return bool(
        pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type) and kind.value_type != pa.uint64()
    )


@lru_cache(maxsize=256)
def has_views(types: tuple[pa.DataType, ...]) -> bool:
    """Whether a column holds a view type, such as ``string_view``. Arrow can neither take nor filter such rows."""
    return any(kind.id in _VIEW_TYPE_IDS for kind in types_within(*types))


def with_views(table: pa.Table) -> pa.Table:
    """The same values, of which ``take_rows`` copies no text. Only a table of texts and numbers is changed.

    Its texts then have view types, which much of Arrow and datasets cannot work on. So it is only for making samples.
    """
    columns = table.columns
    if not columns or not all(_is_plain(column, _VIEWS_OF_TEXTS) for column in columns):
        return table
    viewed = [column.cast(_VIEWS_OF_TEXTS.get(column.type.id, column.type)).combine_chunks() for column in columns]
    return pa.Table.from_arrays(viewed, table.schema.names)


def without_views(column: Any) -> Any:
    """An array or a chunked one, with the type that it had before ``with_views``."""
    return column.cast(_TEXTS_OF_VIEWS[column.type.id]) if column.type.id in _TEXTS_OF_VIEWS else column


def _is_plain(column: pa.ChunkedArray, text_type_ids: Container[int]) -> bool:
    return bool(pa.types.is_primitive(column.type) or (column.type.id in text_type_ids and not column.null_count))


def take_rows(table: pa.Table, indices: NDArray[np.intp], nbytes: int | None) -> pa.Table:
    """``Table.take`` first copies all chunks into one, which is slow for a few rows and fails beyond 2 GB."""
    if not table.num_columns:
        return table.slice(0, len(indices))
    types = table.schema.types
    if all(map(holds_ids, types)) and not any(column.null_count for column in table.columns):
        return pa.Table.from_arrays([_take_ids(column, indices) for column in table.columns], schema=table.schema)
    if has_views(tuple(types)):
        return _take_with_views(table, indices)
    if len(indices) in (0, len(table)) or table.column(0).num_chunks == 1:
        return table.take(indices)
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    if (table.nbytes if nbytes is None else nbytes) > _WIDE_VALUE_BYTES * len(table) * table.num_columns:
        return _take_wide_rows(batches, starts, indices)

    # Take each batch's rows in their stored order, and then put them in the wanted one.
    ascending = np.sort(indices)
    cuts = np.searchsorted(ascending, starts).tolist()
    parts = []
    for batch, start, low, high in zip(batches, starts, cuts, cuts[1:]):
        if low < high:
            parts.append(batch.take(ascending[low:high] - start))
    return pa.Table.from_batches(parts).take(np.searchsorted(ascending, indices))


def _take_ids(column: pa.ChunkedArray, indices: NDArray[np.intp]) -> pa.Array:
    """Arrow takes a list's values one by one, which is ten times as slow as copying their bytes."""
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if not chunks or any(chunk.values.null_count for chunk in chunks):
        return column.take(indices).combine_chunks()
    values = [chunk.values.to_numpy().data for chunk in chunks]
    offsets = [chunk.offsets.to_numpy() for chunk in chunks]
    homes = np.repeat(np.arange(len(chunks)), list(map(len, chunks)))[indices]
    starts, stops = (np.concatenate([each[side] for each in offsets])[indices] for side in (np.s_[:-1], np.s_[1:]))
    spans = zip(homes.tolist(), starts.tolist(), stops.tolist())
    data = np.frombuffer(b"".join([values[home][start:stop] for home, start, stop in spans]), values[0].format)
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(stops - starts)), data, type=column.type)


def _take_with_views(table: pa.Table, indices: NDArray[np.intp]) -> pa.Table:
    columns = table.columns
    if len(indices) and all(column.num_chunks == 1 and _is_plain(column, _TEXTS_OF_VIEWS) for column in columns):
        arrays = (column.chunk(0) for column in columns)
        taken = [
            _take_views(each, indices) if each.type.id in _TEXTS_OF_VIEWS else each.take(indices) for each in arrays
        ]
        return pa.Table.from_arrays(taken, schema=table.schema)
    return pa.concat_tables([table[:0], *(table.slice(index, 1) for index in indices.tolist())]).combine_chunks()


def _take_views(views: pa.Array, indices: NDArray[np.intp]) -> pa.Array:
    _, records, *texts = views.buffers()
    taken = np.frombuffer(records, _VIEW_RECORD, len(views), views.offset * _VIEW_RECORD.itemsize)[indices]
    return pa.Array.from_buffers(views.type, len(indices), [None, pa.py_buffer(taken), *texts])


def _take_wide_rows(batches: list[pa.RecordBatch], starts: NDArray[Any], indices: NDArray[np.intp]) -> pa.Table:
    """For wide rows, a slice for each costs less than a second copy."""
    homes = np.searchsorted(starts, indices, side="right") - 1
    offsets = indices - starts[homes]
    rows = [batches[home].slice(offset, 1) for home, offset in zip(homes.tolist(), offsets.tolist())]
    return pa.Table.from_batches([pa.concat_batches(rows)])
