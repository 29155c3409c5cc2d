"""The options of datasets' builders whose effects our own readers know."""

import dataclasses
from typing import Any

_OF_EVERY_BUILDER = "name version data_dir data_files description features"
_BY_FORMAT = {
    "Parquet": "batch_size columns filters fragment_scan_options on_bad_files",
    "Json": "encoding encoding_errors field use_threads block_size chunksize newlines_in_values on_mixed_types "
    "parse_agent_traces",
    "Text": "encoding encoding_errors chunksize keep_linebreaks sample_by",
    "Csv": "sep delimiter header names column_names index_col usecols prefix mangle_dupe_cols engine converters "
    "true_values false_values skipinitialspace skiprows nrows na_values keep_default_na na_filter verbose "
    "skip_blank_lines thousands decimal lineterminator quotechar quoting escapechar comment encoding dialect "
    "error_bad_lines warn_bad_lines skipfooter doublequote memory_map float_precision chunksize encoding_errors "
    "on_bad_lines date_format",
}


def are_known(format: str, config: Any) -> bool:
    """Any other option must be at its default, which in a later release of datasets keeps the rows as they were."""
    known = f"{_OF_EVERY_BUILDER} {_BY_FORMAT.get(format, '')}".split()
    others = (field for field in dataclasses.fields(config) if field.name not in known)
    return all(repr(getattr(config, field.name)) == repr(_default_of(field)) for field in others)


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
