"""What ``accelerator.prepare(loader)`` needs of a loader. accelerate is imported only once it has called.

It would rebuild any DataLoader around its dataset, unless the loader says that it is prepared. Then it only keeps
track of it, so device placement, the end of the epoch and who saves are left to us.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Accelerated:
    _accelerator: Any = None
    _device: Any = None
    end_of_dataloader = False
    remainder = -1

    @property
    def _is_accelerate_prepared(self) -> bool:
        # The one moment at which accelerate touches us, and it passes no arguments: take them from its frame.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader" and (accelerator := caller.f_locals.get("self")):
            if accelerator.split_batches or accelerator.dispatch_batches:
                raise ValueError(
                    "StatefulDataLoader splits the data itself, and batch_size is for one process. "
                    "Turn split_batches and dispatch_batches off."
                )
            placement = caller.f_locals.get("device_placement")
            self._accelerator = accelerator
            self._device = (
                accelerator.device if (accelerator.device_placement if placement is None else placement) else None
            )
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    @property
    def use_stateful_dataloader(self) -> bool:
        """All processes load the one file of ``save_state``. They would all write it too, and their states differ."""
        saving = sys._getframe(1).f_code.co_name == "save_accelerator_state"
        if not saving or self._accelerator is None:
            return True
        every_node = self._accelerator.project_configuration.save_on_each_node
        return bool(self._accelerator.is_local_main_process if every_node else self._accelerator.is_main_process)

    @contextmanager
    def _active(self) -> Iterator[None]:
        """``accumulate`` and ``gather_for_metrics`` read ``end_of_dataloader`` and ``remainder`` of this loader."""
        self.end_of_dataloader, self.remainder = False, -1
        gradients = self._accelerator and self._accelerator.gradient_state
        if gradients:
            gradients._add_dataloader(self)
        try:
            yield
        finally:
            if gradients and gradients.initialized:
                gradients._remove_dataloader(self)

    def _placed(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        from accelerate.utils import send_to_device

        return send_to_device(batch, self._device, non_blocking=self._accelerator.non_blocking)


def data_seat(accelerator: Any) -> tuple[int, int]:
    """The data rank and world size: under tensor or context parallelism, neighbouring processes share one."""
    config = getattr(accelerator, "parallelism_config", None)
    replicas = config.non_data_parallel_size if config else 1
    return accelerator.process_index // replicas, accelerator.num_processes // replicas
