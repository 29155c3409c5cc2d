"""An unshuffled stream comes in file order wherever one process reads it, and a small one on any cluster."""

import pytest
from datasets import IterableDataset, concatenate_datasets, interleave_datasets
from support import Tally, ids, on_ranks, recipe, row, stream, write

from shardmark import StatefulDataLoader, StatefulIterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [500, 13, 359]
CHAINS = {
    "bare": lambda data: data,
    "map and filter": lambda data: data.map(dict).filter(lambda each: each["id"] % 7).map(dict),
    "concatenated": lambda data: concatenate_datasets([data.skip(600), data.take(99)]),
    "interleaved": lambda data: interleave_datasets([data.skip(600), data]),
    "repeated": lambda data: data.take(301).repeat(2),
}


@pytest.mark.parametrize(("chain", "kind"), list(zip(CHAINS, ["parquet", "jsonl.gz", "jsonl", "parquet", "csv"])))
def test_a_small_stream_is_in_file_order_on_any_workers_and_ranks(tmp_path, chain, kind):
    data = CHAINS[chain](stream(write(tmp_path, SIZES, kind)))
    expected = [each["id"] for each in data]
    assert ids(StatefulDataLoader(data, 8)) == ids(StatefulDataLoader(data, 5, num_workers=2)) == expected
    assert [each["id"] for each in StatefulIterableDataset(data)] == expected
    ranks = on_ranks(2, lambda rank: [batch["id"].tolist() for batch in StatefulDataLoader(data, 4)])
    assert [number for step in zip(*ranks) for batch in step for number in batch][: len(expected)] == expected


def test_a_map_on_a_small_stream_still_runs_once(tmp_path):
    calls = Tally()
    assert ids(StatefulDataLoader(recipe(write(tmp_path, SIZES)).map(calls), 8, num_workers=2)) == list(range(872))
    assert calls.read() == 872


@pytest.mark.parametrize(("workers", "lanes"), [(0, 1), (1, 1), (2, 8)])
def test_a_large_stream_has_one_lane_if_one_process_reads_it(tmp_path, as_if_large, workers, lanes):
    loader = StatefulDataLoader(stream(write(tmp_path, [2000, 13, 900], "jsonl")), 8, num_workers=workers)
    assert f"lanes: {lanes}" in loader.explain().splitlines()
    got = ids(loader)
    assert sorted(got) == list(range(2913)) and (got == sorted(got)) == (lanes == 1)


@pytest.mark.parametrize(("starts", "workers"), [([0, 100, 200], 0), ([0], 2)])
def test_a_generator_is_in_order_where_each_process_would_run_it_anyway(starts, workers):
    def rows(starts):
        return (row(start + number) for start in starts for number in range(90 - start // 4))

    data = IterableDataset.from_generator(rows, gen_kwargs={"starts": starts})
    assert ids(StatefulDataLoader(data, 8, num_workers=workers)) == [each["id"] for each in data]
