"""The size of the cluster does not decide which rows and tokens an epoch has."""

import os
import warnings
from collections import Counter

import pytest
from datasets import IterableDataset, interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Tally, ids, on_ranks, take
from torch.utils.data import get_worker_info
from uneven import files, letters, on_cluster, samples

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
VALIDATION = [(120, 900), (7, 5000), (173, 437)]


def tokens_of(source):
    return sum(len(row["text"].encode()) + 1 for row in source)


def packed(source, seq_len=2048, lanes=None, **options):
    return StatefulIterableDataset(source, lanes=lanes).tokenize(letters).pack(seq_len, eos_token_id=0, **options)


def numbered(row):
    return {"input_ids": [row["id"] + 1] * (len(row["text"]) // 10)}


def join_and_cut(batch):
    joined = "".join(batch["text"])
    return {"text": [joined[at : at + 3000] for at in range(0, len(joined) - 2999, 3000)]}


@pytest.mark.parametrize("world_size", [1, 8, 16, 64])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "generator"])
def test_a_validation_set_loses_under_one_sequence_and_counts_it(tmp_path, world_size, kind):
    source = files(tmp_path, VALIDATION, kind.replace("generator", "jsonl"))
    source = IterableDataset.from_generator(source.__iter__) if kind == "generator" else source
    loader = on_cluster(packed(source), world_size)
    assert (len(samples(loader)), loader.stats()["dropped_tokens"]) == divmod(tokens_of(source), 2048)


@pytest.mark.parametrize("lanes", [None, 1, 5, 512])
def test_a_padded_remainder_shows_every_token_once(tmp_path, lanes):
    source = files(tmp_path, VALIDATION)
    data = packed(source, lanes=lanes, remainder="pad", pad_token_id=999)
    loader = StatefulDataLoader(data, 4, collate_fn=list)
    got = samples(loader)
    expected = Counter(token for row in source for token in [*row["text"].encode(), 0])
    assert Counter(token for sample in got for token in sample["input_ids"].tolist() if token != 999) == expected
    assert {label for each in got for label in each["labels"][each["input_ids"] == 999].tolist()} == {-100}
    assert loader.stats()["dropped_tokens"] == 0
    assert_resumes(lambda: StatefulDataLoader(data, 4), cuts=[11, 26])


