"""transformers and trl, on one process and on two."""

import copy
import json
from contextlib import suppress

import pytest
import torch
import transformers
import trl
from support import Tally, ids, on_ranks, plain, prose, recipe, stream, weights, write
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from trl import SFTConfig, SFTTrainer
from typer.testing import CliRunner

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.cli import app
from shardmark.integrations.transformers import ResumableTrainer, ResumableTrainerMixin
from shardmark.integrations.trl_recipes import refuse_own_layout

QUIET = {
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "logging_strategy": "no",
    "dataloader_pin_memory": False,
}


def model(vocabulary=1000):
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, n_positions=64, n_embd=8, n_layer=1, n_head=1))


@pytest.fixture(scope="module", autouse=True)
def warm(tmp_path_factory):
    """What the frameworks set up on first use, so that not every forked rank does it again."""
    model().save_pretrained(tmp_path_factory.mktemp("model"))
    with suppress(ImportError):
        __import__("s3fs")


@pytest.fixture(autouse=True)
def own_checkpoints(monkeypatch):
    """On torch 2.5, transformers resumes no checkpoint, lest it be a stranger's. These tests write their own."""
    if torch.__version__ < "2.6":
        monkeypatch.setattr("transformers.trainer.check_torch_load_is_safe", lambda: None)
    if transformers.__version__.startswith("4."):  # on several CPU processes it loads to "cpu:0", which torch refuses
        on_cpu = (99, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None)
        monkeypatch.setattr(torch.serialization, "_package_registry", [*torch.serialization._package_registry, on_cpu])


def example(row):
    tokens = [row["id"], *torch.randint(1000, (5,)).tolist()]
    return {"input_ids": tokens, "labels": tokens}


