"""Finds the files that ``exclude=`` and ``added=`` name. A pattern is a name or URL, an end of its path, or a glob."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from shardmark.sources.source import Source


def exclude_files(sources: Sequence[Source], patterns: Sequence[str]) -> None:
    """They keep their places, so every other row stays in its lane."""
    for source, named in zip(sources, _named_files(sources, patterns, "exclude")):
        source.excluded = frozenset().union(*named)
        if source.excluded and not source.described.reads_file_by_file:
            raise ValueError("datasets itself runs a part of this chain, so exclude= cannot leave its files out.")


def note_added_files(sources: Sequence[Source], patterns: Sequence[str]) -> None:
    for source, named in zip(sources, _named_files(sources, patterns, "added")):
        source.added = named


def _named_files(sources: Sequence[Source], patterns: Sequence[str], argument: str) -> list[list[frozenset[int]]]:
    """For each source and each pattern, the numbers of the files."""
    named = [[_files_named(source, pattern) for pattern in patterns] for source in sources]
    if unmatched := [pattern for number, pattern in enumerate(patterns) if not any(each[number] for each in named)]:
        raise ValueError(f"{argument}= names {sorted(unmatched)}, and the stream has no such file.")
    return named


def _files_named(source: Source, pattern: str) -> frozenset[int]:
    locations = source.described.listing.locations
    return frozenset(file for file, location in enumerate(locations) if _matches(location.name, pattern))


def _matches(name: str, pattern: str) -> bool:
    is_literal = name == pattern or name.endswith(f"/{pattern}")
    return is_literal or fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")
