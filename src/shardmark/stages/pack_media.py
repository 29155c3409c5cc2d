"""Refuses rows that hold images, sounds or other inputs of a model, which ``pack`` would leave out unasked."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from datasets import Audio, Image, Video

from shardmark.pipeline.block import Block
from shardmark.pipeline.lane import Lane

MODEL_INPUTS = {
    *("pixel_values", "pixel_values_videos", "input_values", "input_features"),
    *("image", "images", "audio", "video"),
}
"""The usual names. After ``tokenize``, no other column is read only to see what it holds."""

_MEDIA_LIBRARIES = ("PIL.", "torchcodec.", "datasets.features.")


def check_features(features: Mapping[str, Any]) -> None:
    for name, feature in features.items():
        if isinstance(getattr(feature, "feature", feature), Image | Audio | Video) or hasattr(feature, "shape"):
            raise ValueError(_reason(name))


def check_rows(lane: Lane, block: Block, packed: list[str]) -> None:
    for name in block.column_names():
        if name in packed or (block.table is not None and not pa.types.is_nested(block.table[name].type)):
            continue
        values = block.column(name)[:1] if block.table is not None else [row.get(name) for row in block.data]
        for value, tag in zip(values, block.tags):
            if _is_model_input(name, value):
                raise lane.error(_reason(name), tag)


def _is_model_input(name: str, value: Any) -> bool:
    if value is None or isinstance(value, str | int | float):  # such as the path of an image
        return False
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        is_table = isinstance(first, list) and bool(first) and isinstance(first[0], list)
        return is_table or (isinstance(first, float) and name in MODEL_INPUTS) or _is_model_input(name, first)
    is_media = type(value).__module__.startswith(_MEDIA_LIBRARIES)
    return is_media or getattr(value, "ndim", 0) > 1 or name in MODEL_INPUTS


def _reason(name: str) -> str:
    return (
        f"pack keeps only what has one number for each token, so the column {name!r} would be lost. "
        "Remove it first, or name the columns to keep with pack(columns=[...])"
    )
