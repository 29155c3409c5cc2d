"""Many ranks, as real gloo processes and as simulated ones."""

import math
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from datasets import load_dataset
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Tally, ids, on_ranks, prose, recipe, resumed, saved, stream, take, write
from torch.distributed.device_mesh import init_device_mesh

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError, merge_states
from shardmark.compat import store_of


def train(loader, steps=None, key="id"):
    """Each step's samples, padding and state, with the all-reduce on which uneven ranks hang."""
    log = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        log.append((batch[key].tolist(), loader.padding, saved(loader)))
        if len(log) == steps:
            break
    return log


def steps_of(logs):
    """The real samples of each step, over all ranks."""
    assert len({len(log) for log in logs}) == 1
    gathered = [([sample for batch, *_ in step for sample in batch], step[0][1]) for step in zip(*logs)]
    assert not any(padding for _, padding in gathered[:-1])
    return [samples[: len(samples) - padding] for samples, padding in gathered]


def assert_continues(steps, sequence):
    for step in steps:
        assert sorted(step) == sorted(sequence[: len(step)])
        sequence = sequence[len(step) :]
    assert sequence == []


@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 1), (1, 4), (2, 4), (4, 2)])
def test_any_one_state_resumes_on_another_world_size(tmp_path, before, after):
    source, calls = stream(write(tmp_path, [4000, 600, 1400], group=50)), Tally()

    def make(**options):
        data = StatefulIterableDataset(source, lanes=8).shuffle(0, 30)
        data = data.filter(lambda row: row["id"] % (2 if row["id"] < 4000 else 9)).map(calls)
        data = data.map(lambda row: {"input_ids": [row["id"]] * 3})
        return StatefulDataLoader(data.pack(24, eos_token_id=0, remainder="pad"), 2, **options)  # so without teams

    whole = [sample for batch in take(make()) for sample in batch["input_ids"]]
    logs = on_ranks(before, lambda rank: train(make(num_workers=rank % 2), key="input_ids"))
    assert_continues(steps_of(logs), whole)
    early, late, ragged = 2, len(logs[0]) * 2 // 3, len(logs[0]) - 2
    for cut in [late] if {before, after} == {2, 4} else [early, late, ragged]:
        state = logs[cut % before][cut - 1][2]
        calls.read()

        def rest(rank, state=state):
            with warnings.catch_warnings(record=True) as caught:
                log = train(resumed(make(), state), key="input_ids")
            assert not any("replayed" in str(warning.message) for warning in caught)
            return log

        assert_continues(steps_of(on_ranks(after, rest)), whole[cut * before * 2 :])
        left = 6 * (len(whole) - cut * before * 2)  # six documents to a sequence
        assert calls.read() <= left + 8 * 130


@pytest.mark.parametrize(
    ("sizes", "world_size", "batch_size"), [([2000, 400], 2, 8), ([5], 2, 2), ([1], 4, 1), ([0], 2, 2)]
)
@pytest.mark.parametrize("drop_last", [False, True])
def test_equal_steps_and_every_row(tmp_path, sizes, world_size, batch_size, drop_last):
    source = stream(write(tmp_path, sizes, group=150))
    logs = on_ranks(world_size, lambda _: train(StatefulDataLoader(source, batch_size, drop_last=drop_last)))
    got, total = [i for step in steps_of(logs) for i in step], sum(sizes)
    assert len(got) == len(set(got)) == total - drop_last * (total % (world_size * batch_size))
    assert all(len(batch) == batch_size for log in logs for batch, *_ in log[:-1])
    assert sum(len(batch) for log in logs for batch, *_ in log) - len(got) < world_size


