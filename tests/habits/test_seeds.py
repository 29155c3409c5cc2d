"""What steers torch's loader steers ours, and a state's seeds win."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset, concatenate_datasets, interleave_datasets
from support import ids, joined, noise, on_ranks, recipe, resumed, saved, stream, take, write
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import RandomSampler
from torch_datasets import Augmented, Counting

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def numbered(text):
    return [1] * len(text)


def unseeded(*values):
    """datasets' shuffle is told by its generator, which numpy 1 does not copy whole."""
    return pytest.param(*values, marks=pytest.mark.newest)


DATA = {
    "bare shuffle": lambda a, b: recipe(a).shuffle(buffer_size=20),
    "mix": lambda a, b: mix({"a": stream(a), "b": stream(b)}, {"a": 2, "b": 1}),
    "mix by tokens": lambda a, b: mix(
        {"a": recipe(a).tokenize(numbered), "b": recipe(b).tokenize(numbered)}, {"a": 2, "b": 1}, by="tokens"
    ).select_columns("id"),
    "datasets' shuffle": lambda a, b: stream(a).shuffle(buffer_size=20),
    "datasets' interleave": lambda a, b: interleave_datasets([stream(a), stream(b)], [0.6, 0.4]),
    "datasets' concatenation": lambda a, b: concatenate_datasets([stream(a), stream(b)]).shuffle(buffer_size=20),
    "datasets' shards": lambda a, b: Dataset.from_dict({"id": range(90)}).to_iterable_dataset(7).shuffle(buffer_size=9),
}


@pytest.fixture
def folders(tmp_path):
    return write(tmp_path / "a", [40, 9, 31, 20]), write(tmp_path / "b", [30, 25], first=100)


@pytest.mark.parametrize("name", [unseeded(name) if "datasets" in name else name for name in DATA])
def test_an_order_without_a_seed_follows_torchs_and_resumes_under_any(folders, name):
    def loader(of_torch, **options):
        torch.manual_seed(of_torch)
        return StatefulDataLoader(DATA[name](*folders), 4, **options)

    first, second, third, again = (ids(loader(seed), 18) for seed in (1, 2, 2**64 - 1, 1))
    assert first == again != second != third != first
    assert ids(loader(9, seed=1), 18) == first
    ids(running := loader(2**64 - 1), 7)
    assert ids(resumed(loader(4), saved(running)), 11) == third[28:]
    with pytest.raises(StateMismatchError, match=r"seed=18446744073709551615.*seed=5"):
        resumed(loader(4, seed=5), saved(running))


def test_a_given_seed_of_a_shuffle_or_an_interleave_steers_alone(folders):
    def orders(make):
        return {
            (torch.manual_seed(of_torch), tuple(ids(StatefulDataLoader(make(own), 4))))[1]
            for own in (0, 1)
            for of_torch in (0, 1)
        }

    assert len(orders(lambda seed: recipe(folders[0]).shuffle(seed))) == 2
    assert len(orders(lambda seed: stream(folders[0]).shuffle(seed))) == 2
    assert len(orders(lambda seed: interleave_datasets(list(map(stream, folders)), [0.6, 0.4], seed))) == 2


@pytest.mark.parametrize("seed", [1, 2, 42])
def test_a_mixture_keeps_its_weights_in_any_stretch_under_any_seed(folders, seed):
    mixed = mix({"a": stream(folders[0]), "b": stream(folders[1])}, {"a": 0.63, "b": 0.37})
    is_a = np.array(ids(StatefulDataLoader(mixed, 16, seed=seed), 120)) < 100
    assert np.abs(np.convolve(is_a, np.ones(400) / 400, "valid") - 0.63).max() < 0.02


def test_the_loader_draws_nothing_and_what_a_model_draws_changes_nothing():
    torch.manual_seed(3)
    before = torch.get_rng_state()
    first = take(StatefulDataLoader(Augmented(), 4, True))
    assert torch.equal(before, torch.get_rng_state())
    torch.nn.Linear(30, 30)
    assert take(StatefulDataLoader(Augmented(), 4, True)) == first


@pytest.mark.parametrize("below", ["shuffle", "random filter", "mix"])
def test_no_loaders_seed_moves_a_holdout(folders, below):
    def build():
        data = recipe(folders[0])
        mixed = mix({"a": data, "b": stream(folders[1])}, {"a": 1, "b": 1}, max_passes={"a": 1, "b": 1})
        return {"shuffle": data.shuffle(), "mix": mixed}.get(below) or data.filter(lambda _: random.random() < 0.7)

    held_out, rest = (
        ids(StatefulDataLoader(build().take(30), 4, seed=1)),
        ids(StatefulDataLoader(build().skip(30), 4, seed=2)),
    )
    assert len(held_out) == 30 < len(rest) and not set(held_out) & set(rest)


