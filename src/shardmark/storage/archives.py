"""The members of a tar or zip archive, in any compression. A cut or damaged archive raises, and never just ends."""

import io
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from shardmark.storage.compression import CORRUPT_STREAM, Members

CORRUPT_ARCHIVE: Any = (tarfile.TarError, zipfile.BadZipFile, *CORRUPT_STREAM)
ZIP_MAGIC = b"PK\x03\x04"
_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MAGICS |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)}


class Member(NamedTuple):
    name: str
    data: bytes
    stop: int  # the byte of the file up to which it has been read
    can_go_on_there: bool  # which it can in a plain tar file


def read_members(raw: BinaryIO, start: int = 0) -> Iterator[Member]:
    """The members that datasets uses: plain files that are not hidden. ``start`` is a member's ``stop``."""
    raw.seek(start)
    magic = b"" if start else raw.read(10)
    raw.seek(start)
    codec = next((codec for prefix, codec in _MAGICS.items() if magic.startswith(prefix)), None)
    members = _zip_members(raw) if magic.startswith(ZIP_MAGIC) else _tar_members(raw, codec)
    return (member for member in members if not posixpath.basename(member.name).startswith((".", "__")))


def _zip_members(raw: BinaryIO) -> Iterator[Member]:
    with zipfile.ZipFile(raw) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield Member(member.filename, archive.read(member), member.header_offset + member.compress_size, False)


def _tar_members(raw: BinaryIO, codec: str | None) -> Iterator[Member]:
    """Of all the archives in a file, as ``cat`` joins them."""
    plain: Any = _Decompressed(raw, codec) if codec else raw
    while _skip_zeros(plain):
        start = plain.tell()
        with tarfile.open(fileobj=plain, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isreg():
                    data = _content(archive, member, plain)
                    yield Member(member.name, data, raw.tell() if codec else archive.offset, not codec)
            if archive.offset == start:  # tarfile takes a damaged header for the end, so each next round looks at it
                raise tarfile.ReadError("a header is damaged")
            plain.seek(archive.offset)


def _skip_zeros(plain: BinaryIO) -> bool:
    """Pass over the marks of an archive's end. Returns whether anything follows them."""
    while block := plain.read(tarfile.BLOCKSIZE):
        if any(block):
            plain.seek(plain.tell() - len(block))
            return True
    return False


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, plain: BinaryIO) -> bytes:
    """A member's bytes. They are read straight from the file if possible, which saves two copies."""
    if member.issparse():
        return archive.extractfile(member).read()  # type: ignore[union-attr]
    plain.seek(member.offset_data)
    data = plain.read(member.size)
    if len(data) < member.size:
        raise tarfile.ReadError("unexpected end of data")
    return data


class _Decompressed:
    """A file that seeks forwards, and back by up to a tar record.

    How far it has read the raw file after each member decides the order of a run. So it reads one block, and then one
    record at a time, only when it must.
    """

    def __init__(self, raw: BinaryIO, codec: str) -> None:
        self._raw = raw
        self._members = Members(codec)
        self._held = bytearray()
        self._held_from = self._position = 0

    def read(self, size: int) -> bytes:
        stop = self._position + size
        while self._held_from + len(self._held) < stop:
            if not (data := self._raw.read(tarfile.RECORDSIZE if self._raw.tell() else tarfile.BLOCKSIZE)):
                self._members.check_end()
                break
            self._held += self._members.feed(data)
        data = bytes(memoryview(self._held)[self._position - self._held_from : stop - self._held_from])
        self._position += len(data)
        passed = min(len(self._held), max(0, self._position - tarfile.RECORDSIZE - self._held_from))
        del self._held[:passed]
        self._held_from += passed
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if position < self._held_from:
            raise tarfile.ReadError("a header is damaged")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
