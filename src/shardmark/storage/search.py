"""Finds files by their names, folders or globs, for data that ``load_dataset`` does not resolve."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from glob import has_magic
from typing import Any

from fsspec.core import url_to_fs

from shardmark.storage.files import Location
from shardmark.storage.retry import Retrier
from shardmark.storage.web import is_served

_WEB = ("http", "https")


class FileSearch:
    """It lists each folder once, so that a look for the files beside 60,000 others takes few requests."""

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._folders: dict[str, set[str] | None] = {}  # their files' names; None if a folder may not be listed

    def find(self, pattern: Location, is_wanted: Callable[[str], bool]) -> list[Location]:
        """A file, all that a glob matches, or those in a folder and below it whose names are wanted. Sorted."""
        if not pattern.protocol:
            pattern = replace(pattern, url=os.path.abspath(os.path.expanduser(pattern.url)))
        if pattern.protocol in _WEB or self._is_named_file(pattern):
            return [pattern] if self.exists(pattern) else []
        filesystem, path = _file_system(pattern)
        if has_magic(path):
            found = self._retrier.call(pattern.name, partial(filesystem.glob, path, detail=True))
            paths = [each for each, entry in found.items() if entry["type"] != "directory"]
        else:
            found = self._retrier.call(pattern.name, partial(_below, filesystem, path))
            paths = [each for each in found if is_wanted(each) and "/." not in each.removeprefix(path)]
        prefix = f"{pattern.protocol}://" if pattern.protocol else ""
        return [replace(pattern, url=prefix + each) for each in sorted(paths)]

    def beside(self, file: Location, old_ending: str, new_ending: str) -> Location | None:
        """The file that has the same name but for its ending, if there is one."""
        path, mark, query = file.url.partition("?") if file.protocol in _WEB else (file.url, "", "")
        other = replace(file, url=path.removesuffix(old_ending) + new_ending + mark + query)
        return other if self.exists(other) else None

    def exists(self, file: Location) -> bool:
        if not file.protocol:
            return os.path.isfile(file.url)
        if file.protocol in _WEB:
            return self._retrier.call(file.name, partial(is_served, file, self._retrier))
        folder, name = posixpath.split(file.url)
        if folder not in self._folders:
            self._folders[folder] = self._retrier.call(file.name, partial(_names_beside, file))
        names = self._folders[folder]
        return name in names if names is not None else self._retrier.call(file.name, partial(_is_readable, file))

    def _is_named_file(self, pattern: Location) -> bool:
        """A local name may hold brackets, and still be no glob."""
        return (not pattern.protocol or not has_magic(pattern.url)) and self.exists(pattern)


def _file_system(location: Location) -> tuple[Any, str]:
    filesystem, path = url_to_fs(location.url, **location.options)
    return filesystem, path.rstrip("/")


def _below(filesystem: Any, folder: str) -> list[str]:
    try:
        return list(filesystem.find(folder))
    except (FileNotFoundError, PermissionError):
        return []


def _names_beside(file: Location) -> set[str] | None:
    filesystem, path = _file_system(file)
    try:
        entries = filesystem.ls(posixpath.dirname(path), detail=True)
    except (FileNotFoundError, PermissionError, ValueError):  # the last is for what lies above a repo of the Hub
        return None
    return {posixpath.basename(entry["name"]) for entry in entries if entry["type"] != "directory"}


def _is_readable(file: Location) -> bool:
    """Without the right to list, a bucket denies access to a missing key."""
    filesystem, path = _file_system(file)
    try:
        return bool(filesystem.info(path)["type"] != "directory")
    except (FileNotFoundError, PermissionError):
        return False
