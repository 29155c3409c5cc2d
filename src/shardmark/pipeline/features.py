"""Brings stored values to the types that a stream declares, with datasets' own casts.

A value's cast never depends on its neighbours, so it is the same wherever reading began.
"""

import copy
import json
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.json
from datasets import Features, Value
from datasets.features.features import cast_to_python_objects
from datasets.table import cast_array_to_feature
from pandas.io.json import ujson_dumps

from shardmark.pipeline.block import Data, Row
from shardmark.pipeline.nested import types_within
from shardmark.pipeline.tables import without_views

_PYTHON_TYPES = {"string": str, "large_string": str, "int64": int, "float64": float, "bool": bool}


class Caster:
    """Casts columns to the given features, and drops the columns whose names ``wants`` refuses.

    A column that the features have and the data lacks is filled with None. One that only the data has is dropped,
    unless it ``keeps_others``.
    """

    def __init__(
        self, features: Mapping[str, Any], wants: Callable[[str], bool] = lambda name: True, keeps_others: bool = False
    ) -> None:
        self._declared = set(features)
        self._wants = wants
        self._keeps_others = keeps_others
        self.features = Features({name: feature for name, feature in features.items() if wants(name)})
        self._types = {field.name: field.type for field in self.features.type}
        self._schema = pa.schema(self._types)
        self._unknown = {name for name, arrow_type in self._types.items() if _is_unknown(arrow_type)}
        self._with_json = {name for name, arrow_type in self._types.items() if _holds_json(arrow_type)}
        self._python_types = list(map(_python_type, self.features.values()))

    def keeping_others(self, wants: Callable[[str], bool]) -> "Caster":
        """A copy, which is quicker to make than a new one."""
        caster = copy.copy(self)
        caster._wants, caster._keeps_others = wants, True
        return caster

    def others_among(self, names: Iterable[str]) -> list[str]:
        """Those that are kept although the features lack them."""
        return [name for name in names if self._keeps_others and name not in self._declared and self._wants(name)]

    def table(self, table: pa.Table, left_alone: Collection[str] = ()) -> pa.Table:
        present = table.column_names
        others = self.others_among(present)
        if not self._types:
            return table.select(others)
        if table.schema.equals(self._schema):
            return pa.Table.from_arrays(table.columns, schema=self._schema)  # without the file's metadata
        stored = {name: table[name] if name in present else pa.nulls(len(table)) for name in self._types}
        cast = {name: each if name in left_alone else self._cast_array(name, each) for name, each in stored.items()}
        return pa.table(cast | {name: table[name] for name in others})

    def rows(self, rows: list[Row]) -> list[Row]:
        if self._fit_as_they_are(rows):
            return rows
        cast = self._declared_fields(rows)
        if cast is not rows and self._keeps_others and self.others_among(set().union(*rows)):
            for row, given in zip(cast, rows):
                row.update((name, given[name]) for name in self.others_among(given))
        return cast

    def _fit_as_they_are(self, rows: list[Row]) -> bool:
        """A quick test for the usual case: each row has just the declared fields, in order, with plain values."""
        count, values = len(rows), chain.from_iterable(map(dict.values, rows))
        if None in self._python_types or set(map(type, rows)) != {dict}:
            return False
        if list(chain.from_iterable(rows)) != list(self._types) * count:  # no row has a field twice, so each has all
            return False
        return list(map(type, values)) == self._python_types * count

    def _declared_fields(self, rows: list[Row]) -> list[Row]:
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
        return cast_array_to_feature(without_views(array), self.features[name])

    def _cast_values(self, name: str, values: list[Any]) -> list[Any]:
        feature = self.features[name]
        fitting = _python_type(feature)
        if set(map(type, values)) <= {fitting, type(None)}:
            return values
        arrow_type = self._types[name]
        if name in self._with_json:
            values = _as_json_text(feature, values)
        values = _ready_to_cast(values, arrow_type)
        if name in self._unknown:
            return [_with_all_fields(value, arrow_type) for value in values]
        if fitting is str:
            values = [ujson_dumps(value) if isinstance(value, dict) else value for value in values]
        try:
            return list(self._cast_array(name, _as_array(values)).to_pylist())
        except (pa.ArrowException, OverflowError, TypeError):
            with suppress(pa.ArrowException, OverflowError, TypeError):  # if this fails too, raise the cast's error
                return list(self._cast_array(name, _parse_as_json(values, arrow_type)).to_pylist())
            raise


