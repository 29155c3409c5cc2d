"""What the migration of states of order 1 must ask of datasets' private names."""

from shardmark.formats.reader import Reader
from shardmark.hf import tree


def files_of_shards(reader: Reader) -> list[int] | None:
    """The file that order 1 read as each shard, or None if that was the file of the same number.

    Under a shuffle, datasets 4 has leaves that permute their files, and order 1 did not undo that.
    """
    if reader.access() != "replaying":  # then datasets did not read the files
        return None
    fallback = getattr(reader, "_fallback", reader)  # that of the JSON reader, for files that hold an array
    leaf = getattr(getattr(fallback, "shards", None), "_step", None)
    if leaf is None or not tree.kind_of(leaf).startswith("ShuffledDataSources"):
        return None
    numbers: dict[str, list[int]] = {}
    for number, location in enumerate(tree.locations_of(leaf)):
        numbers.setdefault(location.url, []).append(number)
    return [numbers[location.url].pop(0) for location in tree.locations_of(leaf.shard_data_sources(1, 0))]