def test_a_filter_that_leaves_one_lane_hands_its_batches_over(tmp_path, as_if_large):
    source, calls = stream(write(tmp_path, [100] * 24, group=100, make=prose)), Tally()

    def epochs(rank):
        loader = StatefulDataLoader(
            source.map(calls).filter(lambda row: row["id"] < 95),
            4,
            num_workers=2,
            persistent_workers=True,
            sharded=False,
        )
        return train(loader), train(loader)

    for logs in zip(*on_ranks(3, epochs)):
        assert [i for step in steps_of(logs) for i in sorted(step)] == list(range(95))
    assert calls.read() == 2 * 2400


def test_one_file_on_four_ranks_of_two_workers(tmp_path):
    source = stream(write(tmp_path, [640], group=640)).map(
        lambda row: {"by": dist.get_rank() * 2 + torch.utils.data.get_worker_info().id}
    )
    batches = [
        batch
        for part in on_ranks(4, lambda _: take(StatefulDataLoader(source, 4, True, num_workers=2)))
        for batch in part
    ]
    assert sorted(i for batch in batches for i in batch["id"]) == list(range(640))
    assert Counter(by for batch in batches for by in batch["by"]) == dict.fromkeys(range(8), 80)


@pytest.mark.parametrize(("files", "world_size"), [(1, 2), (3, 4), (8, 3), (40, 2)])
def test_the_data_is_read_and_mapped_once(hub, repo, files, world_size):
    write(hub.root / repo, [8000 // files] * files, group=250, make=lambda i: prose(i, 3000))
    source, calls = load_dataset(repo, split="train", streaming=True), Tally()
    hub.forget()
    logs = on_ranks(world_size, lambda _: train(StatefulDataLoader(source.shuffle(seed=0).map(calls), 8)))
    assert sorted(i for step in steps_of(logs) for i in step) == list(range(8000 // files * files))
    assert calls.read() == 8000 // files * files
    assert hub.bytes["file"] <= 1.1 * sum(path.stat().st_size for path in (hub.root / repo).iterdir())


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_a_recipe_sent_to_the_other_ranks_spares_them_the_api(hub, repo, kind):
    write(hub.root / repo, [30] * 4, kind)
    listed = StatefulIterableDataset(load_dataset(repo, split="train", streaming=True))
    listed.state_dict()
    hub.forget()

    def run(rank):
        dist.broadcast_object_list(shared := [None if rank else listed])
        return train(StatefulDataLoader(shared[0].shuffle(), 4))

    assert sorted(i for step in steps_of(on_ranks(2, run)) for i in step) == list(range(120))
    assert set(hub.requests) == {"file", "head"}  # the resolver is asked by HEAD


def test_state_dict_on_one_rank_needs_no_other(tmp_path):
    data = recipe(write(tmp_path, [500])).shuffle().repeat(None)

    def run(rank):
        loader, store = StatefulDataLoader(data, 4), store_of(dist.group.WORLD)
        batches = iter(loader)
        take(batches, 300 if rank else 30)  # rank 1 runs far ahead, and then is stuck until rank 0 has its state
        store.set(f"at{rank}", "")
        store.wait([f"at{1 - rank}"])
        state = None if rank else saved(loader)
        dist.barrier()
        return state

    state = on_ranks(2, run)[0]
    whole = ids(StatefulDataLoader(recipe(tmp_path, lanes=16).shuffle().repeat(None), 4), 70)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardmark")
        assert ids(resumed(StatefulDataLoader(data, 4), state), 10) == whole[240:]


@pytest.mark.parametrize("how", ["rank", "group", "mesh", "whole mesh"])
def test_replicas_get_identical_batches(tmp_path, how):
    source = stream(write(tmp_path, [170, 31]))

    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        groups = {"group": mesh.get_group("dp"), "mesh": mesh["dp"], "whole mesh": mesh}
        options = {"group": groups[how]} if how in groups else {"rank": rank // 2, "world_size": 2}
        return train(StatefulDataLoader(source, 4, shuffle=True, **options))

    logs = on_ranks(4, run)
    assert steps_of([logs[0], logs[2]]) == steps_of([logs[1], logs[3]])
    assert sorted(i for step in steps_of([logs[0], logs[2]]) for i in step) == list(range(201))


def test_a_stream_split_by_node_is_split_once(tmp_path):
    source = stream(write(tmp_path, [200] * 4))
    logs = on_ranks(2, lambda rank: train(StatefulDataLoader(split_dataset_by_node(source, rank, 2), 8)))
    assert sorted(i for step in steps_of(logs) for i in step) == list(range(800))


def test_the_rank_is_read_when_iteration_starts(tmp_path):
    loader = StatefulDataLoader(stream(write(tmp_path, [64])), 4)
    loader.state_dict(), loader.peek()
    assert sorted(i for part in on_ranks(2, lambda _: ids(loader)) for i in part) == list(range(64))


@pytest.mark.parametrize("difference", ["seed", "files", "stage", "position", "endless"])
def test_ranks_that_disagree_all_say_so(tmp_path, difference):
    folders = [write(tmp_path / str(size), [size]) for size in (50, 60)]

    def run(rank):
        source = stream(folders[rank if difference == "files" else 0])
        source = source.map(dict) if rank and difference == "stage" else source
        source = source.shuffle(seed=rank).repeat(None) if difference == "endless" else source
        loader = StatefulDataLoader(source, 4, seed=rank * (difference == "seed"))
        loader.skip(rank * (difference == "position"))
        with pytest.raises(StateMismatchError, match=r"ranks disagree: (rank \d has .*, where|only) rank \d has"):
            take(loader, 1)

    on_ranks(2, run)


@pytest.mark.parametrize("steps", [0, 3], ids=["never arrives", "stops"])
def test_a_missing_rank_is_named(tmp_path, steps):
    source = stream(write(tmp_path, [2000]))

    def run(rank):
        batches = iter(StatefulDataLoader(source, 4, timeout=2 + 60 * (rank == 1)))
        if rank == 1:
            take(batches, steps)
        else:
            with pytest.raises(TimeoutError, match="waited 2 s for rank 1 to"):
                take(batches)
        dist.barrier()

    on_ranks(2, run)


def test_a_rank_that_fails_tells_the_others(tmp_path):
    source = stream(write(tmp_path, [1600])).map(lambda row: {"x": 1 / (row["id"] != 190)})

    def run(rank):
        with pytest.raises(RuntimeError, match="row 190" if rank else "needs rank 1 .* row 190.*ZeroDivisionError"):
            take(StatefulDataLoader(source, 4))

    on_ranks(2, run)


def test_two_loaders_share_the_store_and_its_use_is_bounded(tmp_path):
    source = stream(write(tmp_path, [900, 100]))

    def run(rank):
        training = StatefulDataLoader(source.filter(lambda row: row["id"] % 10).repeat(None), 2)
        batches, store, keys, trained = iter(training), store_of(dist.group.WORLD), [], []
        for _ in range(12):
            trained += ids(batches, 40)
            evaluation = StatefulDataLoader(source.filter(lambda row: row["id"] % 10 == 0), 2)
            evaluated = train(evaluation), train(evaluation, 20)
            del evaluation
            dist.barrier()
            keys.append(store.num_keys())
            dist.barrier()
        assert len(set(keys[1:])) == 1, keys
        return trained + ids(batches, 5), evaluated[0]

    results = on_ranks(2, run)
    assert sorted(i for step in steps_of([log for _, log in results]) for i in step) == list(range(0, 1000, 10))
    alone = StatefulDataLoader(
        StatefulIterableDataset(source.filter(lambda row: row["id"] % 10).repeat(None), lanes=16), 2
    )
    assert sorted(results[0][0] + results[1][0]) == sorted(ids(alone, 970))


def test_the_store_does_not_grow_within_an_epoch(tmp_path):
    source = stream(write(tmp_path, [6000])).filter(lambda row: row["id"] // 375 % 2 == 0)  # rank 1 has nothing

    def run(rank):
        return [store_of(dist.group.WORLD).num_keys() for _ in StatefulDataLoader(source, 1)]

    keys = on_ranks(2, run)[0]
    assert len(keys) == 1500
    assert max(keys) < 80


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_distributed_checkpoint_moves_between_world_sizes(tmp_path, before, after):
    source = stream(write(tmp_path / "data", [300, 90]))

    def make():
        return StatefulDataLoader(StatefulIterableDataset(source, lanes=6).shuffle(), 4)

    def first(rank):
        loader = make()
        train(loader, 17)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / "checkpoint")

    def second(rank):
        loader = make()
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "checkpoint")
        return train(loader)

    on_ranks(before, first)
    assert_continues(steps_of(on_ranks(after, second)), ids(make())[17 * before * 4 :])


def test_seek_and_skip_on_ranks(tmp_path):
    source = stream(write(tmp_path, [300, 90], group=40))

    def run(rank):
        loader = StatefulDataLoader(source, 4)
        whole = ids(loader)
        loader.set_epoch(0)
        loader.skip(37)
        assert ids(loader) == whole[37 * 4 :]

    on_ranks(2, run)


def test_lanes_without_cursors_replay_and_merged_states_seek(tmp_path):
    source, calls = stream(write(tmp_path, [8000], group=100)), Tally()
    data = StatefulIterableDataset(source, lanes=4).map(calls).repeat(None)
    ranks = [StatefulDataLoader(data, 8, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        take(loader, 300)
    expected = ids(StatefulDataLoader(data, 8), 604)[4800:]
    with pytest.warns(UserWarning, match="replayed.*merge_states"):
        assert ids(resumed(StatefulDataLoader(data, 8), saved(ranks[1])), 4) == expected
    calls.read()
    assert ids(resumed(StatefulDataLoader(data, 8), merge_states(map(saved, ranks))), 4) == expected
    assert calls.read() <= 4 * 32


def test_costly_topologies_are_named_once(tmp_path):
    data = recipe(write(tmp_path, [100]), lanes=8)
    loader = StatefulDataLoader(data.repeat(None), 4, rank=0, world_size=6)
    with pytest.warns(UserWarning, match=r"read 2.25 times over.*4 ranks with batch_size=4") as caught:
        take(loader, 2), take(loader, 2)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="Without a process group"):
        take(StatefulDataLoader(data, 4, rank=0, world_size=2))
    with pytest.warns(UserWarning, match="idle.*lanes="):
        take(StatefulDataLoader(recipe(tmp_path, lanes=1), num_workers=2))


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    return stream(write(tmp_path_factory.mktemp("data"), [90, 4, 33]))


@given(st.integers(1, 8), st.booleans(), st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=4))
@settings(max_examples=35)
@pytest.mark.filterwarnings("ignore:shardmark")
def test_any_chain_of_topologies_continues_one_sequence(lopsided, lanes, endless, legs):
    data = StatefulIterableDataset(lopsided, lanes=lanes).filter(lambda row: row["id"] % 5).shuffle(0, 9)
    data = data.repeat(None) if endless else data
    first = StatefulDataLoader(data, legs[0][1])
    most_samples = sum(map(math.prod, legs))
    state, sequence = saved(first), ids(first, math.ceil(most_samples / legs[0][1]) if endless else None)
    for number, (world_size, batch_size, steps) in enumerate(legs):
        ranks = [
            resumed(StatefulDataLoader(data, batch_size, rank=r, world_size=world_size), state)
            for r in range(world_size)
        ]
        for _, step in zip(range(steps), zip(*ranks)):
            samples = [i for batch in step for i in batch["id"].tolist()]
            expected, sequence = sequence[: world_size * batch_size], sequence[world_size * batch_size :]
            assert sorted(samples[: len(samples) - ranks[0].padding]) == sorted(expected)
        state = saved(ranks[number % world_size])
        if state["epoch"]:
            assert sequence == []
            break
