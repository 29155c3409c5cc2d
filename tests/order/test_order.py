"""The arithmetic of the order, against a naive model of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmark.order.deal import Deal
from shardmark.order.layout import Balance, Layout, Spread
from shardmark.order.seeds import permutation
from shardmark.order.sequence import PieceQueue, samples_before, walk
from shardmark.order.topology import Topology

LENGTHS = st.lists(st.integers(0, 30), min_size=1, max_size=8)


def model(lengths, run):
    lanes = [[(lane, i) for i in range(length)] for lane, length in enumerate(lengths)]
    order = []
    while any(len(lane) >= run for lane in lanes):
        for lane in lanes:
            if len(lane) >= run:
                order += lane[:run]
                del lane[:run]
    return order + [sample for lane in lanes for sample in lane]


def samples(pieces):
    return [(lane, i) for lane, start, stop in pieces for i in range(start, stop)]


def walked(lengths, run, ends, position):
    def probe(lane, turn):
        if lengths[lane] < (turn + 1) * run:
            ends[lane] = lengths[lane]

    return PieceQueue(walk(samples_before(position, range(len(lengths)), run, ends), run, ends, probe))


@given(LENGTHS, st.integers(1, 5), st.integers(0, 240))
@settings(max_examples=500)
def test_the_walk_goes_on_from_any_position_with_what_it_knew_there(lengths, run, position):
    ends = {}
    head = samples(walked(lengths, run, ends, 0).take(position))
    assert head + samples(walked(lengths, run, ends, len(head)).rest()) == model(lengths, run)


@given(LENGTHS, st.integers(1, 4), st.integers(1, 4), st.integers(1, 8), st.integers(0, 20), st.booleans())
@settings(max_examples=1500)
def test_each_step_is_dealt_whole_and_evenly(lengths, run, world_size, batch_size, position, hands_over):
    ends = {}
    position = len(samples(walked(lengths, run, ends, 0).take(position)))
    topology, order = (
        Topology(len(lengths), run, world_size, batch_size, position, hands_over),
        walked(lengths, run, ends, position),
    )
    assert all(topology.reads(topology.owner(lane), lane) for lane in range(len(lengths)))
    if hands_over:
        assert sorted(lane for rank in range(world_size) for lane in topology.lanes_of(rank)) == [*range(len(lengths))]
    while step := order.take(world_size * batch_size):
        batches, real = [samples(batch) for batch in topology.batches(step, ends)], samples(step)
        gathered = [sample for batch in batches for sample in batch]
        assert sorted(gathered[: len(real)]) == sorted(real)
        assert set(gathered) == set(real)
        assert len({len(batch) for batch in batches}) == 1
        assert len(gathered) - len(real) < world_size
        if not ends and not hands_over:
            assert all(topology.reads(rank, lane) for rank, batch in enumerate(batches) for lane, _ in batch)


@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99)
)
@settings(max_examples=300)
def test_the_deal_covers_every_unit_once(weights, lanes, spread, units):
    deal = Deal(weights, units, lanes, spread, seed=units)
    spans = [span for share in range(lanes) for place in deal.places(share) for span in deal.spans(place)]
    dealt = sorted((span.file, unit) for span in spans for unit in span.cut(7))
    assert dealt == [(file, unit) for file, weight in enumerate(weights) if weight for unit in range(7)]


@pytest.mark.parametrize(("before", "after", "most"), [(4, 3, 1.25), (8, 7, 1.25), (1024, 1016, 10)])
def test_a_smaller_cluster_reads_each_lane_once_or_shares_few(before, after, most):
    def reads(hands_over):
        topology = Topology(8 * before, 8, after, 8, position=8 * before * 37, hands_over=hands_over)
        return max(len(topology.lanes_of(rank)) for rank in (0, after // 2, after - 1)) * after / (8 * before)

    assert reads(hands_over=False) < most
    assert reads(hands_over=True) < 1.15  # the busiest rank, over the mean


def test_the_permutation_is_splitmix64_in_plain_python():
    def key(i, seed):
        z = ((i + 1) * 0x9E3779B97F4A7C15 + seed) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    for seed in (0, 2**64 - 1):
        assert permutation(500, seed).tolist() == sorted(range(500), key=lambda i: key(i, seed))


@given(
    st.lists(st.integers(0, 10**9), max_size=40),
    st.sampled_from([None, 1, 3e7]),
    st.integers(1, 20),
    st.sampled_from([Spread(), Spread(3, 3), Spread(10, 32)]),
    st.none() | st.integers(0, 99),
    st.booleans(),
)
@settings(max_examples=300)
def test_the_layout_covers_every_row_once_in_equal_loads(weights, unit_bytes, lanes, spread, seed, by_rank):
    layout = Layout(weights, unit_bytes, lanes, spread, seed, Balance(0.03, shares_within_ranks=by_rank))
    places = [layout.places(lane) for lane in range(lanes)]
    for spot in (0.0, 0.31, 0.999):
        held = (place.span for own in places for place in own if place.share[0] <= spot < place.share[1])
        dealt = sorted((span.file, unit) for span in held for unit in span.cut(7))
        assert dealt == [(file, unit) for file, weight in enumerate(weights) if weight for unit in range(7)]
    for own in places:
        load = sum(weights[span.file] * (span.high - span.low) * (high - low) for _, span, (low, high), *_ in own)
        assert load == pytest.approx(sum(weights) / lanes, rel=0.15)
