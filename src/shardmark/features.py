"""Bringing stored values to the types that a stream declares, with datasets' own casts."""

import operator
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from datasets import Features
from datasets.features.features import cast_to_python_objects
from datasets.table import cast_array_to_feature

_PLAIN = {"string": str, "large_string": str, "int64": int, "float64": float, "bool": bool}


def is_open(arrow_type: pa.DataType) -> bool:
    """Whether a type was inferred from nulls or empty lists. It says nothing, so values stay as files hold them."""
    children = (arrow_type.field(i).type for i in range(arrow_type.num_fields))
    return bool(pa.types.is_null(arrow_type)) or any(map(is_open, children))


def _arrow(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # a function's images or tensors
        return pa.array(cast_to_python_objects(values, only_1d_for_numpy=True))


class Caster:
    """Casts columns to some features. A column that a file lacks is all None."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        self.features = Features(features)
        self._types = {field.name: field.type for field in self.features.type}
        self._open = {name for name, arrow_type in self._types.items() if is_open(arrow_type)}

    def table(self, table: pa.Table) -> pa.Table:
        present = table.column_names
        columns = {
            name: self._array(name, table[name] if name in present else pa.nulls(len(table))) for name in self._types
        }
        return pa.table(columns) if columns else table.select([])

    def rows(self, rows: list[Any]) -> list[Any]:
        names = list(self._types)
        given = [[row.get(name) for row in rows] for name in names]
        columns = list(map(self._values, names, given))
        if all(map(operator.is_, columns, given)) and all(list(row) == names for row in rows):
            return rows
        return [dict(zip(names, values)) for values in zip(*columns)] if names else [{} for _ in rows]

    def to_table(self, rows: list[Any]) -> pa.Table:
        return self.table(pa.table({name: _arrow([row.get(name) for row in rows]) for name in self._types}))

    def _array(self, name: str, array: Any) -> Any:
        if name in self._open or array.type == self._types[name]:
            return array
        return cast_array_to_feature(array, self.features[name])

    def _values(self, name: str, values: list[Any]) -> list[Any]:
        feature, kinds = self.features[name], set(map(type, values)) - {type(None)}
        plain = _PLAIN.get(getattr(feature, "dtype", "")) if type(feature).__name__ == "Value" else None
        if name in self._open or kinds <= {plain}:
            return values
        if "json" in str(self._types[name]):  # fields of mixed types are stored as JSON text
            return list(self.features.encode_column(values, name))
        return list(self._array(name, _arrow(values)).to_pylist())
