from itertools import accumulate
from typing import NamedTuple

import pytest

from shardmark.pipeline.tee import Tee, TeeReader


class Item(NamedTuple):
    stop: int
    nbytes: int = 1


STOPS = list(accumulate(1 + number * 7 % 13 for number in range(300)))


@pytest.mark.parametrize(("begins_at", "expected_opens"), [(0, 1), (1500, 4)])
def test_a_lane_that_comes_late_gets_what_the_first_one_read_on_its_way(begins_at, expected_opens):
    """As at a resume in a compressed file, which begins at its top. A stream that seeks has less to give."""
    opens, tee = [], Tee(readers=4)

    def item_at(position):
        def open_stream():
            opens.append(position)
            return (Item(stop) for stop in STOPS if stop > min(position, begins_at))

        return TeeReader(tee, position, open_stream).item_at(position, open_stream)

    for position in (1500, 1490, 1200, 900):
        assert item_at(position).stop == min(stop for stop in STOPS if stop > position)
    assert len(opens) == expected_opens
