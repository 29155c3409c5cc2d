"""Lightning, on one process and on two."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import joined, on_ranks, recipe, take, weights, write

from shardmark import StatefulDataLoader
from shardmark.integrations.lightning import ResumableDataModule

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.estimates, self.seen, self.validated = torch.nn.Linear(1, 1), estimates, [], []
        self.own_loader = StatefulDataLoader(range(3), rank=0, world_size=1)

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.layer(batch["id"].float()[:, None] / 50).pow(2).mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, number, dataloader_idx=0):
        self.validated[-1] += batch.tolist()

    def on_train_epoch_end(self):
        """A loader of the module's own is none of Lightning's business."""
        for _ in range(2):
            assert len(list(self.own_loader)) == 3
        assert self.own_loader._lightning is None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = len(self.seen)

    def configure_optimizers(self):
        self.estimate = self.estimates and self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(world_size=1, **options):
    strategy = "ddp" if world_size > 1 else "auto"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", devices=world_size, strategy=strategy, **quiet, **options)


CASES = {
    "mid-epoch": ({"max_epochs": 3}, {"every_n_train_steps": 4}),
    "last batch": ({"max_epochs": 3}, {"every_n_train_steps": 6}),
    "last batch, accumulating 3": ({"max_epochs": 3, "accumulate_grad_batches": 3}, {"every_n_train_steps": 1}),
    "last batch, accumulating 4": ({"max_epochs": 3, "accumulate_grad_batches": 4}, {"every_n_train_steps": 1}),
    "epoch end": ({"max_epochs": 3}, {}),
    "epoch end, accumulating 4": ({"max_epochs": 3, "accumulate_grad_batches": 4}, {}),
    "epoch end, max_steps": ({"max_steps": 16}, {}),
    "estimates": ({"max_steps": 16}, {"every_n_train_steps": 4}),
    "limited": ({"max_epochs": 3, "limit_train_batches": 4}, {}),
    "endless": ({"max_steps": 16, "accumulate_grad_batches": 2}, {"every_n_train_steps": 5}),
    "endless, limited": ({"max_epochs": 4, "limit_train_batches": 4}, {"every_n_train_steps": 3}),
}
# Each case runs in a module and bare, and with a length and without. The pairing alternates.
PAIRINGS = [("module", "sized bare"), ("bare", "sized module")]
RUNS = [(case, 1, how) for number, case in enumerate(CASES) for how in PAIRINGS[number % 2]]
RUNS += [("endless", 1, "module"), ("endless, limited", 1, "bare")]
RUNS += [("mid-epoch", 2, "module"), ("epoch end", 2, "module"), ("endless", 2, "module"), ("mid-epoch", 2, "bare")]


@pytest.mark.parametrize(
    ("case", "world_size", "how"), [run for run in RUNS if not ("endless" in run[0] and "sized" in run[2])]
)
def test_lightning_resumes_exactly(tmp_path, case, world_size, how):
    data = recipe(write(tmp_path / "data", [15 * world_size, 7 * world_size])).shuffle()
    data = data.repeat(None) if "endless" in case else data.with_length() if "sized" in how else data
    limits, saving = CASES[case]

    def run(output, resume=None):
        module = Module(case == "estimates")
        saver = ModelCheckpoint(tmp_path / output, "{step:02d}", save_top_k=-1, **saving)
        trainer = make_trainer(world_size, callbacks=saver, **limits)
        loader, validation = StatefulDataLoader(data, 4), StatefulDataLoader(range(12), 2)
        if "bare" in how:
            trainer.fit(module, loader, ckpt_path=resume)
        else:
            trainer.fit(module, datamodule=ResumableDataModule(loader, validation), ckpt_path=resume)
        assert all(len(each) in (4, 12 // world_size) for each in module.validated)
        return weights(module), module.seen

    whole = on_ranks(world_size, lambda _: run("a"))
    for checkpoint in sorted((tmp_path / "a").iterdir())[:2]:
        done = torch.load(checkpoint, weights_only=False)["seen"]
        assert on_ranks(world_size, lambda _: run("b", checkpoint)) == [(w, seen[done:]) for w, seen in whole]


def test_lengths_reach_the_trainer_and_validation_takes_several_loaders(tmp_path):
    def run(rank):
        module, trainer = Module(estimates=True), make_trainer(max_epochs=2, enable_checkpointing=False)
        loader = StatefulDataLoader(recipe(write(tmp_path, [15, 7])).with_length(), 4)
        validation = [StatefulDataLoader(range(5), 2), StatefulDataLoader(range(10, 17), 2)]
        trainer.fit(module, datamodule=ResumableDataModule(loader, validation))
        return module.estimate, trainer.num_val_batches, module.validated[1:]

    assert on_ranks(1, run) == [(12, [3, 4], [[*range(5), *range(10, 17)]] * 2)]


@pytest.mark.parametrize("how", ["bare", "module"])
def test_a_lenient_loader_goes_on_with_other_lanes(tmp_path, how):
    data = recipe(write(tmp_path / "data", [45, 7, 20]))

    def run(resume, **options):
        module, loader = Module(), StatefulDataLoader(data, 4, **options)
        trainer = make_trainer(
            max_epochs=1, callbacks=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
        )
        given = {"train_dataloaders": loader} if how == "bare" else {"datamodule": ResumableDataModule(loader)}
        trainer.fit(module, ckpt_path=resume, **given)
        return module.seen

    [head] = on_ranks(1, lambda _: run(None, lanes=2)[:7])
    [tail] = on_ranks(1, lambda _: run(tmp_path / "step=7.ckpt", lanes=5, strict=False))
    assert sorted(number for batch in head + tail for number in batch) == list(range(72))


@pytest.mark.parametrize("kind", ["stream", "map-style"])
def test_a_loader_that_lightning_rebuilds_gets_its_epoch(tmp_path, kind):
    data = recipe(write(tmp_path, [15, 7])) if kind == "stream" else [{"id": number} for number in range(22)]

    class Rebuilding(Module):
        def train_dataloader(self):
            return StatefulDataLoader(data, 4, shuffle=True)

    def run(rank):
        module = Rebuilding()
        make_trainer(
            max_epochs=4, reload_dataloaders_every_n_epochs=1 + (kind == "stream"), enable_checkpointing=False
        ).fit(module)
        return module.seen

    one_loader = StatefulDataLoader(data, 4, shuffle=True)
    assert on_ranks(1, run) == [[batch["id"].tolist() for _ in range(4) for batch in one_loader]]


@pytest.mark.parametrize("how", ["bare", "module"])
def test_epochs_of_another_length_than_was_counted_are_whole(tmp_path, how):
    data = recipe(write(tmp_path / "data", [45, 15])).filter(lambda _: torch.rand(()) < 0.5).with_length()
    one_loader = StatefulDataLoader(data, 2)
    epochs = [[batch["id"].tolist() for batch in one_loader] for _ in range(5)]
    assert min(map(len, epochs)) < len(one_loader) < max(map(len, epochs))

    def run(output, resume=None):
        module, loader, validation = Module(), StatefulDataLoader(data, 2), StatefulDataLoader(range(3))
        saver = ModelCheckpoint(tmp_path / output, "{epoch}", save_top_k=-1)
        trainer = make_trainer(max_epochs=5, num_sanity_val_steps=0, callbacks=saver)
        given = (loader, validation) if how == "bare" else (ResumableDataModule(loader, validation),)
        trainer.fit(module, *given, ckpt_path=resume)
        return module.seen, len(module.validated)

    assert on_ranks(1, lambda _: run("a")) == [(joined(epochs), 5)]
    assert on_ranks(1, lambda _: run("b", tmp_path / "a" / "epoch=1.ckpt")[0]) == [joined(epochs[2:])]


def test_one_batch_an_epoch_is_no_look_and_a_look_before_fit_is(tmp_path):
    data = recipe(write(tmp_path, [15, 7])).shuffle().with_length()

    def run(rank):
        module, loader = Module(), StatefulDataLoader(data, 4)
        next(iter(loader))
        make_trainer(max_epochs=3, limit_train_batches=1, enable_checkpointing=False).fit(module, loader)
        return module.seen

    one_loader = StatefulDataLoader(data, 4)
    assert on_ranks(1, run) == [[take(one_loader)[0]["id"] for _ in range(3)]]
