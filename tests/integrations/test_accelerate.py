"""accelerator.prepare, on one process and on two."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from datasets.distributed import split_dataset_by_node
from support import ids, noise, on_ranks, plain, recipe, stream, take, write
from torch_datasets import FORMS, form
from transformers import AutoTokenizer, DataCollatorForLanguageModeling
from typer.testing import CliRunner

from shardmark import StatefulDataLoader
from shardmark.cli import app
from shardmark.integrations.accelerate import data_rank


@pytest.mark.parametrize("world_size", [1, 2])
def test_save_state_resumes_random_masks_on_every_rank(tmp_path, tokenizer_folder, world_size):
    bert = AutoTokenizer.from_pretrained(tokenizer_folder("google-bert/bert-base-uncased"))
    source = stream(write(tmp_path / "data", [500, 230])).map(lambda row: bert(row["text"]), remove_columns="text")

    def start():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
        options = {"drop_last": True, "num_workers": 4, "prefetch_factor": 10, "pin_memory": True}
        loader = StatefulDataLoader(source, batch_size=12, collate_fn=DataCollatorForLanguageModeling(bert), **options)
        return accelerator, accelerator.prepare(loader)

    def first(rank):
        (accelerator, loader), batches = start(), []
        for batch in loader:
            batches.append(plain(batch))
            if len(batches) == 13:
                accelerator.save_state(tmp_path / "checkpoint")
        return batches

    def second(rank):
        accelerator, loader = start()
        accelerator.load_state(tmp_path / "checkpoint")
        return take(loader)

    whole = on_ranks(world_size, first)
    assert on_ranks(world_size, second) == [batches[13:] for batches in whole]
    assert any(bert.mask_token_id in row for row in whole[0][20]["input_ids"])
    inspected = CliRunner().invoke(app, ["inspect", str(tmp_path / "checkpoint"), "--json"])
    if torch.__version__ < "2.6":
        assert inspected.exit_code and "can run code when it is loaded" in inspected.output
        return
    report = json.loads(inspected.stdout)
    assert (report["step"], report["samples"]) == (13, 13 * 12 * world_size)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_load_state_on_another_number_of_processes(tmp_path, before, after):
    data = recipe(write(tmp_path / "data", [300, 41]), lanes=6).shuffle()

    def run(rank, resume):
        accelerator = Accelerator()
        loader = accelerator.prepare(StatefulDataLoader(data, 4))
        if resume:
            accelerator.load_state(tmp_path / "checkpoint")
            assert loader.epoch == 1
            return [i for batch in loader for i in accelerator.gather_for_metrics(batch["id"]).tolist()]
        take(loader), take(loader, 9)
        accelerator.save_state(tmp_path / f"own-{rank}")
        accelerator.save_state(tmp_path / "checkpoint")
        return (tmp_path / f"own-{rank}" / "dl_state_dict.bin").exists()

    assert on_ranks(before, lambda rank: run(rank, False)) == [True, False][:before]  # one writer, so no torn file
    alone = StatefulDataLoader(data, 4)
    alone.set_epoch(1)
    assert sorted(on_ranks(after, lambda rank: run(rank, True))[0]) == sorted(ids(alone)[36 * before :])


@pytest.mark.parametrize("name", [*FORMS[:5], "stream"])
def test_gather_for_metrics_gives_each_index_once(tmp_path, name):
    source = stream(write(tmp_path, [22])).map(noise)

    def run(rank):
        accelerator = Accelerator()
        loader = StatefulDataLoader(source, 4, True, num_workers=4) if name == "stream" else form(name, num_workers=4)
        batches = [(b, accelerator.gather_for_metrics(b["id"])) for b in accelerator.prepare(loader)]
        return [i for _, all_ids in batches for i in all_ids.tolist()], [
            n for b, _ in batches[:-1] for n in b["noise"].tolist()
        ]

    (gathered, first), (again, second) = on_ranks(2, run)
    assert gathered == again != sorted(gathered) == list(range(22))
    assert len({*first, *second}) == 16


def test_accumulate_syncs_at_the_end_of_the_epoch(tmp_path):
    source = stream(write(tmp_path, [50]))

    def run(rank):
        accelerator = Accelerator(gradient_accumulation_steps=3)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), StatefulDataLoader(source, 4))
        synced = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"].float()[:, None]).sum())
                synced.append(accelerator.sync_gradients)
        assert data_rank(accelerator) == {"rank": rank, "world_size": 2}
        return synced

    assert on_ranks(2, run) == [[False, False, True, False, False, True, True]] * 2


def test_batches_are_moved_to_the_device():
    def run(rank):
        accelerator = Accelerator()
        accelerator.state.device = torch.device("meta")
        placed = accelerator.prepare(StatefulDataLoader(range(4), 2))
        left = accelerator.prepare(StatefulDataLoader(range(4), 2), device_placement=[False])
        with pytest.raises(ValueError, match="split_batches"):
            Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True)).prepare(
                StatefulDataLoader(range(4), 2)
            )
        return [next(iter(loader)).device.type for loader in (placed, left)]

    assert on_ranks(1, run) == [["meta", "cpu"]]


def test_a_stream_split_by_node_keeps_all_its_rows(tmp_path):
    source = stream(write(tmp_path, [200] * 4))
    parts = on_ranks(
        2, lambda r: ids(Accelerator().prepare(StatefulDataLoader(split_dataset_by_node(source, r, 2), 8)))
    )
    assert sorted(parts[0] + parts[1]) == list(range(800))


IMPORT = """
import sys, torch, datasets, fsspec
import shardmark, shardmark.testing
assert not {"accelerate", "transformers", "lightning", "trl", "fastokens"} & set(sys.modules)
for name in [name for name in sys.modules if name.startswith("shardmark")]:
    del sys.modules[name]

