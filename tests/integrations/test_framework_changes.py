"""Where the loader depends on a framework's internals, a release that changes them is refused with a clear error."""

import gc
import importlib
import weakref

import accelerate
import pytest
import torch
from accelerate import Accelerator
from support import on_ranks, take

from shardmark import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


def function_in(module_name, source):
    """A function as a later release might have it in that module."""
    return eval(source, {"__name__": module_name})


def test_one_process_saves_and_all_load_whatever_accelerate_calls_its_function(tmp_path):
    def run(rank):
        save = accelerate.accelerator.save_accelerator_state
        save.__code__ = save.__code__.replace(co_name="renamed")
        accelerator = Accelerator()
        loader = accelerator.prepare(StatefulDataLoader(range(40), 2))
        take(loader, 3)
        accelerator.save_state(tmp_path / str(rank))
        accelerator.wait_for_everyone()
        loader.skip(2)
        accelerator.load_state(tmp_path / "0")
        return (tmp_path / str(rank) / "dl_state_dict.bin").exists(), loader.stats()["step"]

    assert on_ranks(2, run) == [(True, 3), (False, 3)]


def test_the_hooks_do_not_keep_a_loader_alive():
    def run(rank):
        accelerator = Accelerator()
        loader = weakref.ref(accelerator.prepare(StatefulDataLoader(range(4))))
        accelerator.free_memory()
        gc.collect()
        return loader() is None

    assert on_ranks(1, run) == [True]


@pytest.mark.parametrize(
    "source",
    [
        "lambda self, loader: loader._is_accelerate_prepared",
        "lambda accelerator, loader, device_placement=None: loader._is_accelerate_prepared",
    ],
    ids=["no device_placement", "no method"],
)
def test_a_prepare_with_other_arguments_is_refused(source):
    def run(rank):
        with pytest.raises(RuntimeError, match="This release of accelerate"):
            function_in("accelerate.accelerator", source)(Accelerator(), StatefulDataLoader(range(4)))

    on_ranks(1, run)


def test_an_accelerator_that_lacks_a_setting_is_refused():
    def run(rank):
        accelerator = Accelerator()
        del accelerator.device_placement
        with pytest.raises(RuntimeError, match=r"This release of accelerate.*device_placement"):
            accelerator.prepare_data_loader(StatefulDataLoader(range(4)))

    on_ranks(1, run)


def test_no_function_of_accelerate_may_rebuild_the_loader():
    def run(rank):
        skip = accelerate.skip_first_batches
        skip.__code__ = skip.__code__.replace(co_name="renamed")
        for rebuild in (skip, accelerate.data_loader.prepare_data_loader):
            with pytest.raises(RuntimeError, match="would replace the StatefulDataLoader"):
                rebuild(StatefulDataLoader(range(4)))

    on_ranks(1, run)


def fit(package, loader, change=lambda trainer: None):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch.float()[:, None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(accelerator="cpu", max_steps=2, enable_checkpointing=False, **quiet)
    change(trainer)
    trainer.fit(Module(), loader)


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_loop_is_found_by_its_type_and_at_any_depth(name):
    package = importlib.import_module(name)

    class Loop(package.loops._FitLoop):
        pass

    class DeepLoader(StatefulDataLoader):
        def __iter__(self, depth=20):
            return self.__iter__(depth - 1) if depth else super().__iter__()

    def run(rank):
        loader = DeepLoader(range(8), 2)
        fit(package, loader, lambda trainer: setattr(trainer.fit_loop, "__class__", Loop))
        return loader._lightning is not None

    assert on_ranks(1, run) == [True]


def test_a_users_module_named_like_lightning_is_not_taken_for_it():
    first_batch = function_in("my_lightning_tools", "lambda self, loader: next(iter(loader))")
    assert first_batch(type("_FitLoop", (), {})(), StatefulDataLoader(range(4), 2)).tolist() == [0, 1]


@pytest.mark.parametrize("gone", ["_FitLoop", "_combined_loader_states_to_load"])
def test_a_lightning_that_lacks_what_we_use_is_refused(gone):
    package = importlib.import_module("lightning.pytorch")

    def remove(trainer):
        delattr(package.loops if gone == "_FitLoop" else trainer.fit_loop, gone)

    def run(rank):
        with pytest.raises(RuntimeError, match=f"This release of Lightning.*{gone}"):
            fit(package, StatefulDataLoader(range(8), 2), remove)

    on_ranks(1, run)