def as_table(data: Data, caster: Caster | None = None) -> pa.Table:
    """Rows as columns, with the caster's types if there is one."""
    if not isinstance(data, list):
        return data
    if caster is None:
        return pa.Table.from_pylist(cast_to_python_objects(data, only_1d_for_numpy=True))
    names = [*caster.features, *caster.others_among(dict.fromkeys(chain.from_iterable(data)))]
    columns = {name: _as_array([row.get(name) for row in data]) for name in names}
    return caster.table(pa.table(columns))


def _python_type(feature: Any) -> type | None:
    """That of the values which need no cast to a feature."""
    return _PYTHON_TYPES.get(feature.dtype) if isinstance(feature, Value) else None


def _is_unknown(arrow_type: pa.DataType) -> bool:
    """Whether some part of a type was inferred from nothing but nulls or empty lists.

    Later rows may hold real values there, which a cast to null would refuse. So such a column is not cast.
    """
    return any(map(pa.types.is_null, types_within(arrow_type)))


def _with_all_fields(value: Any, arrow_type: pa.DataType) -> Any:
    """What a cast would do to the fields that a value lacks, at any depth."""
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        declared = {field.name: _with_all_fields(value.get(field.name), field.type) for field in arrow_type}
        return declared | {name: item for name, item in value.items() if name not in declared}
    if isinstance(value, list) and (pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)):
        return [_with_all_fields(item, arrow_type.value_type) for item in value]
    return value


def _holds_json(arrow_type: pa.DataType) -> bool:
    return any(isinstance(kind, pa.JsonType) for kind in types_within(arrow_type))


def _is_text(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def _as_json_text(feature: Any, values: list[Any]) -> list[Any]:
    """Encodes the fields whose feature is ``Json``. datasets gives that to fields of mixed types, and stores text.

    The import is here because older releases of datasets have neither that feature nor these helpers.
    """
    from datasets.utils.json import get_json_field_paths_from_feature, json_encode_field

    for path in get_json_field_paths_from_feature(feature):
        values = [json_encode_field(value, path) for value in values]
    return values


def _ready_to_cast(values: list[Any], arrow_type: pa.DataType) -> list[Any]:
    """Replaces, at any depth, two kinds of value that Arrow's casts refuse or get wrong.

    A time that is written as text, perhaps with a zone, is parsed. NaN, which is pandas' missing text, becomes None.
    """
    if _is_text(arrow_type):
        return [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    if pa.types.is_timestamp(arrow_type) and str in set(map(type, values)) <= {str, type(None)}:
        return list(_parse_as_json(values, arrow_type).to_pylist())
    if not any(_is_text(kind) or pa.types.is_timestamp(kind) for kind in types_within(arrow_type)):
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
    """Converts values by way of pyarrow's JSON reader, as datasets does when it reads a JSON file.

    That reader accepts times with a zone and integers beyond 64 bits, which pyarrow's casts refuse.
    """
    lines = "\n".join(json.dumps({"value": value}) for value in values).encode()
    parsing = pyarrow.json.ParseOptions(pa.schema({"value": arrow_type}), unexpected_field_behavior="error")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    return pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)["value"]


def _as_array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # a user's function may return images or tensors, which Arrow does not know
        return pa.array(cast_to_python_objects(values, only_1d_for_numpy=True))