import accelerate.data_loader, torch.utils.data as data

def snapshot():
    modules = [data, data.sampler, data.dataloader, accelerate.data_loader, datasets.iterable_dataset]
    owners = modules + [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    torch.manual_seed(0)
    samplers = data.RandomSampler(range(9)), accelerate.data_loader.SeedableRandomSampler(range(9), data_seed=1)
    return [dict(vars(owner)) for owner in owners], [list(s) for s in samplers * 2], sorted(fsspec.registry)

before = snapshot()
import shardmark, shardmark.integrations.accelerate
assert snapshot() == before
"""


def test_importing_loads_no_framework_and_patches_nothing():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


def test_a_batch_that_fails_to_move_to_the_device_comes_again():
    failures = [MemoryError("the device is full")]

    class Batch(list):
        def to(self, device, non_blocking=False):
            if 8 in self and failures:
                raise failures.pop()
            return list(self)

    def run(rank):
        loader, got = Accelerator().prepare(StatefulDataLoader(range(19), 4, collate_fn=Batch)), []
        with pytest.raises(MemoryError):
            for batch in loader:
                got += batch
        return len(got), loader.state_dict()["position"], got + [number for batch in loader for number in batch]

    assert on_ranks(1, run) == [(8, 8, list(range(19)))]


@pytest.mark.newest
@pytest.mark.parametrize("sizes", [{"dp_replicate_size": 2, "tp_size": 2}, {"dp_shard_size": 2, "cp_size": 2}])
def test_replicas_on_accelerates_mesh_get_the_same_batches(tmp_path, sizes):
    """accelerate refuses these layouts on CPUs, so the real configuration and its mesh are put in afterwards."""
    from accelerate import ParallelismConfig

    data = recipe(write(tmp_path, [50, 14])).shuffle()

    def run(rank):
        accelerator, config = Accelerator(), ParallelismConfig(**sizes)
        mesh = config.build_device_mesh("cpu")
        accelerator.state.parallelism_config, accelerator.state.device_mesh = config, mesh
        return mesh["dp"].get_local_rank(), ids(accelerator.prepare(StatefulDataLoader(data, 4)))

    found = on_ranks(4, run)
    by_data_rank = dict(found)
    assert all(rows == by_data_rank[data_rank] for data_rank, rows in found)
    assert sorted(by_data_rank[0] + by_data_rank[1]) == list(range(64))


@pytest.mark.parametrize(
    ("config", "ulysses", "ranks"),
    [
        ({}, 1, [0, 1, 2, 3]),
        ({"tensor_parallel": {"autotp_size": 2}}, 1, [0, 0, 1, 1]),
        ({"sequence_parallel_size": 2, "data_parallel_size": 2}, 1, [0, 0, 1, 1]),
        pytest.param({}, 2, [0, 1, 2, 3], marks=pytest.mark.newest),  # its adapter gathers a batch from each process
        ({"pipeline": {"stages": 2}}, 1, None),
    ],
)
def test_the_data_rank_under_deepspeed(config, ulysses, ranks):
    """From accelerate's own objects. test_deepspeed.py runs DeepSpeed itself."""
    import accelerate

    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config | {"zero_optimization": {"stage": 1}})
    layout = accelerate.ParallelismConfig(sp_backend="deepspeed", sp_size=ulysses) if ulysses > 1 else None

    def rank_of_process(index):
        state = SimpleNamespace(deepspeed_plugin=plugin)
        options = {"distributed_type": accelerate.DistributedType.DEEPSPEED, "parallelism_config": layout}
        return data_rank(SimpleNamespace(state=state, process_index=index, num_processes=4, **options))

    if ranks is None:
        with pytest.raises(ValueError, match="Pass rank="):
            rank_of_process(0)
    else:
        assert list(map(rank_of_process, range(4))) == [{"rank": rank, "world_size": max(ranks) + 1} for rank in ranks]


def test_a_lenient_loader_goes_on_with_other_lanes_under_load_state(tmp_path):
    data = recipe(write(tmp_path / "data", [46, 7, 27])).map(lambda row: {"n": 1}).filter(lambda row: row["id"] >= 0)

    def run(loads, **options):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(StatefulDataLoader(data, 4, **options))
        accelerator.register_for_checkpointing(loader)
        if loads:
            accelerator.load_state(tmp_path / "saved")
        got = ids(loader, None if loads else 4)
        accelerator.save_state(tmp_path / "saved" if not loads else tmp_path / "later")
        return got

    head = on_ranks(2, lambda _: run(False, lanes=2))
    tail = on_ranks(2, lambda _: run(True, lanes=6, strict=False))
    assert {number for part in head + tail for number in part} == set(range(80))
