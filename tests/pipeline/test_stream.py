"""A stream of rows, against a plain list."""

from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from shardmark.checkpoint.cursor import START
from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.stream import RowStream


def opened(sizes, bookmark):
    """Blocks of these sizes, whose cursor is the number of the next block."""
    starts = [0, *accumulate(sizes)]
    rows = [list(range(start, stop)) for start, stop in pairwise(starts)]
    blocks = [(Block([{"id": i} for i in each], each), number + 1) for number, each in enumerate(rows)]
    return RowStream(iter(blocks[bookmark.cursor or 0 :]), FaultPolicy(), bookmark)


@given(st.lists(st.integers(0, 9), max_size=12), st.lists(st.integers(1, 20), max_size=9))
def test_a_new_stream_goes_on_from_each_bookmark(sizes, amounts):
    bookmark, taken = START, []
    for amount in amounts:
        stream = opened(sizes, bookmark)
        taken += stream.take(amount).column("id")
        bookmark = stream.bookmark()
    assert taken == list(range(min(sum(amounts), sum(sizes))))
