"""Takes rows out of Arrow tables of many chunks, faster than Arrow does."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmark.pipeline.nested import types_within

_WIDE_VALUE_BYTES = 1024  # on average over the columns, since a slice costs as much again for each
_OFFSET_TYPES = {pa.string(): np.int32, pa.binary(): np.int32, pa.large_string(): np.int64, pa.large_binary(): np.int64}
_VIEW_TYPE_IDS = {
    view.id for view in (pa.string_view(), pa.binary_view(), pa.list_view(pa.null()), pa.large_list_view(pa.null()))
}


def holds_ids(kind: pa.DataType) -> bool:
    """Tokens come in several types, of which Arrow can find one that holds them all."""
    return bool(
        pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type) and kind.value_type != pa.uint64()
    )


@lru_cache(maxsize=256)
def has_views(types: tuple[pa.DataType, ...]) -> bool:
    """Whether a column holds a view type, such as ``string_view``. Arrow can neither take nor filter such rows."""
    return any(kind.id in _VIEW_TYPE_IDS for kind in types_within(*types))


def take_rows(table: pa.Table, indices: NDArray[np.intp], nbytes: int | None) -> pa.Table:
    """``Table.take`` first copies all chunks into one, which is slow for a few rows and fails beyond 2 GB."""
    if not table.num_columns:
        return table.slice(0, len(indices))
    types = table.schema.types
    if all(map(holds_ids, types)) and not any(column.null_count for column in table.columns):
        return pa.Table.from_arrays([_take_ids(column, indices) for column in table.columns], schema=table.schema)
    if has_views(tuple(types)):
        return pa.concat_tables([table[:0], *(table.slice(index, 1) for index in indices.tolist())]).combine_chunks()
    if len(indices) in (0, len(table)) or table.column(0).num_chunks == 1:
        return table.take(indices)
    is_wide = (table.nbytes if nbytes is None else nbytes) > _WIDE_VALUE_BYTES * len(table) * table.num_columns
    if is_wide and all(_is_text(column) or pa.types.is_primitive(column.type) for column in table.columns):
        columns = [_take_texts(each, indices) if _is_text(each) else each.take(indices) for each in table.columns]
        return pa.Table.from_arrays(columns, schema=table.schema)
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    if is_wide:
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
    values = [chunk.values.to_numpy() for chunk in chunks]
    offsets = [chunk.offsets.to_numpy() for chunk in chunks]
    new_offsets, data = _join_spans([each.data for each in values], offsets, indices)
    return pa.LargeListArray.from_arrays(new_offsets, np.frombuffer(data, values[0].dtype), type=column.type)


def _is_text(column: pa.ChunkedArray) -> bool:
    """Whether each of its values is a string of characters or of bytes."""
    return any(map(column.type.equals, _OFFSET_TYPES)) and not column.null_count


def _take_texts(column: pa.ChunkedArray, indices: NDArray[np.intp]) -> pa.Array:
    offset_type = np.dtype(_OFFSET_TYPES[column.type])
    views, offsets = [], []
    for chunk in filter(len, column.chunks):
        _, edges, values = chunk.buffers()
        views.append(memoryview(values or b""))
        offsets.append(np.frombuffer(edges, offset_type, len(chunk) + 1, chunk.offset * offset_type.itemsize))
    new_offsets, data = _join_spans(views, offsets, indices)
    edges = pa.array(new_offsets, pa.from_numpy_dtype(offset_type)).buffers()[1]  # which raises if they overflow
    return pa.Array.from_buffers(column.type, len(indices), [None, edges, pa.py_buffer(data)])


def _join_spans(
    chunks: list[memoryview], offsets: list[NDArray[Any]], indices: NDArray[np.intp]
) -> tuple[NDArray[np.int64], bytes]:
    """The offsets and the data of these rows. Each row is the span of a chunk between two of that chunk's offsets."""
    homes = np.repeat(np.arange(len(chunks)), [len(each) - 1 for each in offsets])[indices]
    starts, stops = (np.concatenate([each[side] for each in offsets])[indices] for side in (np.s_[:-1], np.s_[1:]))
    spans = zip(homes.tolist(), starts.tolist(), stops.tolist())
    data = b"".join([chunks[home][start:stop] for home, start, stop in spans])
    return np.append(0, np.cumsum(stops - starts, dtype=np.int64)), data


def _take_wide_rows(batches: list[pa.RecordBatch], starts: NDArray[Any], indices: NDArray[np.intp]) -> pa.Table:
    """For wide rows, a slice for each costs less than a second copy."""
    homes = np.searchsorted(starts, indices, side="right") - 1
    offsets = indices - starts[homes]
    rows = [batches[home].slice(offset, 1) for home, offset in zip(homes.tolist(), offsets.tolist())]
    return pa.Table.from_batches([pa.concat_batches(rows)])
