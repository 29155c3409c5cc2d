"""How samples travel between ranks: as MessagePack, which holds values and nothing that could run.

Whatever MessagePack would change becomes a list that starts with its type.
"""

import datetime
import sys
from typing import Any

import msgspec
import numpy as np
import torch

_PLAIN = {type(None), bool, float, str, bytes}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_TIMES: dict[str, Any] = {"date": datetime.date, "time": datetime.time, "datetime": datetime.datetime}
_ARRAY_KINDS = "biufcSUMm"  # and no objects or records
_TENSOR_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
_TENSOR_TYPES = {f"torch.{name}": getattr(torch, name) for name in _TENSOR_NAMES.split()}
_INTEGERS = range(-(2**63), 2**63)


def encode(value: Any) -> bytes | None:
    """None if it holds anything but plain data, times, arrays, tensors and images."""
    try:
        return msgspec.msgpack.encode(_pack(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def decode(message: bytes) -> Any:
    """The inverse of ``encode``. What that cannot have written raises ValueError."""
    try:
        return _unpack(msgspec.msgpack.decode(message))
    except Exception as error:
        raise ValueError(f"the message is malformed: {type(error).__name__}") from None


def _pack(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is int and value in _INTEGERS):
        return value
    if kind is int:
        return ["int", hex(value)]
    if kind is dict:
        return ["dict", _pack(list(value)), _pack(list(value.values()))]
    if kind in _COLLECTIONS.values():
        kinds = set(map(type, value))
        is_flat = kinds <= _PLAIN or (kinds == {int} and min(value) in _INTEGERS and max(value) in _INTEGERS)
        return [kind.__name__, is_flat, list(value if is_flat else map(_pack, value))]
    if kind in _TIMES.values() and getattr(value, "tzinfo", None) is None:
        return [kind.__name__, value.isoformat()]
    if kind is torch.Tensor and value.is_cpu and str(value.dtype) in _TENSOR_TYPES and not value.requires_grad:
        return [
            "tensor",
            str(value.dtype),
            list(value.shape),
            value.flatten().contiguous().view(torch.uint8).numpy().data,
        ]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, list(value.shape), value.tobytes()]
    images: Any = sys.modules.get("PIL.Image")
    if images and isinstance(value, images.Image):
        return ["image", value.mode, value.size, value.tobytes(), value.getpalette(), _pack(value.info)]
    raise TypeError(kind.__name__)


def _unpack(value: Any) -> Any:
    match value:
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["dict", keys, values]:
            return dict(zip(_unpack(keys), _unpack(values), strict=True))
        case ["list" | "tuple" | "set" as name, bool(is_flat), list(items)]:
            return _COLLECTIONS[name](items if is_flat else map(_unpack, items))
        case ["date" | "time" | "datetime" as name, str(text)]:
            return _TIMES[name].fromisoformat(text)
        case ["tensor", str(name), list(shape), bytes(data)]:
            dtype = _TENSOR_TYPES[name]
            flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
            return flat.reshape(shape)
        case ["array" | "scalar" as name, str(dtype), list(shape), bytes(data)] if np.dtype(dtype).kind in _ARRAY_KINDS:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if name == "array" else array[()]
        case ["image", str(mode), [int(width), int(height)], bytes(data), palette, info]:
            return _image(mode, width, height, data, palette, _unpack(info))
        case list() | dict() | msgspec.msgpack.Ext():
            raise ValueError
    return value


def _image(mode: str, width: int, height: int, data: bytes, palette: Any, info: Any) -> Any:
    """From bare pixels, so no decoder of a file format sees them."""
    from PIL import Image

    if max(1, width) * max(1, height) > 8 * len(data) + 1:
        raise ValueError
    image = Image.frombytes(mode, (width, height), data)
    if palette:
        image.putpalette(palette)
    image.info = dict(info)
    return image
