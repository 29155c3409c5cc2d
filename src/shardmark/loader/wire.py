"""How batches travel between the processes of one job. States never do."""

import io
import pickle
from typing import Any

import cloudpickle
import torch


class _TensorsAsBytes:
    """Shared memory costs about 2 ms a tensor, and torch's own pickling little less."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.requires_grad:
            try:
                return torch.from_numpy, (value.contiguous().numpy(),)
            except (TypeError, RuntimeError):  # a type that numpy lacks
                pass
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


class _Plain(_TensorsAsBytes, pickle.Pickler):
    pass


class _ByValue(_TensorsAsBytes, cloudpickle.Pickler):  # type: ignore[misc]
    pass


def dumps(value: Any) -> bytes:
    try:
        _Plain(buffer := io.BytesIO(), 5).dump(value)
    except (pickle.PicklingError, AttributeError):  # a class that was defined in a function or a notebook
        _ByValue(buffer := io.BytesIO(), 5).dump(value)
    return buffer.getvalue()


class Shipped:
    """Wraps what a worker starts with. A fork inherits it; other start methods get it with its lambdas."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(self.value))

    def __setstate__(self, data: bytes) -> None:
        self.value = pickle.loads(data)
