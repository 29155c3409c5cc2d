"""Packed documents stay apart in real models: each gets the logits that it gets alone."""

import copy

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from support import on_ranks, prose, recipe, write
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening, TrainingArguments
from trl import SFTConfig, SFTTrainer

from shardmark import StatefulDataLoader
from shardmark.integrations.lightning import ResumableDataModule
from shardmark.integrations.transformers import ResumableTrainer, ResumableTrainerMixin

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
EOS = 256
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("prose"), [50, 3], make=lambda number: prose(number, 30))
    return recipe(folder, lanes=2).shuffle().tokenize(str.encode)


def model_of(kind="llama", attention="sdpa"):
    torch.manual_seed(0)
    others = (
        {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.5} if kind not in ("gpt2", "gpt_neox") else {}
    )
    config = AutoConfig.for_model(kind, vocab_size=300, pad_token_id=299, **SIZES, **others)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def assert_apart(model, batch):
    """It also has the fields of transformers' own collator for the same documents."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    parts = batch["input_ids"].flatten().tensor_split(starts[1:])
    assert len(parts) > len(batch["input_ids"]) and all(EOS not in part[:-1] or part[0] == 299 for part in parts)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    for name, theirs in collate([{"input_ids": part.tolist()} for part in parts]).items():
        ours = torch.as_tensor(batch[name]).flatten()
        ours_without_padding = ours.masked_fill(ours == -100, 299) if name == "labels" else ours
        theirs = torch.as_tensor(theirs).flatten()
        assert ours.dtype == theirs.dtype, name
        assert torch.equal(ours_without_padding, theirs.masked_fill(theirs == -100, 299)), name
    with torch.no_grad():
        alone = torch.cat([model(part[None]).logits[0] for part in parts])
        torch.testing.assert_close(model(**batch).logits.flatten(0, 1), alone, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "phi3", "mistral", "gpt_neox", pytest.param("gpt2", marks=pytest.mark.newest)]
)
@pytest.mark.parametrize(("attention", "batch_size", "mode"), [("sdpa", 3, "concat"), ("eager", 1, "whole")])
def test_a_plain_loop_keeps_documents_apart(documents, kind, attention, batch_size, mode):
    if torch.__version__ < "2.6":
        pytest.skip("transformers has no masks for packed documents before torch 2.6")
    data = documents.pack(96, mode, boundaries=True, eos_token_id=EOS, pad_token_id=299)
    assert_apart(model_of(kind, attention), StatefulDataLoader(data, batch_size).peek())


@pytest.mark.newest
@pytest.mark.parametrize(
    "framework", ["workers", "short last step", "accelerate", "lightning", "trainer", "trl", "trl padded", "trl flat"]
)
def test_the_batch_reaches_the_model_whole(documents, gpt2, tmp_path, framework):
    is_trainer = framework.startswith("tr")
    marks = {"position_ids": True} if is_trainer else {"boundaries": True}
    data = documents.pack(96, labels=framework == "trainer", eos_token_id=EOS, **marks)

    def run(rank):
        model, seen = model_of(), []
        if framework in ("workers", "short last step"):
            loader = StatefulDataLoader(data, 3, num_workers=1, collate_fn=transformers.default_data_collator)
            seen = list(loader)[-1 if framework == "short last step" else 0 :]
        elif framework == "accelerate":
            seen = list(Accelerator().prepare(StatefulDataLoader(data, 2)))
        elif framework == "lightning":
            fit_with_lightning(StatefulDataLoader(data, 2), seen)
        else:
            model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(dict(kwargs)), with_kwargs=True)
            trainer_of(framework, model, data, gpt2, tmp_path).train()
        assert_apart(model_of(), {name: value for name, value in seen[0].items() if name != "fused_lm_head"})
        return True

    assert all(on_ranks(2 if framework in ("short last step", "accelerate") else 1, run))


def trainer_of(framework, model, data, tokenizer, folder):
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, **QUIET}
    if framework == "trainer":
        return ResumableTrainer(model, TrainingArguments(folder, **settings), train_dataset=data)

    class Resumable(ResumableTrainerMixin, SFTTrainer):
        pass

    options = {"trl padded": {"pad_to_multiple_of": 64}, "trl flat": {"padding_free": True, "max_length": None}}
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(299)
    config = SFTConfig(folder, bf16=False, gradient_checkpointing=False, **settings, **options.get(framework, {}))
    return Resumable(model, config, train_dataset=data, processing_class=tokenizer)


def fit_with_lightning(loader, seen):
    class Recording(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch)

        def configure_optimizers(self):
            return None

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    lightning.Trainer(limit_train_batches=2, max_epochs=1, accelerator="cpu", **quiet).fit(
        Recording(), datamodule=ResumableDataModule(loader)
    )


def test_a_model_that_takes_only_positions_gets_only_those(documents, tmp_path):
    class Plain(torch.nn.Linear):
        def forward(self, input_ids, position_ids):
            return {"loss": self.weight.sum() * position_ids.sum()}

    data = documents.pack(96, position_ids=True, eos_token_id=EOS)

    def train(rank):
        arguments = TrainingArguments(tmp_path, max_steps=2, **QUIET)
        return ResumableTrainer(Plain(1, 1), arguments, train_dataset=data).train().global_step

    assert on_ranks(1, train) == [2]