def test_datasets_own_holdout_after_an_unseeded_shuffle_is_kept(folders):
    shuffled = stream(folders[0]).shuffle(buffer_size=20)
    held_out = [row["id"] for row in shuffled.take(30)]
    assert sorted(held_out + ids(StatefulDataLoader(shuffled.skip(30), 4))) == list(range(100))


@pytest.mark.parametrize(
    "make", [torch.Generator().manual_seed, np.random.default_rng, np.random.RandomState, random.Random]
)
def test_a_samplers_generator_steers_the_order_and_nothing_else(make):
    class Shuffler(torch.utils.data.Sampler):
        def __init__(self, seed):
            self.generator = make(seed)

        def __iter__(self):
            is_torchs = isinstance(self.generator, torch.Generator)
            keys = [
                torch.rand((), generator=self.generator) if is_torchs else self.generator.random() for _ in range(22)
            ]
            return iter(np.argsort(keys).tolist())

    def loader(seed):
        return StatefulDataLoader(Augmented(), 22, sampler=Shuffler(seed))

    first, second, again = (take(loader(seed))[0] for seed in (1, 2, 1))
    assert first == again and first["id"] != second["id"] and first["noise"] == second["noise"]
    state, second_epoch = (take(running := loader(1)), saved(running))[1], take(running)
    assert take(resumed(loader(7), state)) == second_epoch


def seed_worker(worker):
    """The one of torch's notes on reproducibility hands the worker's own seed on."""
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("kind", ["map-style", "stream"])
def test_a_seed_from_worker_init_fn_steers_functions_on_any_workers(folders, kind):
    data = Augmented(100) if kind == "map-style" else StatefulIterableDataset(stream(folders[0]).map(noise), lanes=4)

    def loader(init, workers=2):
        return StatefulDataLoader(data, 10, True, num_workers=workers, worker_init_fn=init)

    first, second, plain = (
        take(loader(random.seed)),
        take(loader(lambda worker: random.seed(worker + 5))),
        take(loader(None, 0)),
    )
    assert ids(first) == ids(second) == ids(plain) and first != second != plain != first
    assert take(loader(random.seed, 3)) == first
    assert take([loader(random.seed).peek()]) == first[:1]
    assert take(loader(seed_worker)) == plain
    take(running := loader(random.seed), 4)
    assert take(resumed(loader(None, 0), saved(running))) == first[4:]


@pytest.mark.parametrize("kind", ["map-style", "stream", "iterable"])
def test_ranks_take_the_first_ranks_seed_also_through_a_state_from_before_the_loop(folders, kind):
    def loader(**options):
        data = {
            "map-style": Augmented(100),
            "stream": recipe(folders[0]).shuffle(),
            "iterable": Counting(100, shuffle="global"),
        }
        return StatefulDataLoader(data[kind], 5, kind == "map-style", **options)

    def run(rank):
        torch.manual_seed(7 + 11 * rank)
        running, states = loader(), [None, None]
        dist.all_gather_object(states, saved(running))
        peeked, batches = take([running.peek()]), take(running)
        assert batches == take(loader(seed=7)) != take(loader(seed=18))
        assert peeked == batches[:1]
        assert take(resumed(loader(), states[1])) == batches
        torch.manual_seed(1)
        assert take(resumed(loader(), states[0])) == batches
        return ids(batches)

    assert sorted(joined(on_ranks(2, run))) == list(range(100))


def test_several_ranks_without_a_group_use_seed_0_and_no_samplers_generator():
    def order(seed=None, **options):
        return ids(StatefulDataLoader(Augmented(), 4, seed=seed, rank=1, world_size=2, sharded=False, **options))

    torch.manual_seed(4)
    assert order(shuffle=True) == order(0, shuffle=True) != order(4, shuffle=True)
    with pytest.warns(UserWarning, match=r"generator .* is not used.*Pass seed="):
        assert order(sampler=RandomSampler(range(22), generator=torch.Generator().manual_seed(5))) == order(
            shuffle=True
        )


@pytest.mark.parametrize("names", [("dp", "tp"), ("pp", "tp")])
def test_replicas_that_are_seeded_differently_get_the_same_batches(names):
    def run(rank):
        mesh, orders = init_device_mesh("cpu", (2, 2), mesh_dim_names=names), []
        for seed, group in ((1, mesh), (2, mesh["dp"] if "dp" in names else mesh)):
            torch.manual_seed(seed + 10 * rank)
            orders.append(ids(StatefulDataLoader(Augmented(24), 4, True, group=group)))
        return orders

    for seed, orders in enumerate(zip(*on_ranks(4, run)), 1):
        expected = np.reshape(ids(StatefulDataLoader(Augmented(24), 4, True, seed=seed)), (-1, 2, 4))
        by_data_rank = [expected[:, rank].ravel().tolist() for rank in (0, 0, 1, 1)]
        assert list(orders) == (by_data_rank if "dp" in names else [expected.ravel().tolist()] * 4)
