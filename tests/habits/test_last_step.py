"""The last step is shared out in short batches, and a rank collates what it delivers."""

import pytest
import torch.distributed as dist
from support import on_ranks, recipe, take, write
from torch.utils.data import Sampler
from torch_datasets import Augmented, Counting

from shardmark import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def marked(samples):
    """As a collator that moves its batch to its rank's GPU. It also takes its samples apart."""
    return {"id": [sample.pop("id") for sample in samples], "by": dist.get_rank()}


@pytest.mark.parametrize(("world_size", "workers"), [(2, 0), (2, 2), (3, 1)])
def test_under_one_sample_a_rank_is_repeated(tmp_path, world_size, workers):
    step = 32 * world_size
    sizes = [step + 1, step + 40, 2 * step - 1, 1]  # one sample; a whole run and more; all but one; under the ranks
    makers = [
        Augmented,
        Counting,
        lambda rows: recipe(tmp_path / str(rows), lanes=1),
        lambda rows: recipe(tmp_path / str(rows)),
    ]
    for rows in sizes:
        write(tmp_path / str(rows), [rows - rows // 3, rows // 3])

    def run(rank):
        loaders = (
            StatefulDataLoader(make(rows), 32, num_workers=workers, collate_fn=marked)
            for rows in sizes
            for make in makers
        )
        return [(take(loader), loader.padding) for loader in loaders]

    for number, ranks in enumerate(zip(*on_ranks(world_size, run))):
        rows, steps = sizes[number // len(makers)], list(zip(*(batches for batches, _ in ranks), strict=True))
        delivered = [each for batches in steps for batch in batches for each in batch["id"]]
        assert sorted(delivered[:rows]) == list(range(rows))
        assert {padding for _, padding in ranks} == {len(delivered) - rows} == {-rows % world_size}
        assert all(len({len(batch["id"]) for batch in batches}) == 1 for batches in steps)
        assert all(batch["by"] == rank for batches in steps for rank, batch in enumerate(batches))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_collates_the_runs_that_another_has_read(tmp_path, workers):
    data = recipe(write(tmp_path, [70, 50]), lanes=3).repeat(None)
    ranks = on_ranks(2, lambda _: take(StatefulDataLoader(data, 4, num_workers=workers, collate_fn=marked), 15))
    assert [{batch["by"] for batch in batches} for batches in ranks] == [{0}, {1}]
    assert sorted(each for batches in ranks for batch in batches for each in batch["id"]) == list(range(120))


@pytest.mark.parametrize(("last", "repeats"), [([7], 0), ([6, 2], 0), ([1, 1], 1)])
def test_the_last_batches_of_a_batch_sampler_are_cut_and_not_joined(last, repeats):
    sizes = [2, 5, 3, *last]
    batches = [list(range(sum(sizes[:number]), sum(sizes[: number + 1]))) for number in range(len(sizes))]

    class Batches(Sampler):
        def __iter__(self):
            return iter(batches)

    options = {"batch_sampler": Batches(), "world_size": 3, "sharded": False}
    ranks = [take(StatefulDataLoader(range(30), rank=rank, **options)) for rank in range(3)]
    assert [own[0] for own in ranks] == batches[:3]
    assert [index for own in ranks for index in own[1]] == [*range(10, sum(sizes)), *[10] * repeats]
    assert all(any(set(own[1]) <= set(batch) for batch in batches) for own in ranks)
