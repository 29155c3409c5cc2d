"""How batches travel between a rank and its own workers. They are pickled, as states and other ranks' never are."""

import pickle
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from shardmark.pipeline.media import reduce_decoder


class _TensorsAsBytes:
    """Shared memory costs about 2 ms a tensor, and torch's own pickling little less."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.requires_grad:
            try:
                array = value.contiguous().numpy()
                return _tensor_of, (array.shape, array.dtype.char, pickle.PickleBuffer(array.data))
            except (TypeError, RuntimeError):  # a type that numpy lacks
                pass
        if reduced := reduce_decoder(value):
            return reduced
        inherited = getattr(super(), "reducer_override", None)
        return inherited(value) if inherited else NotImplemented


def _tensor_of(shape: tuple[int, ...], dtype: str, data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


class _ByName(_TensorsAsBytes, pickle.Pickler):
    pass


class _ByValue(_TensorsAsBytes, cloudpickle.Pickler):  # type: ignore[misc]
    pass


def dumps(value: Any) -> bytes:
    return b"".join(dump_in_parts(value))


def dump_in_parts(value: Any) -> list[bytes]:
    """Large bytes among the values, such as images, become parts without being copied."""
    try:
        return _parts(_ByName, value)
    except (pickle.PicklingError, AttributeError):  # a class that was defined in a function or a notebook
        return _parts(_ByValue, value)


def _parts(pickler: type[pickle.Pickler], value: Any) -> list[bytes]:
    parts: list[bytes] = []
    # The memory of an array is copied, since the user's code may fill it again before it is sent.
    pickler(SimpleNamespace(write=lambda part: parts.append(_as_bytes(part))), 5).dump(value)
    return parts


def _as_bytes(part: Any) -> bytes:
    return bytes(part.raw() if isinstance(part, pickle.PickleBuffer) else part)
