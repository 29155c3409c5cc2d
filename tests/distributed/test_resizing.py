"""A job that resumes on other ranks or with another batch size reads and maps each row about once."""

import multiprocessing
import warnings

import pytest
import torch
import torch.distributed as dist
from datasets import load_dataset
from support import Tally, ids, on_ranks, plain, prose, recipe, resumed, saved, stream, take, write
from torch_datasets import Augmented, Counting

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, merge_states
from shardmark.compat import store_of

CUT = 40


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return stream(write(tmp_path_factory.mktemp("data"), [21_000, 900, 14_000], group=130))


def checkpoint(data, world_size, batch_size, samples=40_000):
    """The state of so many ranks after some steps, and the sequence that follows it."""
    whole = StatefulDataLoader(data, batch_size, rank=0, world_size=world_size)
    start = saved(whole)
    alone = resumed(StatefulDataLoader(data, batch_size * world_size), start)
    take(batches := iter(alone), CUT)
    return saved(alone), ids(batches, samples // (batch_size * world_size))


def assert_continues(logs, sequence):
    assert len({len(log) for log in logs}) == 1
    for step in zip(*logs):
        samples = [number for batch, _ in step for number in batch]
        real = samples[: len(samples) - step[0][1]]
        assert sorted(real) == sorted(sequence[: len(real)])
        sequence = sequence[len(real) :]
    return sequence


@pytest.mark.parametrize(
    ("ranks", "batch_size", "new_ranks", "new_batch_size", "endless", "workers"),
    [  # Five kinds of change, among which all four pairs of the last two settings come up.
        (4, 8, 3, 8, False, 0),
        (8, 8, 7, 8, True, 0),
        (4, 8, 4, 12, True, 1),
        (4, 8, 4, 4, True, 0),
        (2, 8, 5, 3, False, 1),
    ],
)
def test_each_row_is_mapped_once(source, ranks, batch_size, new_ranks, new_batch_size, endless, workers):
    calls = Tally()
    data = StatefulIterableDataset(source).shuffle(0, 50).map(calls)
    # With ballast, or a worker would buffer more samples than the run is long.
    data = data.map(lambda row: {"ballast": bytes(8000 * workers)})
    data = data.repeat(None) if endless else data
    state, sequence = checkpoint(data, ranks, batch_size)
    steps = 12_000 // (new_ranks * new_batch_size) if endless else None

    def collate(rows):
        return [row["id"] for row in rows], [row["ballast"] for row in rows]

    def run(rank):
        warnings.filterwarnings("error", "shardmark")
        loader = resumed(StatefulDataLoader(data, new_batch_size, num_workers=workers, collate_fn=collate), state)
        first = loader.peek()[0] if endless else None
        log = [(batch, loader.padding) for _, (batch, _) in zip(range(steps or 10**9), loader)]
        assert first in (None, log[0][0])
        return log

    calls.read()
    left = assert_continues(on_ranks(new_ranks, run), sequence)
    delivered = len(sequence) - len(left)
    assert delivered >= (11_900 if endless else 29_900) and (endless or not left)
    print(f"{(mapped := calls.read()) / delivered:.3f} calls a sample")
    assert mapped <= 1.15 * delivered


@pytest.mark.parametrize(("ranks", "new_ranks"), [(4, 3), (8, 7)])
def test_without_a_group_only_the_last_lanes_are_shared(source, ranks, new_ranks):
    calls = Tally()
    data = StatefulIterableDataset(source).shuffle(0, 50).map(calls).repeat(None)
    state, sequence = checkpoint(data, ranks, 8, samples=500 * 8 * new_ranks + 800)
    calls.read()
    loaders = [
        resumed(StatefulDataLoader(data, 8, rank=rank, world_size=new_ranks), state) for rank in range(new_ranks)
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardmark")
        logs = [[(batch["id"], 0) for batch in take(loader, 500)] for loader in loaders]
    left = assert_continues(logs, sequence)
    assert calls.read() <= 1.25 * 500 * 8 * new_ranks
    assert ids(resumed(StatefulDataLoader(data, 8), merge_states(map(saved, loaders))), 90) == left[:720]


@pytest.mark.parametrize(("ranks", "new_ranks", "batch_size"), [(1024, 1016, 8), (4, 4, 12), (4, 4, 4)])
def test_without_a_group_a_costly_change_warns(source, ranks, new_ranks, batch_size):
    data = StatefulIterableDataset(source).repeat(None)
    state = saved(StatefulDataLoader(data, 8, rank=0, world_size=ranks))
    with pytest.warns(UserWarning, match=r"read \d\.?\d* times over.*init_process_group"):
        take(resumed(StatefulDataLoader(data, batch_size, rank=1, world_size=new_ranks), state), 1)


@pytest.mark.parametrize(("new_ranks", "batch_size"), [(3, 8), (4, 4)])
def test_each_byte_is_fetched_once_and_no_sample_passes_the_store(hub, repo, new_ranks, batch_size):
    write(hub.root / repo, [2560] * 8, group=32, make=lambda i: prose(i, 3000))
    data = StatefulIterableDataset(load_dataset(repo, split="train", streaming=True)).shuffle(0, 20)
    state = saved(first := StatefulDataLoader(data, 8, rank=0, world_size=4))
    first.explain()
    hub.forget()

    def run(rank):
        store, most = store_of(dist.group.WORLD), 0
        loader = resumed(StatefulDataLoader(data, batch_size), state)
        for step, _ in enumerate(loader):
            if step % 100 == 50:
                keys = [key for key in store.list_keys() if key.startswith("shardmark") and "/older/" not in key]
                most = max(most, *(len(store.compare_set(key, "?", "?")) for key in keys))
        return most

    assert max(on_ranks(new_ranks, run)) < 4 * 3000 / 2  # under half of the smallest batch
    assert hub.bytes["file"] <= 1.15 * sum(path.stat().st_size for path in (hub.root / repo).iterdir())


def test_a_rank_that_does_not_hand_over_is_named(source):
    data = StatefulIterableDataset(source, lanes=1).repeat(None)

    def run(rank):
        batches = iter(StatefulDataLoader(data, 4, timeout=2 + 60 * (rank == 0)))
        take(batches, 3)
        if rank:
            with pytest.raises(TimeoutError, match="waited 2 s for rank 0 to hand over"):
                take(batches, 9)
        dist.barrier()

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("kind", "in_step"),
    [
        ("finite", True),
        ("endless", False),
        ("resized", True),
        ("in workers", False),
        *((kind, in_step) for kind in ("map-style", "foreign") for in_step in (True, False)),
    ],
)
def test_one_rank_tries_again_while_the_others_go_on(tmp_path, kind, in_step):
    """With ``in_step`` the others wait in an all-reduce, and otherwise in their loaders."""
    failures_left, lock = multiprocessing.RawValue("i", 0), multiprocessing.get_context("fork").Lock()
    folder = write(tmp_path, [700, 30, 410])

    def flaky(row):
        number = row if isinstance(row, int) else row["id"]
        if number % 97 == 50 and failures_left.value and (kind != "foreign" or dist.get_rank() == 1):
            with lock:  # held only to fail, since a worker that is stopped meanwhile would keep it
                if failures_left.value:
                    failures_left.value -= 1
                    raise DataError("not now")
        return row

    class Foreign(Counting):
        def __iter__(self):
            return map(flaky, super().__iter__())

    def make():
        if kind in ("map-style", "foreign"):
            data = Augmented(1140, flaky) if kind == "map-style" else Foreign(1140, "rank")
            return StatefulDataLoader(data, 4, sharded=True, timeout=20)
        data = recipe(folder, lanes=7 if kind == "resized" else None).shuffle(0, 20).map(flaky)
        data = data.repeat(None) if kind in ("endless", "resized") else data
        return StatefulDataLoader(data, 4, num_workers=kind == "in workers", timeout=20)

    def run(rank):
        warnings.simplefilter("ignore")
        loader, got, retries = make(), [], 0
        while True:
            try:
                for batch in loader:
                    got.append(plain(batch["id"]))
                    dist.all_reduce(torch.ones(1)) if in_step else None
                    if len(got) == 150:
                        break
                return got, retries
            except DataError:
                retries += 1

    clean = on_ranks(3, run)
    failures_left.value = 5
    retried = on_ranks(3, run)
    assert [got for got, _ in retried] == [got for got, _ in clean]
    assert sum(retries for _, retries in retried) >= 3


def test_ranks_that_all_raise_and_all_try_again_lose_nothing(tmp_path):
    """Rank 1 is slow to try again, so that the others give up on it first."""
    has_failed = multiprocessing.get_context("fork").Value("i", 1)

    def flaky(row):
        if dist.get_rank() == 1 and row["id"] % 100 == 77 and not has_failed.value:
            has_failed.value = 1
            raise OSError("not now")
        return row

    data = recipe(write(tmp_path, [1500, 300]), lanes=5).map(flaky)

    def run(rank):
        loader, got = StatefulDataLoader(data, 4, timeout=30), []
        try:
            got.extend(plain(batch["id"]) for batch in loader)
            return got, None
        except RuntimeError as error:
            dist.barrier()
            return got + [plain(batch["id"]) for batch in loader], type(error)

    clean = on_ranks(3, run)
    has_failed.value = 0
    assert on_ranks(3, run) == [(got, kind) for (got, _), kind in zip(clean, (RuntimeError, DataError, RuntimeError))]
