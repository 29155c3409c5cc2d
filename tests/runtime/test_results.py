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
from support import ids, recipe, resumed, saved, wait_until, write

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
            if number % 3:  # the loader does not tell of each result
                writer.freed = reader.stop


@pytest.mark.parametrize(("size", "is_spared"), [(200, True), (700, True), (1500, False)])
def test_the_ring_spares_the_socket_for_as_long_as_the_loader_keeps_up(size, is_spared):
    writer = Ring(1000)
    reader = other_end(writer)
    for length in 400, *[size] * 50:
        carried = b"".join(writer.put([pickle.dumps(bytes(length))]))
        assert (len(carried) < length) == (is_spared or length == 400)
        reader.take(io.BytesIO(carried))
        writer.freed = reader.stop


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize(("megabytes", "prefetch_factor", "ahead"), [(0.8, 2, 4), (0.8, 7, 7), (2, 3, 3), (9, 1, 1)])
def test_a_worker_gets_ahead_by_3_mb_or_by_the_prefetch_factor(tmp_path, start, megabytes, prefetch_factor, ahead):
    def collate(rows):
        with open(made, "ab") as file:
            file.write(b".")
        return bytes(int(megabytes * 2**20))

    (made := tmp_path / "made").touch()
    data = recipe(write(tmp_path / "data", [17, 2, 11]), lanes=1)
    options = {"num_workers": 1, "prefetch_factor": prefetch_factor, "multiprocessing_context": start}
    batches = iter(StatefulDataLoader(data, collate_fn=collate, **options))
    for taken in range(1, 4):
        next(batches)
        wait_until(lambda due=taken + ahead: made.stat().st_size >= due)
    time.sleep(0.3)
    assert made.stat().st_size == taken + ahead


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
