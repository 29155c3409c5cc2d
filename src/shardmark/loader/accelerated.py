"""What ``accelerator.prepare(loader)`` needs of a loader. accelerate is imported only once it has called.

It would rebuild any DataLoader around its dataset, unless the loader says that it is prepared. Then it only keeps
track of it, so device placement, the end of the epoch and who saves are left to us.

It passes the loader nothing, so three properties look at their caller's frame. Its shared ``AcceleratorState`` would
not do: that lacks ``split_batches``, ``device_placement``, ``non_blocking`` and ``save_on_each_node``.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardmark.distributed.ranks import RankAndSize


class AcceleratedLoader:
    _accelerator: Any = None
    _device: Any = None
    # ``accumulate`` and ``gather_for_metrics`` read these two.
    end_of_dataloader = False
    remainder = -1

    @property
    def dataset(self) -> Any:
        """``skip_first_batches`` would build a plain loader around it, which knows nothing of ranks or states."""
        if sys._getframe(1).f_code.co_name == "skip_first_batches":
            raise TypeError(
                "skip_first_batches cannot wrap a StatefulDataLoader. After load_state it needs no skipping; "
                "otherwise call loader.skip(steps)."
            )
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, value: Any) -> None:
        vars(self)["dataset"] = value

    @property
    def _is_accelerate_prepared(self) -> bool:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader" and (accelerator := caller.f_locals.get("self")):
            self._prepare_for(accelerator, caller.f_locals.get("device_placement"))
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    @property
    def use_stateful_dataloader(self) -> bool:
        """All processes load the one file of ``save_state``. They would all write it too, and their states differ."""
        is_saving = sys._getframe(1).f_code.co_name == "save_accelerator_state"
        if not is_saving or self._accelerator is None:
            return True
        if self._accelerator.project_configuration.save_on_each_node:
            return bool(self._accelerator.is_local_main_process)
        return bool(self._accelerator.is_main_process)

    def _prepare_for(self, accelerator: Any, device_placement: bool | None) -> None:
        if accelerator.split_batches or accelerator.dispatch_batches:
            raise ValueError(
                "StatefulDataLoader splits the data itself, and batch_size is for one process. "
                "Turn split_batches and dispatch_batches off."
            )
        if device_placement is None:
            device_placement = accelerator.device_placement
        self._accelerator = accelerator
        self._device = accelerator.device if device_placement else None

    @contextmanager
    def _as_active_loader(self) -> Iterator[None]:
        self.end_of_dataloader = False
        self.remainder = -1
        gradients = self._accelerator and self._accelerator.gradient_state
        if gradients:
            gradients._add_dataloader(self)
        try:
            yield
        finally:
            if gradients and gradients.initialized:
                gradients._remove_dataloader(self)

    def _to_device(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        from accelerate.utils import send_to_device

        return send_to_device(batch, self._device, non_blocking=self._accelerator.non_blocking)


def rank_of(accelerator: Any, model_replicas: int = 1) -> RankAndSize:
    """The data rank and world size. In every layout that we know, neighbouring processes share a data rank.

    ``model_replicas`` is the size of a tensor parallelism that only the model knows of.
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
        # Its sp_size is no factor: DeepSpeed's Ulysses adapter takes a batch from each process, and shares them out.
        is_ulysses = getattr(config, "sp_backend", None) == "deepspeed"
        replicas *= config.cp_size * (1 if is_ulysses else getattr(config, "sp_size", 1))
        tensor = max(tensor, config.tp_size)
    elif plugin := getattr(state, "torch_tp_plugin", None):  # which older releases have instead
        tensor = max(tensor, plugin.tp_size)
    return int(replicas * tensor)
