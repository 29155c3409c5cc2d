"""Finds the files that ``exclude=`` names. They keep their places, so every other row stays in its lane."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from shardmark.sources.source import Source


def exclude_files(sources: Sequence[Source], patterns: Sequence[str]) -> None:
    """A pattern is a file's name or URL, any end of its path, or a glob of those."""
    unmatched = set(patterns)
    for source in sources:
        names = [location.name for location in source.reader.listing.locations]
        matches = {pattern: [i for i, name in enumerate(names) if _matches(name, pattern)] for pattern in patterns}
        source.excluded = frozenset(file for files in matches.values() for file in files)
        unmatched -= {pattern for pattern, files in matches.items() if files}
        if source.excluded and not source.reader.reads_file_by_file:
            raise ValueError("datasets itself runs a part of this chain, so exclude= cannot leave its files out.")
    if unmatched:
        raise ValueError(f"exclude= names {sorted(unmatched)}, and the stream has no such file.")


def _matches(name: str, pattern: str) -> bool:
    is_literal = name == pattern or name.endswith(f"/{pattern}")
    return is_literal or fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")
