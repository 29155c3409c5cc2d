"""Finds the state in a framework's checkpoint. Nothing in a file is ever run or imported."""

import io
import json
import pickle
from collections import deque
from pathlib import Path
from typing import Any

import torch

from shardmark.checkpoint.encoding import KEYS, MAX_STATE_BYTES

_DISTRIBUTED = ".metadata"  # the index of torch.distributed.checkpoint
_NAMES = ("trainer_state.json", "dl_state_dict.bin", _DISTRIBUTED)
_TORCH_ENDINGS = (".bin", ".pt", ".pth")


def find_state(path: Path) -> Any:
    """In a JSON or torch file, or in the folder of a Trainer, accelerate or distributed checkpoint."""
    if path.is_dir():
        files = [path / name for name in _NAMES if (path / name).exists()]
        if not files:
            raise ValueError(f"{path} has no {' or '.join(_NAMES)}: name one checkpoint's folder.")
        path = files[0]
    if path.stat().st_size > 2 * MAX_STATE_BYTES:
        raise ValueError(f"{path} is too large to be a state.")
    if torch.__version__ < "2.6" and (path.name == _DISTRIBUTED or path.suffix in _TORCH_ENDINGS):
        raise ValueError(f"Before torch 2.6, a file such as {path} can run code when it is loaded. Upgrade torch.")
    try:
        pending, seen = deque([_read(path)]), {}
    except Exception:
        raise ValueError(f"{path} is neither JSON nor a torch file of plain data.") from None
    while pending:  # the state may be one entry of a checkpoint
        if isinstance(item := pending.popleft(), dict) and id(item) not in seen:
            if {"format", "detail"} <= item.keys():
                return item
            seen[id(item)] = item
            pending += item.values()
    raise ValueError(f"{path} holds no shardmark state.")


def _read(path: Path) -> Any:
    if path.name == _DISTRIBUTED:
        return _read_distributed(path)
    if path.suffix in _TORCH_ENDINGS:
        return torch.load(path, weights_only=True, map_location="cpu")
    return json.loads(path.read_bytes())


class _Inert(dict[Any, Any]):
    """Stands in for every class and function that a pickle names. It only keeps the attributes that it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.attributes = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("_Inert", (_Inert,), {})


def _read_distributed(index: Path) -> dict[str, Any]:
    """The index is a pickle that says where each entry lies. Those of a state are small torch files."""
    with index.open("rb") as file:
        entries = _InertUnpickler(file).load().attributes["storage_data"]
    places = {entry.attributes["fqn"]: place.attributes for entry, place in entries.items()}
    prefixes = [name.removesuffix("detail") for name in places if name.rpartition(".")[2] == "detail"]
    complete = [prefix for prefix in prefixes if all(prefix + key in places for key in KEYS)]
    return {prefix: {key: _read_entry(index.parent, places[prefix + key]) for key in KEYS} for prefix in complete}


def _read_entry(folder: Path, place: dict[str, Any]) -> Any:
    with (folder / Path(place["relative_path"]).name).open("rb") as file:
        file.seek(place["offset"])
        data = file.read(max(0, min(place["length"], 2 * MAX_STATE_BYTES)))
    return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
