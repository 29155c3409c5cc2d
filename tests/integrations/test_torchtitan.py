"""torchtitan's own loader base class, config, batches, tokenizer and checkpointer. Its trainer needs GPUs."""

import json
from dataclasses import replace
from itertools import islice, pairwise

import pytest
import torch
from support import on_ranks, prose, stream, write
from typer.testing import CliRunner

from shardmark import StatefulIterableDataset, StateMismatchError
from shardmark.cli import app

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore")]
SIZES = [70, 9, 31]


@pytest.fixture
def build(titan, tmp_path, tokenizer_folder):
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    tokenizer = HuggingFaceTokenizer.Config().build(
        tokenizer_path=tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    folder = write(tmp_path / "data", SIZES, make=prose)
    config = titan.ResumableDataLoader.Config(
        dataset=lambda: StatefulIterableDataset(stream(folder), lanes=2).shuffle()
    )

    def build(rank=0, world_size=1, tokens=128, **changes):
        sizes = {"max_context_length": 64, "num_tokens_per_microbatch": tokens}
        return replace(config, **changes).build(dp_world_size=world_size, dp_rank=rank, tokenizer=tokenizer, **sizes)

    build.tokenizer, build.folder = tokenizer, folder
    return build


def test_its_batches_hold_the_tokens_of_its_tokenizer(build):
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    loader = build(repeat=False, dataset=lambda: StatefulIterableDataset(stream(build.folder), lanes=1))
    batches = list(loader)
    assert loader and isinstance(loader, BaseDataLoader) and isinstance(batches[0], TokenizedTrainingMicrobatch)
    documents = [build.tokenizer.encode(prose(i)["text"], add_bos=True, add_eos=True) for i in range(sum(SIZES))]
    expected = [pair for ids in documents for pair in pairwise([*ids, -100])]
    found = [pair for each in batches for pair in zip(each.input[~each.padding_mask].tolist(), each.labels.tolist())]
    assert found == expected[: len(expected) // 64 * 64]
    assert all(each.positions.max() < 64 and each.loss_token_counts == (each.labels >= 0).sum() for each in batches)
    loader.close()


@pytest.mark.parametrize("most", [1, 5])
def test_a_microbatch_has_at_most_so_many_documents(build, most):
    def make():
        return build(tokens=256, repeat=False, max_num_documents=most, dataset=lambda: stream(build.folder))

    documents = [build.tokenizer.encode(prose(i)["text"], add_bos=True, add_eos=True) for i in range(sum(SIZES))]
    expected = [pair for ids in documents for pair in pairwise([*ids, -100])]
    head = list(islice(first := make(), 7))
    (second := make()).load_state_dict(json.loads(json.dumps(first.state_dict())))
    batches = head + list(second)
    found = [pair for each in batches for pair in zip(each.input[~each.padding_mask].tolist(), each.labels.tolist())]
    assert found == expected[: len(found)] and len(found) > len(expected) - 256
    counts = [int(((each.positions == 0) & ~each.padding_mask).sum()) for each in batches]
    assert max(counts) == most == second.max_num_documents
    assert all(count == most or not each.padding_mask.any() for count, each in zip(counts, batches))
    assert all(each.positions.max() < 64 for each in batches)


def test_its_checkpointer_resumes_on_another_degree(build, tmp_path):
    from torchtitan.components.checkpointer import CheckpointManager

    class Nothing:
        def state_dict(self):
            return {"step": 0}

        def load_state_dict(self, state):
            pass

    def checkpointer(loader):
        parts = {"model_parts": [torch.nn.Linear(2, 2)], "optimizers": Nothing(), "lr_schedulers": Nothing()}
        others = {"ema": None, "sd_adapter": None, "base_folder": str(tmp_path)}
        return CheckpointManager.Config(interval=5).build(**parts, extra_states={"dataloader": loader}, **others)

    def first(rank):
        batches = iter(loader := build(rank, 2, num_workers=1))
        list(islice(batches, 5))
        checkpointer(loader).save(5)
        return [batch.input.tolist() for batch in islice(batches, 60)]

    def second(rank):
        loader = build(tokens=256)
        assert checkpointer(loader).load()
        return [batch.input.tolist() for batch in islice(loader, 60)]

    left, right = on_ranks(2, first)
    assert on_ranks(1, second) == [[one + other for one, other in zip(left, right)]]
    report = json.loads(CliRunner().invoke(app, ["inspect", str(tmp_path / "checkpoint/step-5"), "--json"]).stdout)
    assert (report["step"], report["samples"]) == (5, 20)


def test_strict_data_false_goes_on_with_a_changed_dataset(build):
    list(islice(first := build(repeat=False), 9))
    changes = {"repeat": False, "dataset": lambda: StatefulIterableDataset(stream(build.folder), lanes=3).shuffle()}
    with pytest.raises(StateMismatchError, match="2 lanes"):
        build(**changes).load_state_dict(first.state_dict())
    (second := build(**changes, strict_data=False)).load_state_dict(first.state_dict())
    assert second.loader.stats()["step"] == 9 and list(second)
