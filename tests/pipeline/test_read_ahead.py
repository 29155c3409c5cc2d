"""Threads make items ahead, within their budget."""

import threading
import time

import pytest
from support import wait_until

from shardmark.pipeline.read_ahead import Cost, ReadAhead, ReadAheadPool


@pytest.mark.parametrize(("given", "needed", "ahead"), [(2, 50, 2), (30, 50, 10), (30, 7, 7), (30, 1, 4)])
def test_several_items_are_made_at_once_within_the_share_and_no_more_than_were_given(given, needed, ahead):
    made, pool = [], ReadAheadPool(budget=200)
    other = ReadAhead(iter([0]), pool, Cost(1, 1))
    reader = ReadAhead((made.append(number) or number for number in range(99)), pool, Cost(1, 40))
    assert [next(other), *(next(reader) for _ in range(given))] == [0, *range(given)]
    reader.prefetch(needed, item_bytes=10)
    wait_until(lambda: not pool._threads)
    assert len(made) == given + ahead
    assert list(reader) == list(range(given, 99))


def test_an_error_comes_after_the_items_that_were_made_with_it():
    def items():
        yield from range(13)
        raise OSError("broken")

    pool, got = ReadAheadPool(budget=1000), []
    reader = ReadAhead(items(), pool, Cost(1, 10))
    with pytest.raises(OSError, match="broken"):
        for item in reader:
            got.append(item)
            reader.prefetch(8, item_bytes=1)
    assert got == list(range(13))


def test_read_ahead_stays_within_its_budget():
    made, pool = [], ReadAheadPool(budget=35)
    readers = [ReadAhead((made.append(each) or each for each in (n, n)), pool, Cost(8, 10)) for n in range(1, 9)]

    def settled(count):
        wait_until(lambda: len(made) >= count)
        time.sleep(0.1)
        return sorted(made)

    assert settled(3) == [1, 2, 3]
    assert next(readers[0]) == 1
    assert settled(4) == [1, 2, 3, 4]
    assert next(readers[7]) == 8  # out of turn, and so made by the caller
    readers[1] = None
    assert next(readers[2]) == 3
    assert settled(7) == [1, 2, 3, 4, 5, 6, 8]
    pool.close()
    assert not any(thread.name == "shardmark-reader" and thread in pool._threads for thread in threading.enumerate())
