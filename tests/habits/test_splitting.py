"""Data that the program has split already, and copies that are dropped only while they are seen to be copies."""

import multiprocessing
import os
import random
from collections import Counter
from itertools import cycle, islice

import numpy as np
import pytest
import torch.distributed as dist
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node
from support import ids, joined, noise, on_ranks, recipe, resumed, saved, stream, take, write
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data as torch_data
from torch_datasets import Augmented, Counting

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


class Rows(torch_data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"id": number} | noise(number) for number in self.numbers())


class Computed(torch_data.Dataset):
    """It holds no table of its items."""

    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.item(index)


def gathered(state):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    return states


TABLE = Dataset.from_dict({"id": range(100)})
PARTS = {
    "by node": lambda rank: split_dataset_by_node(TABLE, rank, 2),
    "shard": lambda rank: TABLE.shard(2, rank, contiguous=False),
    "slice": lambda rank: TABLE.to_list()[rank::2],
    "subset": lambda rank: torch_data.Subset(Augmented(100), range(rank, 100, 2)),
    "computed": lambda rank: Computed(lambda index: {"id": 2 * index + rank} | noise(index)),
}


def test_map_style_parts_are_found_and_delivered_whole():
    def run(rank):
        found = {}
        for name, part in PARTS.items():
            with pytest.warns(UserWarning, match=r"different datasets.*sharded=True"):
                found[name] = take(loader := StatefulDataLoader(part(rank), 8, True))
            assert len(loader) == len(found[name]) == 7
        return found

    first, second = on_ranks(2, run)
    for name in PARTS:
        assert sorted(ids(first[name] + second[name])) == list(range(100)), name
    assert not set(first["computed"][0]["noise"]) & set(second["computed"][0]["noise"])


def test_a_sampler_that_gives_each_rank_its_part_is_not_split_again():
    def run(rank):
        own = list(range(rank, 48, 2))
        samplers = [
            {"sampler": own},
            {"sampler": torch_data.SubsetRandomSampler(own)},
            {"batch_sampler": [own[:9], own[9:]]},
        ]
        shared = {"sampler": torch_data.SubsetRandomSampler(range(48))}
        return [ids(StatefulDataLoader(Augmented(48), **each)) for each in (*samplers, shared)]

    for first, second in zip(*on_ranks(2, run)):
        assert sorted(first + second) == list(range(48))


def test_map_style_copies_are_split_and_a_doubt_raises():
    class Listed(Augmented):
        def __init__(self, extra):
            super().__init__(50)
            self.files, self.extra = [f"/mnt/{dist.get_rank()}/{number}.jpg" for number in range(50)], extra

        def __getitem__(self, index):
            return {"id": index, "extra": self.extra()}

    def run(rank):
        for doubtful in (Computed(lambda index: random.SystemRandom().random()), Listed(lambda: rank)):
            with pytest.raises(ValueError, match=r"cannot tell.*sharded=True.*sharded=False"):
                take(StatefulDataLoader(doubtful, 5))
        copies = [(Augmented(50), None), (Listed(random.SystemRandom().random), None), (Listed(lambda: rank), False)]
        return [ids(StatefulDataLoader(data, 5, True, sharded=sharded)) for data, sharded in copies]

    for first, second in zip(*on_ranks(2, run)):
        assert sorted(first + second) == list(range(50))


def generate(first, step=1, stop=100):
    return ({"id": number} for number in range(first, stop, step))


