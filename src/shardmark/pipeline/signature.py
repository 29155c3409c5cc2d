"""Tells whether two processes have the same samples, without sending them."""

import hashlib
import pickle
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from shardmark.pipeline.media import reduce_decoder


class _ByValue(pickle.Pickler):
    """Its output is only hashed. It leaves out what differs between processes, such as a tensor's address."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return tuple, ((str(value.dtype), tuple(value.shape), data),)
        if isinstance(value, type | FunctionType) and "<" in value.__qualname__:  # it cannot be imported
            return str, (value.__qualname__,)
        return reduce_decoder(value) or NotImplemented


def sign(values: object) -> str | None:
    """A digest that is equal only for equal values, or None if they cannot be pickled."""
    hashed = hashlib.blake2b(digest_size=8)
    pickler = _ByValue(SimpleNamespace(write=hashed.update), 4)
    pickler.fast = True  # or it would matter which equal values are one object
    try:
        pickler.dump(values)
    except Exception:
        return None
    return hashed.hexdigest()
