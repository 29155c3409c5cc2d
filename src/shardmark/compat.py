"""Where the releases of torch that we support differ."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed import distributed_c10d


def store_of(group: Any) -> Any:
    """The key-value store of a process group. Newer releases have a method for it."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return distributed_c10d._get_process_group_store(group)


def has_store(group: Any) -> bool:
    """The ranks of MPI and of the fake backend share none."""
    return torch.distributed.get_backend(group) not in ("mpi", "fake")


def device_setter() -> Callable[[], None] | None:
    """What gives a new thread this one's device, or None where torch pins no memory. ``accelerator`` came with 2.6."""
    accelerator = getattr(torch, "accelerator", None)
    if accelerator is not None and hasattr(accelerator, "set_device_index"):
        is_available = accelerator.is_available() and accelerator.current_accelerator().type != "mps"
        return partial(accelerator.set_device_index, accelerator.current_device_index()) if is_available else None
    return partial(torch.cuda.set_device, torch.cuda.current_device()) if torch.cuda.is_available() else None
