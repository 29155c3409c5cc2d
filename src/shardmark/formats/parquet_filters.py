"""Identifies a condition of ``filters=`` in a state. Its text cannot, since pyarrow shortens a long set of values."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmark.checkpoint.fingerprint import DIGEST_OF
from shardmark.order.seeds import digest


def as_condition(filters: Any) -> Any:
    return pq.filters_to_expression(filters) if isinstance(filters, list) else filters


def options_of(condition: Any) -> dict[str, str]:
    """pyarrow pickles a condition as a table, whose one row has all its values."""
    if condition is None:
        return {}
    _, (pickled,) = condition.__reduce__()
    table = pa.ipc.open_file(pickled).read_all()
    without_sets = re.sub(r"value_set=.*?null_matching_behavior", "", str(condition), flags=re.DOTALL)
    return {f"{DIGEST_OF}filters": digest(without_sets, [_describe(column[0].as_py()) for column in table])}


def _describe(value: Any) -> str:
    """The members of a set have no order."""
    if isinstance(value, dict):
        return ascii([_describe(each) for each in value.values()])
    return ascii(sorted(map(ascii, value)) if isinstance(value, list) else value)
