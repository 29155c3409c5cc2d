"""Walks over nested Arrow types and nested features, to ask whether one holds a certain kind at any depth.

The printed form of a type cannot answer that, because it also holds the names of fields, which users choose.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from datasets import LargeList, List


def types_within(*types: pa.DataType) -> Iterator[pa.DataType]:
    """These Arrow types, and every type inside them: ``list<string>`` gives itself and ``string``."""
    for arrow_type in types:
        yield arrow_type
        if isinstance(arrow_type, pa.DictionaryType):
            yield from types_within(arrow_type.value_type)
        elif isinstance(arrow_type, pa.BaseExtensionType):
            yield from types_within(arrow_type.storage_type)
        else:
            for index in range(arrow_type.num_fields):
                yield from types_within(arrow_type.field(index).type)


def features_within(feature: Any) -> Iterator[Any]:
    """This feature of datasets, and every feature inside it: ``List(Audio())`` gives itself and ``Audio()``."""
    yield feature
    if isinstance(feature, Mapping):
        for inner in feature.values():
            yield from features_within(inner)
    elif isinstance(feature, List | LargeList):
        yield from features_within(feature.feature)
    elif isinstance(feature, list | tuple):  # the older way to write a List
        yield from features_within(feature[0])
