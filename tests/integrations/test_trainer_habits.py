"""Trainer's checkpoints at odd moments, its callbacks, and each of its arguments that touches data."""

import dataclasses
import os
import signal
import time

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from support import ids, on_ranks, recipe, stream, take, write
from test_trainers import QUIET, example, model, own_checkpoints  # noqa: F401
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from shardmark import StatefulDataLoader
from shardmark.integrations.transformers import ResumableTrainer

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


class Recording(ResumableTrainer):
    def __init__(self, data, output, callbacks=(), **options):
        settings = {"max_steps": 6, "save_strategy": "no", "per_device_train_batch_size": 4} | options
        super().__init__(model(), TrainingArguments(output, **QUIET, **settings), train_dataset=data)
        self.seen = []
        for callback in callbacks:
            self.add_callback(callback(self))

    def training_step(self, model, inputs, *args):
        self.seen.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args)

    def run(self, checkpoint=None):
        self.train(checkpoint and str(checkpoint))
        return self.seen


class WithTrainer(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer


@pytest.mark.newest
@pytest.mark.parametrize("batches_done", [4, 5, 6], ids=["between steps", "within a step", "before the optimizer"])
def test_a_checkpoint_after_sigterm_holds_the_position_of_its_step(tmp_path, batches_done):
    data = recipe(write(tmp_path / "data", [15, 7])).shuffle().map(example)  # its epoch ends within the third step

    class Preempted(WithTrainer):
        def preempt(self, *args, **kwargs):
            [manager] = [
                each.jit_manager for each in self.trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
            ]
            if len(self.trainer.seen) == batches_done and not self.trainer.control.should_training_stop:
                manager.kill_wait = 0
                os.kill(os.getpid(), signal.SIGTERM)
                while not manager.is_checkpoint_requested:
                    time.sleep(0.01)

        on_step_end = on_substep_end = preempt

    class InTrainingStep(Recording):
        def training_step(self, *args):
            loss = super().training_step(*args)
            if batches_done == 6:
                Preempted(self).preempt()
            return loss

    def run(rank):
        options = {"gradient_accumulation_steps": 2}
        callbacks = [Preempted] * (batches_done < 6)
        InTrainingStep(data, tmp_path / "b", callbacks, enable_jit_checkpoint=True, **options).run()
        again = Recording(data, tmp_path / "c", **options).run(tmp_path / "b" / "checkpoint-2")
        return Recording(data, tmp_path / "a", **options).run(), again

    [(whole, again)] = on_ranks(1, run)
    assert again == whole[4:]


@pytest.mark.parametrize("is_sized", [False, True])
def test_a_callback_may_look_at_the_training_data(tmp_path, is_sized):
    data = recipe(write(tmp_path / "data", [15, 7])).shuffle().map(example)
    data = data.with_length() if is_sized else data

    class Looking(WithTrainer):
        def on_step_end(self, *args, train_dataloader, **kwargs):
            assert "input_ids" in next(iter(self.trainer.get_train_dataloader()))
            assert "input_ids" in next(iter(train_dataloader))

        on_train_begin = on_step_end

    def run(rank):
        whole = Recording(data, tmp_path / "a").run()
        assert Recording(data, tmp_path / "b", [Looking], save_strategy="steps", save_steps=4).run() == whole
        assert Recording(data, tmp_path / "c", [Looking]).run(tmp_path / "b" / "checkpoint-4") == whole[4:]

    on_ranks(1, run)


def test_seed_and_data_seed_steer_a_bare_shuffle_and_the_functions(tmp_path):
    data = recipe(write(tmp_path / "data", [15, 7])).shuffle().map(example)

    def run(rank):
        return [
            Recording(data, tmp_path, max_steps=2, **each).run()
            for each in ({"seed": 1}, {"seed": 2}, {"seed": 2, "data_seed": 1})
        ]

    [(first, second, by_data_seed)] = on_ranks(1, run)
    assert first == by_data_seed
    assert all([row[column] for row in first[0]] != [row[column] for row in second[0]] for column in (0, 1))


@pytest.mark.newest
def test_sequential_gives_file_order_on_several_processes(tmp_path, as_if_large):
    data = stream(write(tmp_path / "data", [3000, 900, 2500])).map(example)
    ranks = on_ranks(2, lambda _: Recording(data, tmp_path, train_sampling_strategy="sequential").run())
    assert [row[0] for step in zip(*ranks) for batch in step for row in batch] == list(range(48))


@pytest.mark.newest
def test_arguments_that_ask_for_other_batches_are_refused(tmp_path):
    data = stream(write(tmp_path / "data", [15, 7])).map(example)
    refused = {
        name: {"accelerator_config": {name: name != "even_batches"}}
        for name in ("split_batches", "dispatch_batches", "even_batches")
    }
    refused |= {name: {"train_sampling_strategy": name} for name in ("group_by_length", "batch_rebalance")}

    def run(rank):
        for name, options in refused.items():
            with pytest.raises(ValueError, match=name):
                Recording(data, tmp_path, **options).run()
        return len(Recording(data, tmp_path, dataloader_drop_last=True, **refused["even_batches"]).run())

    assert on_ranks(2, run) == [6, 6]


def test_the_evaluation_loss_counts_each_row_once(tmp_path):
    """The last step has one batch, which two processes cut in half, or cannot."""
    data = [stream(write(tmp_path / str(rows), [rows - 3, 3])).map(example) for rows in (22, 17, 19)]

    def run(rank):
        trainer = Recording(None, tmp_path, per_device_eval_batch_size=8)
        trainer.compute_loss = lambda model, inputs, **_: (
            inputs["input_ids"][:, 0].float().mean(),
            {"logits": torch.ones(len(inputs["input_ids"]))},
        )
        return [trainer.evaluate(each)["eval_loss"] for each in data]

    assert on_ranks(1, run) == [pytest.approx([10.5, 8, 9])]
    even, single, _ = on_ranks(2, run)[0]
    assert (even, single) == pytest.approx((10.5, 8))


SEEN_TO = {
    *("per_device_train_batch_size", "per_device_eval_batch_size", "auto_find_batch_size", "seed", "data_seed"),
    *("ignore_data_skip", "train_sampling_strategy", "length_column_name", "remove_unused_columns"),
    *("dataloader_drop_last", "dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers"),
    *("dataloader_prefetch_factor", "dataloader_multiprocessing_context", "dataloader_in_order"),
    *("eval_do_concat_batches", "batch_eval_metrics", "split_batches", "dispatch_batches", "even_batches"),
    *("use_seedable_sampler", "non_blocking", "use_stateful_dataloader"),
}


@pytest.mark.newest
def test_no_field_about_data_is_new_and_those_of_the_loader_reach_it(tmp_path):
    """docs/guides/trainer.md says what becomes of each."""
    of_trainer = [each.name for config in (TrainingArguments, AcceleratorConfig) for each in dataclasses.fields(config)]
    about_data = {
        name for name in of_trainer if any(word in name for word in ("data", "batch", "sampl", "seed", "column"))
    }
    assert about_data | {each.name for each in dataclasses.fields(DataLoaderConfiguration)} == SEEN_TO

    given = {"drop_last": True, "num_workers": 2, "persistent_workers": True, "prefetch_factor": 5, "in_order": False}
    options = {f"dataloader_{name}": value for name, value in given.items()}
    data = stream(write(tmp_path / "data", [15, 7])).map(example)

    def run(rank):
        config = {"accelerator_config": {"non_blocking": True, "use_seedable_sampler": False}}
        trainer = Recording(data, tmp_path, dataloader_multiprocessing_context="fork", **options, **config)
        assert [row[0] for batch in trainer.run() for row in batch] == [*range(20), *range(4)]
        loader = trainer.train_loader
        return {name: getattr(loader, name) for name in given}, loader.multiprocessing_context.get_start_method()

    assert on_ranks(1, run) == [(given, "fork")]


def test_accelerates_data_seed_steers_a_loader_that_has_no_seed():
    def run(rank):
        def order(seed=None, **config):
            accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**config))
            return take(accelerator.prepare(StatefulDataLoader(range(30), 30, True, seed=seed)))

        assert order(use_seedable_sampler=True, data_seed=3) == order(3) != order() == order(data_seed=3)
        assert order(4, use_seedable_sampler=True, data_seed=3) == order(4)

    on_ranks(1, run)


def test_gather_for_metrics_is_exact_in_a_short_last_step():
    class Fours:
        def __iter__(self):
            return ([*range(65)][at : at + 4] for at in range(0, 65, 4))

    def run(rank):
        accelerator, rows = Accelerator(), [{"id": number} for number in range(65)]
        loaders = accelerator.prepare(StatefulDataLoader(rows, 32), StatefulDataLoader(rows, batch_sampler=Fours()))
        return [ids(accelerator.gather_for_metrics(batch) for batch in loader) for loader in loaders]

    assert on_ranks(3, run) == [[list(range(65))] * 2] * 3
