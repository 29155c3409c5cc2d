"""DeepSpeed's sequence parallelism on CPU ranks: under Trainer, under accelerate, and with its adapter alone.

test_deepspeed.py runs this file.
"""

import json
import os
import sys
import warnings
from unittest.mock import patch

import deepspeed
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from support import joined, on_ranks, recipe, weights, write
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments

from shardmark import StatefulDataLoader
from shardmark.integrations.transformers import ResumableTrainer

CONFIG = {
    "zero_optimization": {"stage": 1},
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": "auto",
}


def with_deepspeed(world_size, function):
    def run(rank):
        os.environ["ACCELERATE_USE_CPU"] = "false"  # or accelerate would not use DeepSpeed
        with patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None):  # which would be compiled
            deepspeed.init_distributed("gloo")
        return function(rank)

    return on_ranks(world_size, run)


def example(row):
    return {"input_ids": torch.full((12,), row["id"]), "labels": torch.full((12,), 1), "position_ids": torch.arange(12)}


def rows_of(batch):
    return batch["input_ids"][:, 0].tolist()


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, attn_implementation="sdpa", **sizes))


def in_pairs():
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    return ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)


class SavesBeforeEachStep(TrainerCallback):
    """As a checkpoint on SIGTERM does, when the step's batches have been fetched."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, args, state, control, **kwargs):
        self.trainer._save_checkpoint(self.trainer.model, None)


@pytest.mark.parametrize(("is_sized", "accumulation", "saves_early"), [(False, 1, True), (True, 3, False)])
def test_trainer_resumes_between_the_batches_that_were_fetched_together(tmp_path, is_sized, accumulation, saves_early):
    data = recipe(write(tmp_path / "data", [17, 7])).shuffle(0).map(example, remove_columns=["id", "text"])
    data = data.with_length(24) if is_sized else data

    def fit(output, resume=None):
        seen = []

        class Recording(ResumableTrainer):
            def training_step(self, model, inputs, *args):
                seen.append(rows_of(inputs))
                return super().training_step(model, inputs, *args)

        args = TrainingArguments(
            tmp_path / output,
            max_steps=24 // accumulation,
            save_steps=100 if saves_early else 1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=accumulation,
            deepspeed=CONFIG,
            parallelism_config=in_pairs(),
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Recording(model(), args, train_dataset=data)
        if saves_early:
            trainer.add_callback(SavesBeforeEachStep(trainer))
        trainer.train(resume and str(tmp_path / resume))
        return seen, weights(trainer.model)

    whole, final_weights = with_deepspeed(2, lambda _: fit("a"))[0]
    assert sorted(joined(whole[:12])) == sorted(joined(whole[12:])) == list(range(24))
    step = 5 if is_sized else 13  # each is one batch into a pair, in the second epoch
    again = with_deepspeed(2, lambda _: fit("b", f"a/checkpoint-{step}"))
    assert again == [(whole[step * accumulation :], final_weights)] * 2


def test_accelerate_saves_and_loads_at_any_step(tmp_path):
    data = recipe(write(tmp_path / "data", [17, 7])).shuffle(0).map(example, remove_columns=["id", "text"])

    def start():
        PartialState(cpu=True)  # as Trainer does; without GPUs, accelerate would not see the other process
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(dict(CONFIG)), parallelism_config=in_pairs())
        assert accelerator.num_processes == 2
        optimizer = torch.optim.AdamW((network := model()).parameters())
        return accelerator, accelerator.prepare(network, optimizer, StatefulDataLoader(data, 2))[-1]

    def first(rank):
        (accelerator, batches), seen = start(), []
        for batch in batches:
            seen.append(rows_of(batch))
            if len(seen) in (4, 7):
                accelerator.save_state(tmp_path / str(len(seen)))
        return seen

    def second(rank):
        accelerator, batches = start()
        accelerator.load_state(tmp_path / "7")
        at_7 = [rows_of(next(batches)) for _ in range(2)]  # after which a batch waits in the adapter
        accelerator.load_state(tmp_path / "4")
        return at_7, list(map(rows_of, batches))

    whole = with_deepspeed(2, first)[0]
    assert sorted(joined(whole)) == list(range(24))
    assert with_deepspeed(2, second) == [(whole[7:9], whole[4:])] * 2


def test_the_adapter_alone_resumes_at_every_step_and_on_another_layout_loses_nothing(tmp_path):
    data = recipe(write(tmp_path, [29, 7]), lanes=6).shuffle(0).map(example, remove_columns=["id", "text"])

    def run(rank):
        def start(state=None, batch_size=2):
            loader = StatefulDataLoader(data, batch_size)
            if state:
                loader.load_state_dict(json.loads(state))
            return loader, UlyssesSPDataLoaderAdapter(loader, rank, torch.distributed.group.WORLD, 3, "cpu")

        loader, batches = start()
        whole, states = zip(*((rows_of(batch), json.dumps(loader.state_dict())) for batch in batches))
        assert sorted(joined(whole)) == list(range(36))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for done, state in enumerate(states[:-1], 1):
                loader, batches = start(state)
                assert json.dumps(loader.state_dict()) == state
                next_rows, next_state = rows_of(next(batches)), json.dumps(loader.state_dict())
                assert (next_rows, *map(rows_of, start(next_state)[1])) == whole[done:]

        with pytest.warns(UserWarning, match="Up to 4 samples come twice"):
            rest = joined(map(rows_of, start(states[7], batch_size=4)[1]))
        assert sorted(rest) == sorted(joined(whole[6:]))
        loader, batches = start(states[7])
        loader.seek(3)
        assert tuple(map(rows_of, batches)) == whole[9:]
        return whole, states[7]

    whole, state = with_deepspeed(3, run)[0]
    loader = StatefulDataLoader(data, 6)
    loader.load_state_dict(json.loads(state))
    with pytest.warns(UserWarning, match="Up to 4 samples come twice"):
        assert sorted(joined(map(rows_of, loader))) == sorted(joined(whole[6:]))


def test_an_adapter_of_a_release_that_we_do_not_know_is_refused(monkeypatch):
    monkeypatch.delattr(UlyssesSPDataLoaderAdapter, "refill")
    with pytest.raises(RuntimeError, match="its adapter has no refill"):
        UlyssesSPDataLoaderAdapter(StatefulDataLoader(range(4)), 0, None, 2, "cpu")
