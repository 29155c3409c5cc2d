"""Each way of taking rows from a table gives what indexing a list of them gives."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmark.pipeline.tables import take_rows, with_views, without_views

VALUES = {
    pa.string(): lambda size: f"é{size}" * size,
    pa.large_string(): lambda size: f"{size}✓" * size,
    pa.binary(): lambda size: bytes([size % 256]) * size,
    pa.large_binary(): lambda size: bytes([size % 251, 0]) * size,
    pa.string_view(): lambda size: f"{size}é" * size,
    pa.int64(): int,
    pa.bool_(): bool,
    pa.large_list(pa.uint16()): lambda size: [size] * size,
    pa.struct({"text": pa.string()}): lambda size: {"text": "x" * size},
}


@given(st.data())
def test_drawn_rows_of_drawn_chunks(data):
    kinds = data.draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=3))
    schema = pa.schema({f"column {number}": kind for number, kind in enumerate(kinds)})
    sizes = data.draw(st.sampled_from([(0, 1, 7), (0, 3, 2500, 9001), (2500, 9001, None)]))
    chunks = []
    for chunk_sizes in data.draw(st.lists(st.lists(st.sampled_from(sizes), max_size=6), min_size=2, max_size=5)):
        columns = [[None if size is None else VALUES[kind](size) for size in (5, *chunk_sizes)] for kind in kinds]
        chunks.append(pa.record_batch(columns, schema=schema).slice(data.draw(st.integers(0, 1))))
    table = pa.Table.from_batches(chunks)
    rows = table.to_pylist()
    indices = data.draw(st.permutations(range(len(rows))))[: data.draw(st.integers(0, len(rows)))]
    taken = take_rows(table, np.array(indices, np.intp), None)
    taken.validate(full=True)
    assert taken.schema == schema
    assert taken.to_pylist() == [rows[index] for index in indices]

    viewed = take_rows(with_views(table)[1:], np.array([index - 1 for index in indices if index], np.intp), None)
    viewed.validate(full=True)
    assert viewed.to_pylist() == [rows[index] for index in indices if index]
    if pa.string_view() not in kinds:
        assert [without_views(column).type for column in viewed.columns] == kinds
