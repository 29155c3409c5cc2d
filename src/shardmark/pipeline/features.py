"""Brings stored values to the types that a stream declares, with datasets' own casts.

A value's cast never depends on its neighbours, so it is the same wherever reading began.
"""

import json
import math
import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.json
from datasets import Features
from datasets.features.features import cast_to_python_objects
from datasets.table import cast_array_to_feature
from pandas.io.json import ujson_dumps

from shardmark.pipeline.block import Data, Row

_PYTHON_TYPES = {"string": str, "large_string": str, "int64": int, "float64": float, "bool": bool}


class Caster:
    """Casts columns to some features, or to those of them that are wanted. A column that a file lacks is all None."""

    def __init__(self, features: Mapping[str, Any], wants: Callable[[str], bool] = lambda name: True) -> None:
        self.features = Features({name: feature for name, feature in features.items() if wants(name)})
        self._types = {field.name: field.type for field in self.features.type}
        self._unknown = {name for name, arrow_type in self._types.items() if _is_unknown(arrow_type)}

    def table(self, table: pa.Table, left_alone: Collection[str] = ()) -> pa.Table:
        if not self._types:
            return table.select([])
        present = table.column_names
        stored = {name: table[name] if name in present else pa.nulls(len(table)) for name in self._types}
        return pa.table(
            {name: each if name in left_alone else self._cast_array(name, each) for name, each in stored.items()}
        )

    def rows(self, rows: list[Row]) -> list[Row]:
        names = list(self._types)
        if not names:
            return [{} for _ in rows]
        stored = [list(map(operator.methodcaller("get", name), rows)) for name in names]
        cast = list(map(self._cast_values, names, stored))
        unchanged = all(map(operator.is_, cast, stored))
        if unchanged and set(map(tuple, rows)) <= {tuple(names)}:
            return rows
        return [dict(zip(names, values)) for values in zip(*cast)]

    def _cast_array(self, name: str, array: Any) -> Any:
        if name in self._unknown or array.type == self._types[name]:
            return array
        return cast_array_to_feature(array, self.features[name])

    def _cast_values(self, name: str, values: list[Any]) -> list[Any]:
        feature = self.features[name]
        fitting = _PYTHON_TYPES.get(feature.dtype) if type(feature).__name__ == "Value" else None
        if set(map(type, values)) <= {fitting, type(None)}:
            return values
        arrow_type = self._types[name]
        values = _ready_to_cast(_as_json_text(feature, values) if "json" in str(arrow_type) else values, arrow_type)
        if name in self._unknown:
            return values
        if fitting is str:
            values = [ujson_dumps(value) if isinstance(value, dict) else value for value in values]
        try:
            return list(self._cast_array(name, _as_array(values)).to_pylist())
        except (pa.ArrowException, OverflowError, TypeError):
            with suppress(pa.ArrowException, OverflowError, TypeError):  # the first error says more
                return list(self._cast_array(name, _parse_as_json(values, arrow_type)).to_pylist())
            raise


def as_table(data: Data, caster: Caster | None = None) -> pa.Table:
    """Rows as columns, with the caster's types if there is one."""
    if not isinstance(data, list):
        return data
    if caster is None:
        return pa.Table.from_pylist(cast_to_python_objects(data, only_1d_for_numpy=True))
    columns = {name: _as_array([row.get(name) for row in data]) for name in caster.features}
    return caster.table(pa.table(columns))


def _is_unknown(arrow_type: pa.DataType) -> bool:
    """Whether a type was inferred from nulls or empty lists. It says nothing, so values stay as files hold them."""
    children = (arrow_type.field(i).type for i in range(arrow_type.num_fields))
    return bool(pa.types.is_null(arrow_type)) or any(map(_is_unknown, children))


def _as_json_text(feature: Any, values: list[Any]) -> list[Any]:
    """Fields of mixed types are stored as JSON text. A release of datasets that has them has these helpers."""
    from datasets.utils.json import get_json_field_paths_from_feature, json_encode_field

    for path in get_json_field_paths_from_feature(feature):
        values = [json_encode_field(value, path) for value in values]
    return values


def _ready_to_cast(values: list[Any], arrow_type: pa.DataType) -> list[Any]:
    """Mends, at any depth, what a cast refuses or garbles: times with a zone, and pandas' NaN for a missing text."""
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    if pa.types.is_timestamp(arrow_type) and str in set(map(type, values)) <= {str, type(None)}:
        return list(_parse_as_json(values, arrow_type).to_pylist())
    if not any(name in str(arrow_type) for name in ("string", "timestamp")):
        return values
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        lists = [each for each in values if isinstance(each, list)]
        items = iter(_ready_to_cast(list(chain.from_iterable(lists)), arrow_type.value_type))
        return [list(islice(items, len(each))) if isinstance(each, list) else each for each in values]
    if pa.types.is_struct(arrow_type):
        values = [dict(each) if isinstance(each, dict) else each for each in values]
        for field in arrow_type:
            owners = [each for each in values if isinstance(each, dict) and field.name in each]
            for owner, item in zip(owners, _ready_to_cast([each[field.name] for each in owners], field.type)):
                owner[field.name] = item
    return values


def _parse_as_json(values: list[Any], arrow_type: pa.DataType) -> Any:
    """pyarrow's JSON reader, which datasets uses, takes times with a zone and huge integers. Its casts do not."""
    lines = "\n".join(json.dumps({"value": value}) for value in values).encode()
    parsing = pyarrow.json.ParseOptions(pa.schema({"value": arrow_type}), unexpected_field_behavior="error")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    return pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)["value"]


def _as_array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # a function's images or tensors
        return pa.array(cast_to_python_objects(values, only_1d_for_numpy=True))
