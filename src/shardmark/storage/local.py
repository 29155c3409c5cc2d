"""Files on a disk. None stays open between two reads, so any number of them can be in use."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier


class LocalStore(Store):
    def __init__(self) -> None:
        self._modified: dict[str, int] = {}  # by path, as first seen

    def __reduce__(self) -> Any:
        return LocalStore, ()  # another machine's copies of the files have other times

    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        files = []
        for location in locations:
            status = retrier.call(location.name, partial(os.stat, location.url))
            self._modified[location.url] = status.st_mtime_ns
            files.append(location.found_in(self, status.st_size))
        return files

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        with open(file.url, "rb", buffering=0) as local:
            local.seek(start)
            data = local.read(stop - start)
        self.check(file)
        yield data

    def check(self, file: File) -> None:
        """Call it after reading."""
        status = os.stat(file.url)
        if (status.st_size, status.st_mtime_ns) != (file.size, self._modified.setdefault(file.url, status.st_mtime_ns)):
            raise changed(file)
