"""Fetched bytes on a local disk, shared by all processes that name the folder.

An entry is one fetched range as a plain file, whose name holds its offsets and its checksum. Nothing here can fail a
read: whatever is missing, damaged or cannot be written costs a fetch. No process ever waits for another.
"""

import hashlib
import os
import re
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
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
_HEX_NAME = re.compile(r"[0-9a-f]{32}")  # of a folder, or of an entry that is being written
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)
_THREAD_LOCKS: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is taken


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
            names = os.listdir(folder) if _is_own_folder(self._root) and _is_own_folder(folder) else []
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
            _make_private(self._root)
            with _THREAD_LOCKS.setdefault(os.getpid(), threading.Lock()):
                self._reserve(_on_disk(len(data)))
                _make_private(folder)
                entry = open(draft, "xb", opener=_open_privately)  # noqa: SIM115
                entry.truncate(len(data))  # at its full size, so that whoever makes room counts it
            with entry:
                entry.write(data)
            draft.rename(folder / _entry_name(folder, start, data))
        except FileNotFoundError:  # it was removed to make room
            pass
        finally:
            draft.unlink(missing_ok=True)

    def _reserve(self, size: int) -> None:
        """The length of one file counts the disk blocks in use, since processes can append to it without a lock.

        They are counted before they are written, so a kill leaves the count too high and not too low.
        """
        with open(self._root / "blocks", "ab", buffering=0, opener=_open_privately) as counter:
            counter.write(bytes(size // _DISK_BLOCK))
            blocks = counter.tell()
            if blocks * _DISK_BLOCK > self._limit or blocks == size // _DISK_BLOCK:  # or the count is new
                used = self._shrink_to(int(self._limit * _KEPT_SHARE) - size) + size
                added_meanwhile = max(0, os.fstat(counter.fileno()).st_size - blocks)
                counter.truncate(used // _DISK_BLOCK + added_meanwhile)

    def _shrink_to(self, target: int) -> int:
        """Returns the bytes that stay in use."""
        entries = sorted(self._entries())
        used = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if used <= target:
                break
            used -= size
            with suppress(OSError):  # the folder goes with its last entry
                path.unlink()
                path.parent.rmdir()
        return used

    def _entries(self) -> Iterator[tuple[int, int, Path]]:
        """When each was used, its size and its path. Only what we could have written counts, and not behind a link."""
        for folder in self._root.iterdir():
            with suppress(FileNotFoundError):
                is_ours = _HEX_NAME.fullmatch(folder.name) and _is_own_folder(folder)
                for path in folder.iterdir() if is_ours else ():
                    with suppress(FileNotFoundError):
                        status = path.lstat()
                        if _ENTRY_NAME.fullmatch(path.name) or _HEX_NAME.fullmatch(path.name):
                            yield status.st_mtime_ns, _on_disk(status.st_size), path


def _is_own_folder(path: Path) -> bool:
    """Not a link, and not another user's, who could read what goes in and choose what comes out."""
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == getattr(os, "geteuid", lambda: status.st_uid)()


def _make_private(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_own_folder(folder):
        raise PermissionError(0, "a folder in it is a link, or belongs to another user")
    with suppress(PermissionError):  # some mounts have no modes
        folder.chmod(0o700)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_LINK, 0o600)


def _read_entry(folder: Path, name: str, start: int) -> bytes:
    """Empty if it is gone or damaged."""
    path = folder / name
    try:
        data = path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else b""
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
