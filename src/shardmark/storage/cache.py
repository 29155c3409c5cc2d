"""Fetched bytes on a local disk, shared by all processes that name the folder.

An entry is one fetched range as a plain file, whose name holds its offsets and its checksum. Nothing here can fail a
read: whatever is missing, damaged or cannot be written costs a fetch.
"""

import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from datasets.utils.py_utils import convert_file_size_to_int
from isal.isal_zlib import crc32

from shardmark.errors import summary
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

_STRETCH_BYTES = 64 << 20  # of a file share a folder, so that looking through one is quick
_DISK_BLOCK = 4096
_KEPT_SHARE = 0.9  # of the limit, after making room
_ENTRY_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{8})")


class Held(NamedTuple):
    """What the cache has at the start of a range. If that is nothing, a fetch should go up to ``gap_stop``."""

    data: bytes
    gap_stop: int


class DiskCache:
    """When it is full, the entries that were used longest ago go."""

    def __init__(self, folder: "str | os.PathLike[str]", size: int | str) -> None:
        self._root = Path(folder).expanduser().absolute() / "shardmark-ranges"
        try:
            self._limit = int(convert_file_size_to_int(size))
        except (AttributeError, ValueError):
            self._limit = 0
        if self._limit <= 0:
            raise ValueError(f'cache_size must be a number of bytes, or text such as "100GB", not {size!r}.')

    def read(self, file: File, start: int, stop: int) -> Held:
        folder = self._folder(file, start)
        stop = min(stop, _end_of_stretch(start))
        names = []
        with suppress(OSError):
            names = os.listdir(folder)
        for entry in filter(None, map(_ENTRY_NAME.fullmatch, names)):
            first, last = int(entry[1]), int(entry[2])
            if first <= start < last and (data := _read_entry(folder, entry[0], first)):
                return Held(data[start - first : stop - first], start)
            if start < first:
                stop = min(stop, first)
        return Held(b"", stop)

    def write(self, file: File, start: int, data: bytes, retrier: Retrier) -> None:
        if not file.version:
            retrier.warn("A server does not tell the versions of its files, so they are not kept in cache_dir.")
            return
        rest = memoryview(data)
        try:
            while part := rest[: _end_of_stretch(start) - start]:
                self._write_entry(self._folder(file, start), start, part)
                start, rest = start + len(part), rest[len(part) :]
        except OSError as error:
            retrier.warn(f"cache_dir cannot be written, so data is fetched again: {error.strerror or summary(error)}.")

    def _folder(self, file: File, offset: int) -> Path:
        """Equal files share their entries, wherever they are. A CRC is too short to stand for a file by itself."""
        is_hashed = file.content_id and not file.content_id.startswith("crc32c")
        identity = file.content_id if is_hashed else (file.url, file.content_id or file.version)
        key = hashlib.sha256(ascii((identity, file.size, offset // _STRETCH_BYTES)).encode()).hexdigest()
        return self._root / key[:32]

    def _write_entry(self, folder: Path, start: int, data: memoryview) -> None:
        if _on_disk(len(data)) > self._limit * _KEPT_SHARE:
            return
        draft = folder / uuid.uuid4().hex
        try:
            with self._lock() as counter:
                self._reserve(counter, _on_disk(len(data)))
                folder.mkdir(exist_ok=True)
                with draft.open("wb") as empty:  # at its full size, so that whoever makes room counts it
                    empty.truncate(len(data))
            with suppress(FileNotFoundError):  # it was removed to make room
                with draft.open("r+b") as entry:
                    entry.write(data)
                draft.rename(folder / _entry_name(folder, start, data))
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _lock(self) -> Iterator[int]:
        """Gives the descriptor of the file that counts the bytes in use. A kill releases the lock."""
        self._root.mkdir(parents=True, exist_ok=True)
        counter = os.open(self._root / "bytes", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(counter, fcntl.LOCK_EX)
            yield counter
        finally:
            fcntl.flock(counter, fcntl.LOCK_UN)  # closing is not enough if a fork has inherited the descriptor
            os.close(counter)

    def _reserve(self, counter: int, size: int) -> None:
        """Bytes are counted before they are written, so a kill leaves the count too high and never too low."""
        text = os.pread(counter, 20, 0)
        used = int(text) if len(text) == 20 and text.isdigit() else self._limit
        if used + size > self._limit:
            used = self._shrink_to(int(self._limit * _KEPT_SHARE) - size)
        os.pwrite(counter, b"%020d" % (used + size), 0)

    def _shrink_to(self, target: int) -> int:
        """Returns the bytes that stay in use."""
        entries = []
        for path in self._root.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.lstat()
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= target:
                break
            used -= size
            with suppress(OSError):  # the folder goes with its last entry
                path.unlink()
                path.parent.rmdir()
        return used


def _read_entry(folder: Path, name: str, start: int) -> bytes:
    """Empty if it is gone or damaged."""
    path = folder / name
    try:
        data = path.read_bytes()
    except OSError:
        return b""
    is_sound = name == _entry_name(folder, start, data)
    with suppress(OSError):  # the cache may be read-only
        if is_sound:
            os.utime(path)
        else:
            path.unlink()
    return data if is_sound else b""


def _entry_name(folder: Path, start: int, data: bytes | memoryview) -> str:
    checksum = crc32(data, crc32(f"{folder.name} {start}".encode()))
    return f"{start}-{start + len(data)}-{checksum:08x}"


def _end_of_stretch(offset: int) -> int:
    return offset - offset % _STRETCH_BYTES + _STRETCH_BYTES


def _on_disk(size: int) -> int:
    """With a block for its folder."""
    return size - size % _DISK_BLOCK + 2 * _DISK_BLOCK
