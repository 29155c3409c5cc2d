"""A foreign iterable's own state as plain JSON, and back, without pickle.

The tags are part of the state format.
"""

import base64
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


def encode(value: Any) -> Any:
    """Whatever JSON would change becomes a list that starts with its type. TypeError for any other object."""
    if isinstance(value, np.generic):
        return ["scalar", encode(np.asarray(value))]
    if isinstance(value, float):
        return ["float", value.hex()]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, torch.Tensor):
        return ["tensor", encode(value.detach().cpu().numpy())]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ["array", value.dtype.str, list(value.shape), encode(value.tobytes())]
    if isinstance(value, Mapping):
        return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
    if type(value) in _COLLECTIONS.values():
        is_plain = set(map(type, value)) <= {int, str}  # as in a sampler's long list of indices
        return [type(value).__name__, *(value if is_plain else map(encode, value))]
    raise TypeError(type(value).__name__)


def decode(value: Any) -> Any:
    """The inverse of ``encode``. What that cannot have written raises KeyError, TypeError or ValueError."""
    match value:
        case ["scalar", array]:
            return decode(array)[()]
        case ["float", text]:
            return float.fromhex(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["tensor", array]:
            return torch.from_numpy(decode(array))
        case ["array", dtype, shape, data]:
            return np.frombuffer(decode(data), dtype).reshape(shape).copy()
        case ["dict", *pairs]:
            return {decode(key): decode(item) for key, item in pairs}
        case [kind, *items]:
            return _COLLECTIONS[kind](map(decode, items))
    return value
