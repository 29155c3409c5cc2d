"""Results reach the loader whole and in order: through the ring, beside it, and several turns at a time."""

import io
import pickle
import random
import time
from collections import deque

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ids, recipe, resumed, saved, write

from shardmark import DataError, StatefulDataLoader
from shardmark.runtime.ring import RING_BYTES, Ring


def other_end(ring):
    """As a fork has it."""
    twin = object.__new__(Ring)
    vars(twin).update(vars(ring))
    return twin


@given(st.lists(st.none() | st.sampled_from([0, 1, 60, 333, 490, 700, 982, 983, 2500]), min_size=20, max_size=80))
def test_drawn_results_come_out_as_they_went_in(sizes):
    """None takes a result out. A pickle has 18 bytes more than its result, so one of 982 just fills the ring."""
    writer = Ring(1000)
    reader, under_way = other_end(writer), deque()
    for number, size in enumerate([*sizes, *[None] * len(sizes)]):
        if size is not None:
            result = random.Random(number).randbytes(size)
            pickled = pickle.dumps(result, 5)
            under_way.append((result, b"".join(writer.put([pickled[:5], pickled[5:]]))))
        elif under_way:
            result, carried = under_way.popleft()
            assert reader.take(socket := io.BytesIO(carried)) == result
            assert not socket.read()


@pytest.mark.parametrize(("size", "share"), [(200, 1), (700, 0.4), (1500, 0)])
def test_the_ring_spares_the_socket_for_as_long_as_the_loader_keeps_up(size, share):
    writer = Ring(1000)
    reader, spared = other_end(writer), 0
    reader.take(io.BytesIO(b"".join(writer.put([pickle.dumps(bytes(400))]))))
    for _ in range(50):
        carried = b"".join(writer.put([pickle.dumps(bytes(size))]))
        spared += len(carried) < size
        reader.take(io.BytesIO(carried))
    assert share <= spared / 50 <= share * 1.5


def with_ballast(rows):
    number = rows[0]["id"]
    size = [9, 70_000, RING_BYTES // 3, 500, RING_BYTES - 9000, RING_BYTES // 7, RING_BYTES + 1][number % 7]
    return number, bytes([number]) * size


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_batches_smaller_and_larger_than_the_ring_own_their_memory(tmp_path, start):
    data = recipe(write(tmp_path, [17, 2, 11]), lanes=1)
    got = []
    for batch in StatefulDataLoader(data, collate_fn=with_ballast, num_workers=1, multiprocessing_context=start):
        got.append(batch)
        time.sleep(0.02 * (batch[0] < 15))  # so that the ring is full at first, and later empty
    assert got == [with_ballast([{"id": number}]) for number in range(30)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [37, 38, 41, 44, 48])
def test_a_fault_holds_back_no_batch_in_front_of_its_turn(tmp_path, workers, bad):
    """The turns have 2 rows, so those that come together end within a batch of 9."""
    texts = pa.array([b"\xff" if number == bad else b"x" * number for number in range(80)]).view(pa.string())
    pq.write_table(pa.table({"id": range(80), "text": texts}), tmp_path / "a.parquet", write_statistics=False)
    first = StatefulDataLoader(recipe(tmp_path), 2)
    got = ids(first, 1)
    with pytest.raises(DataError, match=f"row {bad}"):
        for batch in resumed(StatefulDataLoader(recipe(tmp_path), 9, num_workers=workers), saved(first)):
            got += batch["id"].tolist()
    assert got == list(range(2 + (bad - bad % 2 - 2) // 9 * 9))