def fit(data, output, resume=None, kind=ResumableTrainer, **options):
    seen = []

    class Recording(kind):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    settings = {"max_steps": 12, "save_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer = Recording(model(), TrainingArguments(output, **QUIET, **settings | options), train_dataset=data)
    trainer.train(resume and str(resume))
    return weights(trainer.model), seen


@pytest.mark.parametrize(("world_size", "bare"), [(1, True), (2, False)])
def test_a_resume_gives_bit_identical_weights(tmp_path, world_size, bare):
    """The tests of saving by epoch and of lengths resume the other two pairs."""
    source = stream(write(tmp_path / "data", [40, 24]))  # checkpoints fall inside an epoch and at its end
    data = source.shuffle(seed=0).map(example) if bare else StatefulIterableDataset(source).shuffle().map(example)
    whole = on_ranks(world_size, lambda _: fit(data, tmp_path / "a", dataloader_num_workers=2))
    for step in (4, 8):
        checkpoint = tmp_path / "a" / f"checkpoint-{step}"
        again = on_ranks(
            world_size, lambda _: fit(data, tmp_path / "b", checkpoint, restore_callback_states_from_checkpoint=bare)
        )
        assert again == [(final, seen[2 * step :]) for final, seen in whole]
    first_epoch = [i for _, seen in whole for batch in seen[: 16 // world_size] for i in batch]
    assert sorted(first_epoch) == list(range(64))
    assert json.loads(CliRunner().invoke(app, ["inspect", str(checkpoint), "--json"]).stdout)["epoch"] == world_size - 1


def test_a_resume_replays_nothing_and_may_change_the_processes(tmp_path):
    calls = Tally()
    data = recipe(write(tmp_path / "data", [990]), lanes=2).map(calls).map(example)
    options = {"max_steps": 100, "save_steps": 90, "gradient_accumulation_steps": 1}
    whole = on_ranks(2, lambda _: fit(data, tmp_path / "a", **options))
    calls.read()
    checkpoint = tmp_path / "a" / "checkpoint-90"
    [(_, seen)] = on_ranks(1, lambda _: fit(data, tmp_path / "b", checkpoint, per_device_train_batch_size=8, **options))
    expected = [i for first, second in zip(whole[0][1][90:], whole[1][1][90:]) for i in first + second]
    assert [i for batch in seen for i in batch] == expected[: sum(map(len, seen))]
    assert 40 <= sum(map(len, seen)) <= calls.read() <= 80 + 2 * 2 * 32


def test_a_checkpoint_without_a_position_has_a_way_on(tmp_path):
    data = stream(write(tmp_path / "data", [200])).map(example)

    def run(rank):
        fit(data, tmp_path / "a", kind=Trainer)
        with pytest.raises(StateMismatchError, match=r"no position.*ignore_data_skip=True"):
            fit(data, tmp_path / "b", tmp_path / "a" / "checkpoint-4")
        with pytest.warns(UserWarning, match="starts from its beginning"):
            fit(data, tmp_path / "b", tmp_path / "a" / "checkpoint-4", ignore_data_skip=True)
        with pytest.raises(DataError, match="no batches"):
            fit(data.filter(lambda _: False), tmp_path / "d")
        return fit(data, tmp_path / "c", tmp_path / "b" / "checkpoint-8")[1][0], ids(StatefulDataLoader(data, 4), 9)[
            32:
        ]

    [(got, expected)] = on_ranks(1, run)
    assert got == expected


@pytest.mark.parametrize("world_size", [1, 2])
def test_evaluation_counts_each_row_once_and_the_arguments_hold(tmp_path, world_size):
    data = stream(write(tmp_path / "data", [30, 7])).map(example)

    def run(rank):
        def build(**options):
            arguments = TrainingArguments(
                tmp_path / "a", per_device_train_batch_size=2, max_steps=1, **QUIET, **options
            )
            return ResumableTrainer(model(), arguments, collate, data, data, compute_metrics=metrics)

        def collate(rows):
            worker = torch.utils.data.get_worker_info()
            return default_data_collator(rows) | ({"keys": [*rows[0], worker.num_workers]} if "id" in rows[0] else {})

        def metrics(prediction):
            return {"ids": sorted(prediction.label_ids[:, 0].tolist())}

        def first(**options):
            return next(iter(build(**options).get_train_dataloader()))

        assert build().evaluate()["eval_ids"] == build().predict(data).metrics["test_ids"] == list(range(37))
        assert first(remove_unused_columns=False, dataloader_num_workers=2)["keys"] == [
            "id",
            "text",
            "input_ids",
            "labels",
            2,
        ]
        assert (
            first(data_seed=1)["labels"].tolist()
            == first(data_seed=1, seed=2)["labels"].tolist()
            != first()["labels"].tolist()
        )

    on_ranks(world_size, run)


@pytest.mark.parametrize(("world_size", "how"), [(2, "stream"), (1, "trl packs"), (2, "we pack")])
def test_sft_trainer_resumes_bit_identically(tmp_path, gpt2, world_size, how):
    class Resumable(ResumableTrainerMixin, SFTTrainer):
        pass

    source = stream(write(tmp_path / "data", [90], make=lambda i: prose(i, 60))).shuffle(seed=0)
    data = StatefulIterableDataset(source).tokenize(gpt2).pack(16) if how == "we pack" else source

    def run(output, resume=None):
        settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "max_length": 32, "bf16": False}
        config = SFTConfig(
            tmp_path / output, packing=how == "trl packs", packing_strategy="wrapped", **settings, **QUIET
        )
        trainer = Resumable(model(len(gpt2)), config, train_dataset=data, processing_class=gpt2)
        trainer.train(resume)
        assert trainer.train_loader.stats()["step"] > 0
        return weights(trainer.model)

    whole = on_ranks(world_size, lambda _: run("a"))
    assert on_ranks(world_size, lambda _: run("b", str(tmp_path / "a" / "checkpoint-3"))) == whole


@pytest.mark.parametrize(
    "name", ["GRPOTrainer", "RLOOTrainer", pytest.param("DistillationTrainer", marks=pytest.mark.newest)]
)
@pytest.mark.parametrize("argument", ["train_dataset", "eval_dataset"])
def test_trainers_with_their_own_batch_layout_are_refused(tmp_path, name, argument):
    resumable = type("Resumable", (ResumableTrainerMixin, getattr(trl, name)), {})
    required = {"reward_funcs": len} if name != "DistillationTrainer" else {}
    with pytest.raises(TypeError, match=f"{name} lays out its batches itself"):
        resumable(model(), **required, **{argument: stream(write(tmp_path, [9]))})


@pytest.mark.parametrize("world_size", [1, 2])
def test_saving_by_epoch_and_predicting_in_file_order(tmp_path, world_size):
    data = stream(write(tmp_path / "data", [41, 23])).map(example)
    whole = on_ranks(world_size, lambda _: fit(data, tmp_path / "a", save_strategy="epoch", max_steps=18))
    saved_steps = sorted(int(path.name.partition("-")[2]) for path in (tmp_path / "a").glob("checkpoint-*"))
    assert saved_steps == [*range(8 // world_size, 18, 8 // world_size), 18]
    checkpoint = tmp_path / "a" / "checkpoint-8"
    again = on_ranks(world_size, lambda _: fit(data, tmp_path / "b", checkpoint, save_strategy="epoch", max_steps=18))
    assert again == [(final, seen[16:]) for final, seen in whole]

    def predict(rank):
        arguments = TrainingArguments(tmp_path / "c", per_device_eval_batch_size=5, **QUIET)
        return ResumableTrainer(model(), arguments).predict(data).label_ids[:, 0].tolist()

    assert on_ranks(world_size, predict) == [list(range(64))] * world_size


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_length_gives_epochs(tmp_path, world_size):
    data = recipe(write(tmp_path / "data", [41, 11])).shuffle().map(example).with_length()
    options = {"max_steps": -1, "num_train_epochs": 3, "save_steps": 2}
    steps = {1: 7, 2: 4}[world_size]  # of 13 and 7 batches
    whole = on_ranks(world_size, lambda _: fit(data, tmp_path / "a", **options))
    assert len(whole[0][1]) == 3 * (2 * steps - 1)
    assert {i for _, seen in whole for batch in seen[: 2 * steps - 1] for i in batch} == set(range(52))
    last = json.loads((tmp_path / "a" / f"checkpoint-{3 * steps}" / "trainer_state.json").read_text())
    assert last["epoch"] == 3
    for step in (4, 10):
        again = on_ranks(world_size, lambda _: fit(data, tmp_path / "b", tmp_path / f"a/checkpoint-{step}", **options))
        assert again == [(final, seen[2 * step - step // steps :]) for final, seen in whole]


def chat(number):
    text = prose(number, 200)["text"]
    return {"prompt": text[:20], "chosen": text[20:60], "rejected": text[60:75]}


def labelled(number):
    return {"prompt": chat(number)["prompt"], "completion": chat(number)["chosen"], "label": number % 3 == 0}


TRL_RUNS = {
    "text": ("SFT", lambda i: prose(i, 200), {"max_length": 24}),
    "packing": ("SFT", lambda i: prose(i, 200), {"max_length": 24, "packing": True, "packing_strategy": "wrapped"}),
    "preferences": ("DPO", chat, {"max_length": 40}),
    "rewards": ("Reward", chat, {"max_length": 60}),
    "labels": ("KTO", labelled, {"max_length": 60}),
}


@pytest.fixture(scope="module")
def padding_gpt2(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.newest] * (name == "labels")) for name in TRL_RUNS]
)
def test_trl_prepares_a_recipe_as_it_does_a_stream(tmp_path, gpt2, padding_gpt2, name):
    kind, make, options = TRL_RUNS[name]
    source = stream(write(tmp_path / "data", [50, 11], make=make))

    def run(data, output, resume=None):
        seen = []

        class Resumable(ResumableTrainerMixin, getattr(trl, f"{kind}Trainer")):
            def training_step(self, model, inputs, *args):
                seen.append(plain(inputs))
                return super().training_step(model, inputs, *args)

        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "bf16": False}
        config = getattr(trl, f"{kind}Config")(tmp_path / output, **settings, **options, **QUIET)
        network = model(len(gpt2))
        if kind == "Reward":
            network = GPT2ForSequenceClassification(GPT2Config(**network.config.to_diff_dict() | {"num_labels": 1}))
        reference = {"ref_model": model(len(gpt2))} if kind in ("DPO", "KTO") else {}
        trainer = Resumable(network, **reference, args=config, train_dataset=data, processing_class=padding_gpt2)
        trainer.train(resume)
        return seen

    def compare(rank):
        ours = run(StatefulIterableDataset(source), "a")
        assert ours == run(source, "b")
        assert run(StatefulIterableDataset(source), "c", str(tmp_path / "a/checkpoint-2")) == ours[2:]
        return ours

    [batches] = on_ranks(1, compare)
    assert kind != "SFT" or max(len(row) for batch in batches for row in batch["input_ids"]) == 24


def test_trl_keeps_a_recipes_length_and_prepares_its_evaluation(tmp_path, gpt2):
    class Resumable(ResumableTrainerMixin, SFTTrainer):
        pass

    data = recipe(write(tmp_path / "data", [9, 4], make=lambda i: prose(i, 200)))

    def run(rank):
        config = SFTConfig(
            tmp_path, num_train_epochs=2, per_device_train_batch_size=4, max_length=24, bf16=False, **QUIET
        )
        trainer = Resumable(
            model(len(gpt2)), config, train_dataset=data.with_length(), eval_dataset={"a": data}, processing_class=gpt2
        )
        return trainer.train().global_step, trainer.evaluate()["eval_a_loss"] > 0

    assert on_ranks(1, run) == [(8, True)]


def test_a_run_that_began_without_trls_preparation_goes_on_with_it_under_strict_data_false(tmp_path, gpt2):
    class Resumable(ResumableTrainerMixin, SFTTrainer):
        pass

    data = recipe(write(tmp_path / "data", [30, 7], make=lambda i: prose(i, 60))).shuffle().tokenize(gpt2)

    def run(output, resume=None, strict_data=True, **options):
        settings = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "bf16": False}
        config = SFTConfig(tmp_path / output, max_length=64, **settings, **options, **QUIET)
        trainer = Resumable(
            model(len(gpt2)), config, train_dataset=data, processing_class=gpt2, strict_data=strict_data
        )
        trainer.train(resume and str(tmp_path / resume))
        return trainer.train_loader.stats()["samples"]

    def runs(rank):
        run("a", dataset_kwargs={"skip_prepare_dataset": True})
        with pytest.raises(StateMismatchError, match="strict=False"):
            run("b", "a/checkpoint-2")
        return run("b", "a/checkpoint-2", strict_data=False), run("c", "b/checkpoint-4")

    assert on_ranks(1, runs) == [(12, 12)]


def test_strict_data_false_goes_on_with_other_lanes_and_more_files(tmp_path):
    class Lenient(ResumableTrainer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, strict_data=False, **options)

    def run(rank):
        write(tmp_path / "data", [60, 7, 25])
        _, head = fit(recipe(tmp_path / "data").shuffle(0, 5).map(example), tmp_path / "a", max_steps=4)
        write(tmp_path / "data", [60, 7, 25, 12])
        grown = recipe(tmp_path / "data", lanes=3).shuffle(0, 5).map(example)
        _, tail = fit(grown, tmp_path / "b", tmp_path / "a/checkpoint-4", Lenient, max_steps=18)
        return [number for batch in head + tail for number in batch]

    [got] = on_ranks(1, run)
    assert set(got[: 104 + 32]) == set(range(104)) and len(set(got[:64])) > 64 - 32


@pytest.mark.newest
def test_every_trainer_that_trl_exports_is_tested_or_refused(tmp_path):
    tested = {f"{kind}Trainer" for kind, _, _ in TRL_RUNS.values()}
    for name in sorted({name for name in trl._import_structure["trainer"] if name.endswith("Trainer")} - tested):
        with pytest.raises(TypeError, match="lays out its batches itself"):
            refuse_own_layout(getattr(trl, name), {"train_dataset": stream(write(tmp_path, [9]))})
