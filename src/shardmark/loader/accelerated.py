"""What ``accelerator.prepare(loader)`` needs of a loader. accelerate is imported only once it has called the loader.

accelerate builds a new DataLoader around the dataset of each one that it prepares, and the new one could not resume.
So our loader says that it is prepared already. accelerate then only adds it to its list of loaders, and three jobs are
left to us: moving batches to the device, marking the end of the epoch, and choosing the process that saves the state.

Two properties here look at their caller's frame, because accelerate has no hook for what they need. Each says why.
"""

import sys
from functools import partial
from types import FrameType
from typing import Any

from shardmark.distributed.ranks import RankAndSize


class AcceleratedLoader:
    _accelerator: Any = None
    _device: Any = None
    _state_file: "_StateFile | None" = None
    # accelerate's ``accumulate`` and ``gather_for_metrics`` read these two.
    end_of_dataloader = False
    remainder = -1
    drop_last: bool

    @property
    def _endless(self) -> bool:
        raise NotImplementedError

    def _take_data_seed(self, seed: int) -> None:
        raise NotImplementedError

    @property
    def dataset(self) -> Any:
        """The dataset, for any caller but the functions of accelerate that would build a plain loader around it.

        A plain loader knows nothing of ranks or states. ``skip_first_batches`` builds one without calling any hook, and
        reads only attributes that other code reads too. So the caller's frame is the only way to notice it.
        """
        caller = sys._getframe(1)
        if caller.f_code.co_name == "skip_first_batches":
            raise TypeError(
                "skip_first_batches cannot wrap a StatefulDataLoader. After load_state it needs no skipping; "
                "otherwise call loader.skip(steps)."
            )
        if _module_of(caller) == "accelerate.data_loader":  # where accelerate builds all its loaders
            raise RuntimeError(
                f"accelerate's {caller.f_code.co_name} would replace the StatefulDataLoader with a loader that cannot "
                "resume. Use accelerator.prepare(loader). If you did, upgrade shardmark or install an older accelerate."
            )
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, value: Any) -> None:
        vars(self)["dataset"] = value

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Always true. ``Accelerator.prepare_data_loader`` reads it, and that is all that a loader sees of ``prepare``.

        accelerate passes the loader nothing, so we take the accelerator from the caller's frame. The shared
        ``AcceleratorState`` is no substitute: it lacks ``split_batches``, ``device_placement`` and the hooks.
        """
        caller = sys._getframe(1)
        accelerator = caller.f_locals.get("self")
        if _is_accelerator(accelerator) and "device_placement" in caller.f_locals:
            try:
                self._prepare_for(accelerator, caller.f_locals["device_placement"])
            except AttributeError as error:  # accelerate would swallow it, and take the loader for unprepared
                raise _unknown_accelerate(str(error)) from error
        elif _module_of(caller).partition(".")[0] == "accelerate":
            raise _unknown_accelerate(f"its {caller.f_code.co_name} has no Accelerator or no device_placement")
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    @property
    def use_stateful_dataloader(self) -> bool:
        """accelerate's ``save_state`` and ``load_state`` pass over a loader for which this is false."""
        return self._state_file is None or self._state_file.is_used_here

    def _prepare_for(self, accelerator: Any, device_placement: bool | None) -> None:
        refuse_other_batches(accelerator, has_short_last_step=not self.drop_last and not self._endless)
        config = accelerator.dataloader_config
        if config.use_seedable_sampler and config.data_seed is not None:
            self._take_data_seed(config.data_seed)
        if device_placement is None:
            device_placement = accelerator.device_placement
        if accelerator is not self._accelerator:  # one call of ``prepare`` comes here twice
            self._state_file = self._state_file or _StateFile()
            self._state_file.register_hooks(accelerator)
        self._accelerator = accelerator
        self._device = accelerator.device if device_placement else None

    def _become_active_loader(self) -> None:
        """For the length of a loop, make this the loader whose ``end_of_dataloader`` accelerate looks at.

        It is no context manager, since in Python 3.10 a ``break`` through one would keep the loader alive in a cycle.
        """
        self.end_of_dataloader = False
        self.remainder = -1
        if self._accelerator:
            self._accelerator.gradient_state._add_dataloader(self)

    def _stop_being_active_loader(self, accelerator: Any) -> None:
        """``accelerator`` is the one that it had when the loop began."""
        if accelerator and accelerator.gradient_state.initialized:
            accelerator.gradient_state._remove_dataloader(self)

    def _to_device(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        from accelerate.utils import send_to_device

        return send_to_device(batch, self._device, non_blocking=self._accelerator.non_blocking)


class _StateFile:
    """Decides whether this process takes part when accelerate saves or loads the file that holds a loader's state.

    Every process loads that one file. Left alone, accelerate would also have every process write it, at the same time
    and with different contents. This is apart from the loader so that the hooks do not keep it and its workers alive.
    """

    def __init__(self) -> None:
        self.is_used_here = True

    def register_hooks(self, accelerator: Any) -> None:
        accelerator.register_save_state_pre_hook(partial(self._before_saving, accelerator))
        accelerator.register_load_state_pre_hook(self._before_loading)

    def _before_saving(self, accelerator: Any, *unused: Any) -> None:
        if accelerator.project_configuration.save_on_each_node:
            self.is_used_here = bool(accelerator.is_local_main_process)
        else:
            self.is_used_here = bool(accelerator.is_main_process)

    def _before_loading(self, *unused: Any) -> None:
        self.is_used_here = True


def refuse_other_batches(accelerator: Any, has_short_last_step: bool) -> None:
    """Raise for the settings of accelerate that ask for other batches than the loader gives."""
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise ValueError(
            "StatefulDataLoader splits the data itself, and batch_size is for one process. "
            "Turn split_batches and dispatch_batches off."
        )
    if not accelerator.even_batches and accelerator.num_processes > 1 and has_short_last_step:
        raise ValueError(
            "StatefulDataLoader gives all processes batches of one size, for which it repeats under one sample a "
            "process in an epoch's last step. Leave even_batches on: gather_for_metrics drops those repeats."
        )


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_accelerator(value: object) -> bool:
    accelerate = sys.modules.get("accelerate")
    return accelerate is not None and isinstance(value, accelerate.Accelerator)


def _unknown_accelerate(difference: str) -> RuntimeError:
    return RuntimeError(
        f"This release of accelerate prepares loaders in a way that shardmark does not know: {difference}. "
        "Upgrade shardmark, or install an older accelerate."
    )


def rank_of(accelerator: Any, model_replicas: int = 1) -> RankAndSize:
    """This process's data rank, and the number of data ranks.

    Under model parallelism, several processes must get the same batches, and so share a data rank. In every layout that
    we know, they have consecutive indices. ``model_replicas`` is the size of a tensor parallelism that was set up on
    the model, of which the accelerator knows nothing.
    """
    replicas = max(_count_replicas(accelerator), model_replicas)
    if accelerator.num_processes % replicas:
        raise ValueError(
            f"{accelerator.num_processes} processes do not divide into model-parallel groups of {replicas}."
        )
    return accelerator.process_index // replicas, accelerator.num_processes // replicas


def _count_replicas(accelerator: Any) -> int:
    """How many processes must get the same batches."""
    state = accelerator.state
    deepspeed = getattr(getattr(state, "deepspeed_plugin", None), "deepspeed_config", {})
    stages = deepspeed.get("pipeline", {}).get("stages", 1)
    if accelerator.distributed_type == "MEGATRON_LM" or stages != 1:
        raise ValueError(
            "The data rank under Megatron-LM or DeepSpeed's pipelines is not known to shardmark. Pass rank= and "
            "world_size=, or the data-parallel group as group=, to StatefulDataLoader."
        )
    tensor = deepspeed.get("tensor_parallel", {}).get("autotp_size") or 1
    replicas = deepspeed.get("sequence_parallel_size", 1)
    if config := getattr(accelerator, "parallelism_config", None):
        # With DeepSpeed's sequence parallelism (Ulysses), sp_size does not count. Each process reads its own batch, and
        # DeepSpeed then shares those batches out among the processes.
        is_ulysses = getattr(config, "sp_backend", None) == "deepspeed"
        replicas *= config.cp_size * (1 if is_ulysses else getattr(config, "sp_size", 1))
        tensor = max(tensor, config.tp_size)
    elif plugin := getattr(state, "torch_tp_plugin", None):  # older releases have no parallelism_config
        tensor = max(tensor, plugin.tp_size)
    return int(replicas * tensor)
