"""Files on a disk. None stays open between two reads, so any number of them can be in use."""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shardmark.checkpoint.state import Content
from shardmark.order.seeds import digest
from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier

_SAMPLED_FILES = 256
_SAMPLES = 512  # in all of those
_SAMPLE_BYTES = 4096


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
            announce_read(local.fileno(), stop, stop - start)
        self.check(file)
        yield data

    def check(self, file: File) -> None:
        """Call it after reading."""
        status = os.stat(file.url)
        if (status.st_size, status.st_mtime_ns) != (file.size, self._modified.setdefault(file.url, status.st_mtime_ns)):
            raise changed(file)


def announce_read(descriptor: int, start: int, size: int) -> None:
    """A slow or mounted disk then fetches these bytes ahead."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def content_of(files: Sequence[File]) -> Content:
    """A disk gives no id of a file's bytes, and a copy has other times. So a fixed amount of the bytes is sampled."""
    sampled = files[:: math.ceil(len(files) / _SAMPLED_FILES)]
    checksums = [_checksum(file, max(2, _SAMPLES // len(sampled))) for file in sampled]
    if len(sampled) == len(files):
        return Content("local", digest(checksums), "")
    return Content("local", digest(checksums), "", times=(_digest_of_times(sampled), _digest_of_times(files)))


def _checksum(file: File, samples: int) -> int | None:
    """Of so many stretches, from a file's first bytes to its last."""
    last_start = max(0, file.size - _SAMPLE_BYTES)
    samples = min(samples, 2 + last_start // _SAMPLE_BYTES)
    starts = (last_start * number // (samples - 1) for number in range(samples))
    with suppress(OSError), open(file.url, "rb", buffering=0) as local:  # reading it will name any fault
        checksum = 0
        for start in starts:
            local.seek(start)
            checksum = zlib.crc32(local.read(_SAMPLE_BYTES), checksum)
        return checksum
    return None


def _digest_of_times(files: Sequence[File]) -> str:
    return digest([file.store._modified.get(file.url) for file in files if isinstance(file.store, LocalStore)])
