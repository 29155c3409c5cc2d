"""Columns whose values repeat are kept as Arrow dictionaries while they wait in a reader.

Written out in full, the rows of a small parquet file may take up gigabytes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block


def expanded(block: Block) -> Block:
    """The block with plain columns. Every block must pass through here before it leaves its source."""
    if not (columns := _compact_columns(block)):
        return block
    table: pa.Table = block.data
    for index in columns:
        column = table.column(index)
        table = table.set_column(index, table.field(index).name, column.cast(column.type.value_type))
    return replace(block, data=table)


def in_parts(block: Block, start: int = 0) -> Iterator[tuple[Block, int]]:
    """Its rows from ``start`` on, expanded about a piece at a time. Each part comes with the index after it."""
    row_bytes = np.zeros(len(block), np.int64)
    for index in _compact_columns(block):
        table: pa.Table = block.data
        lengths = [pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in table.column(index).chunks]
        row_bytes += np.concatenate([each.fill_null(0).to_numpy() for each in lengths])
    pieces = np.cumsum(row_bytes) // SIZES.piece
    edges = (np.flatnonzero(np.diff(pieces)) + 1).tolist()
    for stop in [*(edge for edge in edges if edge > start), len(block)]:
        yield expanded(block.cut(start, stop)), stop
        start = stop


def _compact_columns(block: Block) -> list[int]:
    """Features have no dictionary types. So in a block that is cast to them, any dictionary is one that we made."""
    if block.table is None or block.features is None:
        return []
    return [index for index, kind in enumerate(block.table.schema.types) if pa.types.is_dictionary(kind)]