def split_streams(folder):
    """Each gives a rank its half."""
    source = stream(folder)

    def halved(batch):
        return {"id": batch["id"][dist.get_rank() :: 2]}

    def marked(row):
        return {"mine": row["id"] % 2 == dist.get_rank()}

    return {
        "filter": lambda rank: source.filter(lambda row: row["id"] % 2 == rank),
        "halves": lambda rank: StatefulIterableDataset(source).shuffle().filter(lambda row: row["id"] // 50 == rank),
        "a marked column": lambda rank: source.map(marked).filter(lambda row: row["mine"]),
        "batched map": lambda rank: source.map(halved, batched=True, batch_size=2, remove_columns=["text"]),
        "generator": lambda rank: IterableDataset.from_generator(generate, gen_kwargs={"first": rank, "step": 2}),
        "files": lambda rank: source.shard(2, rank),
    }


def test_a_stream_that_each_rank_has_split_is_refused_or_delivered_whole(tmp_path):
    streams = split_streams(write(tmp_path, [38, 12, 6, 44]))

    def run(rank):
        for part in streams.values():
            with pytest.raises((ValueError, StateMismatchError), match="sharded=True"):
                take(StatefulDataLoader(part(rank), 8))
        return [ids(StatefulDataLoader(part(rank), 8, sharded=True)) for part in streams.values()]

    for name, first, second in zip(streams, *on_ranks(2, run)):
        assert sorted(first + second) == list(range(100)), name


def test_a_split_shows_behind_other_filters_and_in_a_rare_source(tmp_path):
    large, rare = recipe(write(tmp_path / "a", [900, 30], group=100)), recipe(write(tmp_path / "b", [40]))

    def run(rank):
        def is_mine(row):
            return row["id"] % 2 == rank

        late = large.filter(lambda row: row["id"] > 800).filter(is_mine)
        mixed = mix({"a": large, "b": rare.filter(is_mine)}, {"a": 999, "b": 1})
        for data in (late, mixed, large.repeat(None).filter(lambda row: row["id"] // 500 == rank)):
            with pytest.raises(ValueError, match="other rows on each rank"):
                take(StatefulDataLoader(data, 8), 2)
        harmless = large.map(lambda row: {"by": rank}, batched=False).filter(lambda row: random.random() < 2)
        return ids(StatefulDataLoader(harmless, 5))

    assert sorted(joined(on_ranks(2, run))) == list(range(930))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["map-style", "stream", "iterable"])
def test_a_short_part_begins_again_and_any_state_resumes(tmp_path, kind, workers):
    numbers = [range(43), range(43, 53)]
    folders = [write(tmp_path / str(rank), [len(own)], first=own[0]) for rank, own in enumerate(numbers)]

    def make(rank):
        if kind == "iterable":
            data = Rows(lambda: numbers[rank][torch_data.get_worker_info().id :: 2] if workers else numbers[rank])
        else:
            data = (
                recipe(folders[rank]).map(noise)
                if kind == "stream"
                else torch_data.Subset(Augmented(53), numbers[rank])
            )
        return StatefulDataLoader(data, 4, kind != "iterable", num_workers=workers, sharded=True)

    def run(rank):
        loader, whole, states = make(rank), [], []
        for batch in loader:
            whole += take([batch])
            states.append(gathered(saved(loader)))
        second_epoch = take(loader)
        for cut, saver in ((2, 1), (3, 0), (8, 0), (8, 1)):
            again = resumed(make(rank), states[cut - 1][saver])
            assert take(again) == whole[cut:]
        assert take(again) == second_epoch != whole
        return whole, states[1][0]

    (long, state), (short, _) = on_ranks(2, run)
    assert sorted(ids(long) + ids(short[:3])) == list(range(53))
    assert short == list(islice(cycle(short[:3]), 11))
    with pytest.raises(StateMismatchError, match=r"own part|world_size=2"):
        resumed(make(0), state)


def test_an_endless_part_resumes_from_another_ranks_state(tmp_path):
    source = recipe(write(tmp_path, [38, 12]))

    def run(rank):
        def make():
            return StatefulDataLoader(
                source.filter(lambda row: row["id"] % 2 == rank).shuffle().repeat(None), 5, sharded=True
            )

        whole, first = ids(make(), 12), make()
        take(first, 7)
        assert ids(resumed(make(), gathered(saved(first))[0]), 5) == whole[35:]
        return set(whole)

    assert on_ranks(2, run) == [set(range(0, 50, 2)), set(range(1, 50, 2))]


def test_a_state_of_data_that_was_split_twice_starts_its_epoch_again():
    def run(rank):
        take(twice := StatefulDataLoader(PARTS["slice"](rank), 5, sharded=False), 2)
        with pytest.raises(ValueError, match="different datasets"):
            take(resumed(StatefulDataLoader(PARTS["slice"](rank), 5), saved(twice)))
        with pytest.warns(UserWarning, match="starts again, and its first 20 samples come twice"):
            return ids(resumed(StatefulDataLoader(PARTS["slice"](rank), 5, sharded=True), saved(twice)))

    assert sorted(joined(on_ranks(2, run))) == list(range(100))


def test_ranks_whose_iterables_only_begin_alike_raise_before_they_leave_out_a_row():
    def run(rank):
        data, got = Rows(lambda: [*range(16), *range(16 + rank, 80, 2)]), []
        with pytest.raises(ValueError, match=r"differs at step 2.*sharded=True"):
            for batch in StatefulDataLoader(data, 4):
                got += batch["id"].tolist()
        with pytest.raises(ValueError, match="differs at step 3"):  # one rank has more
            take(StatefulDataLoader(Rows(lambda: range(24 + 9 * rank)), 4))
        return got, ids(StatefulDataLoader(data, 4, sharded=True))

    (first, all_first), (second, all_second) = on_ranks(2, run)
    assert sorted(first + second) == list(range(16))
    assert set(all_first + all_second) == set(range(80))


@pytest.mark.parametrize(("sharded", "alike"), [(None, 4), (True, 1)])
def test_an_iterable_that_shuffles_and_splits_covers_the_data_with_other_random_numbers(sharded, alike):
    first, second = on_ranks(2, lambda _: take(StatefulDataLoader(Counting(200, "rank", "global"), 4, sharded=sharded)))
    assert sorted(ids(first + second)) == list(range(200))
    assert len({value for batch in first + second for value in batch["noise"]}) == 200 - alike


def test_ranks_without_a_group_are_asked(tmp_path):
    with pytest.raises(ValueError, match=r"cannot compare.*sharded=True"):
        take(StatefulDataLoader(Counting(20), 4, rank=0, world_size=2))
    assert ids(StatefulDataLoader(Counting(16), 4, rank=1, world_size=2, sharded=False)) == [4, 5, 6, 7, 12, 13, 14, 15]
    for data in (Augmented(20), recipe(write(tmp_path, [20])).filter(bool)):
        with pytest.warns(UserWarning, match=r"Without a process group.*sharded=True"):
            assert len(ids(StatefulDataLoader(data, 5, rank=0, world_size=2))) == 10
        assert len(ids(StatefulDataLoader(data, 5, rank=0, world_size=2, sharded=True))) == 20


def worker_number():
    """Without asking torch."""
    return int(os.environ["WORKER"])


def name_worker(number):
    os.environ["WORKER"] = str(number)


@pytest.mark.parametrize("header", [0, 4, 10])
def test_workers_that_begin_alike_are_delivered_from_where_they_differ(header):
    def make():
        data = Rows(lambda: [*range(header), *range(header + worker_number(), 61, 3)])
        return StatefulDataLoader(data, 4, num_workers=3, worker_init_fn=name_worker, pin_memory=False)

    counts = Counter(ids(make()))
    assert set(counts) == set(range(61))
    assert [number for number, count in counts.items() if count > 1] == list(range(header // 4 * 4, header))
    assert_resumes(make, cuts=[1, 2, 3, 9])
    take(loader := make()), loader.skip(4)
    assert set(ids(make(), 4) + ids(loader)) <= set(ids(loader)) == set(range(61))


def test_workers_that_share_a_queue_lose_nothing():
    queue = multiprocessing.get_context("fork").SimpleQueue()
    for number in [*range(45), None, None]:
        queue.put(number)
    loader = StatefulDataLoader(Rows(lambda: iter(queue.get, None)), 4, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids(loader)) == list(range(45))


def shuffled_from(start):
    return (
        {"id": number} for number in [*range(start), *np.random.default_rng().permutation(range(start, 400)).tolist()]
    )


@pytest.mark.parametrize("start", [0, 200])
def test_workers_notice_a_generator_that_gives_each_other_rows(start):
    data = IterableDataset.from_generator(shuffled_from, gen_kwargs={"start": start})
    with pytest.raises(DataError, match="other rows in each worker"):
        take(StatefulDataLoader(data, 8, num_workers=2))
    assert sorted(ids(StatefulDataLoader(data, 8, num_workers=1))) == list(range(400))


@pytest.mark.parametrize("workers", [2, 4])
def test_a_generator_that_reads_a_stream_gets_all_of_it_in_any_worker(tmp_path, workers):
    inner = stream(write(tmp_path, [14, 3, 11, 12]))
    data = IterableDataset.from_generator(lambda: (row for row in inner))
    assert sorted(ids(StatefulDataLoader(data, 4, num_workers=workers))) == list(range(40))


def test_the_names_of_a_mesh():
    def run(rank):
        def order(*names):
            return ids(
                StatefulDataLoader(Augmented(24), 3, group=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
            )

        with pytest.raises(ValueError, match="dimension 'expert'"):
            order("dp", "expert")
        return order("ddp", "fsdp"), order("replicate", "shard"), order("replicate", "cp")

    *of_four, of_two = zip(*on_ranks(4, run))
    assert all(sorted(joined(orders)) == list(range(24)) for orders in of_four)
    assert of_two[0] == of_two[1] and sorted(of_two[0] + of_two[2]) == list(range(24))