def test_lanes_that_lose_tokens_after_a_misleading_trial_say_how_many_on_every_rank(tmp_path):
    source = files(tmp_path, VALIDATION)

    def run(rank):
        process = os.getpid()
        longer_on_trial = source.map(lambda row: {"text": row["text"] * (1 if os.getpid() == process else 300)})
        loader = StatefulDataLoader(packed(longer_on_trial.shuffle(0), lanes=32), 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            take(loader)
        return loader.stats(), " ".join(str(each.message) for each in caught)

    for stats, told in on_ranks(2, run):
        assert stats["dropped_tokens"] == tokens_of(source) - 2048 * stats["samples"] > 20_000
        assert f"dropped {stats['dropped_tokens']:,} of" in told
        assert 'remainder="pad"' in told


def test_a_document_that_ends_with_eos_gets_no_second(tmp_path):
    source = files(tmp_path, [(90, 10)]).map(lambda row: {"input_ids": [5, 0, 5] + [0] * (row["id"] % 3 == 0)})
    data = StatefulIterableDataset(source, lanes=1).pack(12, eos_token_id=0)
    assert take(data, 1)[0]["input_ids"] == [5, 0, 5, 0] * 3


@pytest.mark.parametrize("world_size", [1, 8, 64])
def test_a_map_that_joins_and_cuts_gives_datasets_samples(tmp_path, world_size):
    cut = files(tmp_path, VALIDATION).map(join_and_cut, batched=True, remove_columns=["id", "label"])
    assert [row["text"] for row in samples(on_cluster(cut, world_size))] == [row["text"] for row in cut] != []


@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_the_tail_of_a_pass_goes_into_the_next(tmp_path, lanes):
    data = StatefulIterableDataset(files(tmp_path, VALIDATION).map(numbered), lanes=lanes)
    loader = StatefulDataLoader(data.pack(512, eos_token_id=0).repeat(None), 2)
    seen = {token for batch in take(loader, 3 * max(lanes, 21)) for sample in batch["input_ids"] for token in sample}
    assert seen == set(range(301))
    assert loader.stats()["dropped_tokens"] == 0


def test_a_small_packed_source_keeps_its_weight_on_many_lanes(tmp_path):
    small = packed(files(tmp_path / "small", [(20, 300)]), 512, lanes=64)
    large = StatefulIterableDataset(files(tmp_path / "large", [(3000, 300)] * 3)).shuffle().tokenize(letters)
    data = mix({"small": small, "large": large.pack(512, eos_token_id=0)}, {"small": 1, "large": 9})
    take(loader := StatefulDataLoader(data, 4), 250)
    assert loader.stats()["tokens/small"] / loader.stats()["tokens"] == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
@pytest.mark.parametrize("world_size", [1, 16])
def test_interleaving_the_labels_of_sorted_data(tmp_path, strategy, world_size):
    source = files(tmp_path, [(2000, 40)] * 2, group=100)
    parts = [source.filter(lambda row, label=label: row["label"] == label) for label in (0, 1)]
    both = interleave_datasets(parts, stopping_strategy=strategy)
    assert samples(on_cluster(both, world_size)) == list(both)


@pytest.mark.parametrize("lanes", [8, 512])
def test_interleaving_uneven_counts_of_files_and_uneven_weights(tmp_path, lanes):
    parts = [files(tmp_path / str(count), [(200, 40)] * count, "jsonl.gz") for count in (9, 12)]
    in_turn = interleave_datasets(parts)
    assert len(ids(StatefulDataLoader(StatefulIterableDataset(in_turn, lanes=lanes), 8))) == len(list(in_turn))
    weighted = [interleave_datasets([parts[0].take(198), parts[1]], [0.99, 0.01], seed) for seed in range(8)]
    theirs = [len(list(each)) for each in weighted]
    ours = len(ids(StatefulDataLoader(StatefulIterableDataset(weighted[0], lanes=lanes), 8)))
    assert min(theirs) <= ours <= max(theirs)


@pytest.mark.parametrize("batched", [False, True])
def test_a_costly_map_on_small_data_runs_once_and_in_every_worker(tmp_path, batched):
    calls = Tally()

    def costly(rows):
        if not (worker := get_worker_info()):
            return rows  # the trial of a batched function
        return {"by": [calls(worker.id) for _ in rows["id"]] if batched else calls(worker.id)}

    data = files(tmp_path, [(400, 30)], "jsonl").shuffle(seed=0).map(costly, batched=batched)
    shares = Counter(by for batch in take(StatefulDataLoader(data, 4, num_workers=4)) for by in batch["by"])
    assert (shares, calls.read()) == (dict.fromkeys(range(4), 100), 400)


SHAPES = st.lists(st.tuples(st.integers(1, 400), st.sampled_from([20, 300, 3000])), min_size=1, max_size=12)


@given(
    SHAPES,
    st.sampled_from(["parquet", "jsonl", "jsonl.gz", "csv"]),
    st.sampled_from([1, 2, 7, 64, 1024]),
    st.sampled_from([16, 2048]),
    st.booleans(),
)
@settings(max_examples=12)
def test_any_files_keep_their_tokens_on_any_cluster(tmp_path_factory, shapes, kind, world_size, seq_len, shuffles):
    source = files(tmp_path_factory.mktemp("data"), shapes, kind, group=90).map(numbered)
    tokens = sum(len(row["input_ids"]) + 1 for row in source)
    data = StatefulIterableDataset(source.shuffle(seed=0) if shuffles else source).pack(seq_len, eos_token_id=0)
    loader = on_cluster(data, world_size)
    dropped = tokens - seq_len * len(samples(loader))
    assert loader.stats()["dropped_tokens"] == dropped <= max(seq_len, tokens / 200)
