"""datasets reads any text as CSV, and we must give its rows. But we can say when they look misread."""

import re

import pyarrow as pa

from shardmark.storage.retry import Retrier

OPTIONS_HINT = (
    "For another separator, a title above the header or spaces around names, "
    "give load_dataset sep=, skiprows= or skipinitialspace=."
)
_MISREAD_COLUMN = re.compile(r"[;\t]|^\s|\s$|^Unnamed: [1-9]|^__index_level_")


def check_csv(table: pa.Table, retrier: Retrier) -> None:
    names = table.column_names
    if any(map(_MISREAD_COLUMN.search, names)):
        retrier.warn(f"A CSV file has the columns {names!r:.200}, so its header may be misread. {OPTIONS_HINT}")
    has_floats = any(map(pa.types.is_floating, table.schema.types))
    if has_floats and all(column.null_count for column in table.columns):
        empty = [column.is_null().to_numpy() for column in table.columns]
        if any(map(all, zip(*empty))):
            retrier.warn(
                "A CSV file has rows of nothing but separators. They are rows of None, and pandas reads the integers "
                "near them as floats. Remove those rows from the file."
            )
