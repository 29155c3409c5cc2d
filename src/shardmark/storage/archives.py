"""The members of a tar or zip archive, in any compression. A cut or damaged archive raises, and never just ends."""

import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from shardmark.storage.compression import CORRUPT_STREAM, Members

CORRUPT_ARCHIVE: Any = (tarfile.TarError, zipfile.BadZipFile, *CORRUPT_STREAM)
ZIP_MAGIC = b"PK\x03\x04"
_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MAGICS |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)}
_OCTAL = re.compile(rb"[0-7]+")
_TIMES_ONLY = re.compile(rb"(?:\d+ [mac]time=[\d.]+\n)+\0*")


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
    return (member for member in members if not member.name.rpartition("/")[2].startswith((".", "__")))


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
            for name, data in _files_in(archive, plain):
                yield Member(name, data, raw.tell() if codec else archive.offset, not codec)
            if archive.offset == start:  # tarfile takes a damaged header for the end, so each next round looks at it
                raise tarfile.ReadError("a header is damaged")
            plain.seek(archive.offset)


def _files_in(archive: Any, plain: BinaryIO) -> Iterator[tuple[str, bytes]]:
    """Their names and bytes. tarfile is slow, so it gets only the headers that are not plain ones."""
    while member := archive.next():
        archive.members.clear()
        if member.isreg():
            yield member.name, _content(archive, member, plain)
        if not archive.pax_headers:
            yield from _plain_files(archive, plain)
        plain.seek(archive.offset - 1)  # so that tarfile checks that the member in front is whole


def _plain_files(archive: Any, plain: BinaryIO) -> Iterator[tuple[str, bytes]]:
    """The ordinary files that follow each other from the archive's offset on. It moves that offset past each."""
    plain.seek(archive.offset)
    padding = 0  # after the last file
    while True:
        block, header_bytes = plain.read(padding + tarfile.BLOCKSIZE)[padding:], tarfile.BLOCKSIZE
        if _is_short_extension(block) and _TIMES_ONLY.fullmatch(plain.read(tarfile.BLOCKSIZE)):
            block, header_bytes = plain.read(tarfile.BLOCKSIZE), 3 * tarfile.BLOCKSIZE
        if not (header := _plain_header(block)):
            return
        name, size = header
        data, padding = _read_exactly(plain, size), -size % tarfile.BLOCKSIZE
        archive.offset += header_bytes + size + padding
        yield name, data


def _plain_header(block: bytes) -> tuple[str, int] | None:
    """The name and the size of an ordinary file, if this is the header of one."""
    if block[156:157] != tarfile.REGTYPE or not _has_its_checksum(block) or block[345] or not block[:100].isascii():
        return None
    name, size = block[:100].partition(b"\0")[0].decode(), block[124:136].strip(b" \0")
    return (name, int(size, 8)) if _OCTAL.fullmatch(size) else None


def _is_short_extension(block: bytes) -> bool:
    """Python's writer puts such a header in front of each member whose time has a fraction."""
    return block[156:157] == tarfile.XHDTYPE and block[124:132] == b"00000000" and _has_its_checksum(block)


def _has_its_checksum(block: bytes) -> bool:
    """That is the sum of a header's bytes, with spaces in its own place. Adler-32 holds such a sum of 256 bytes."""
    own = block[148:156]
    total = (zlib.adler32(block[:256], 0) & 0xFFFF) + (zlib.adler32(block[256:], 0) & 0xFFFF)
    return len(block) == tarfile.BLOCKSIZE and own[:7] == b"%06o\0" % (total - sum(own) + 8 * ord(" "))


def _read_exactly(plain: BinaryIO, size: int) -> bytes:
    data = plain.read(size)
    if len(data) < size:
        raise tarfile.ReadError("unexpected end of data")
    return data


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
    return _read_exactly(plain, member.size)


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
