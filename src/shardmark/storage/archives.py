"""The members of a tar or zip archive, in any compression. A cut or damaged archive raises, and never just ends."""

import io
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from shardmark.storage.compression import CORRUPT_STREAM, Members

CORRUPT_ARCHIVE: Any = (tarfile.TarError, zipfile.BadZipFile, *CORRUPT_STREAM)
ZIP_MAGIC = b"PK\x03\x04"
_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MAGICS |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)}
_BLOCK = tarfile.BLOCKSIZE
_HEADER = struct.Struct("100s 24x 12s 12x 8s c 188x ?")  # name, size, checksum, type, and a prefix's first byte
_LONGEST_READ = 256 << 20
_OCTAL = b"01234567"
_TIMES_ONLY = re.compile(rb"(?:\d+ [mac]time=[\d.]+\n)+\0*")


class Member(msgspec.Struct, gc=False):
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
            members = _files_in(archive, plain)
            yield from (Member(each.name, each.data, raw.tell(), False) for each in members) if codec else members
            if archive.offset == start:  # tarfile takes a damaged header for the end, so each next round looks at it
                raise tarfile.ReadError("a header is damaged")
            plain.seek(archive.offset)


def _files_in(archive: Any, plain: BinaryIO) -> Iterator[Member]:
    """As if ``plain`` were the file. tarfile is slow, so it gets only the headers that are not plain ones."""
    while member := archive.next():
        archive.members.clear()
        if member.isreg():
            yield Member(member.name, _content(archive, member, plain), archive.offset, True)
        if not archive.pax_headers:
            yield from _plain_files(archive, plain)
        plain.seek(archive.offset - 1)  # so that tarfile checks that the member in front is whole


def _plain_files(archive: Any, plain: BinaryIO) -> Iterator[Member]:
    """The ordinary files that follow each other from the archive's offset on. It moves that offset past each."""
    plain.seek(archive.offset)
    padding = 0  # after the last file
    while header := _plain_header(plain.read(padding + _BLOCK)[padding:]):
        name, size, kind = header
        header_bytes = _BLOCK
        if kind == tarfile.XHDTYPE:  # Python's writer adds one for each member whose time has a fraction
            has_times_only = size < _BLOCK and _TIMES_ONLY.fullmatch(plain.read(_BLOCK))
            if not has_times_only or not (header := _plain_header(plain.read(_BLOCK))):
                return
            name, size, kind = header
            header_bytes = 3 * _BLOCK
        if kind != tarfile.REGTYPE:
            return
        data, padding = _read_exactly(plain, size), -size % _BLOCK
        archive.offset += header_bytes + size + padding
        yield Member(name, data, archive.offset, True)


def _plain_header(block: bytes) -> tuple[str, int, bytes] | None:
    """The name, the size and the type in a header, if it is written in the usual way and has the right checksum.

    That is the sum of its bytes, with spaces in the checksum's own place. Adler-32 holds such a sum of ASCII text.
    """
    if len(block) < _BLOCK or not block.isascii():
        return None
    name, size, checksum, kind, has_prefix = _HEADER.unpack_from(block)
    total = (zlib.adler32(block, 0) & 0xFFFF) - sum(checksum) + 8 * ord(" ")
    if has_prefix or checksum[:7] != b"%06o\0" % total or not (size := size.strip(b" \0")) or size.strip(_OCTAL):
        return None
    return name.partition(b"\0")[0].decode(), int(size, 8), kind


def _read_exactly(plain: BinaryIO, size: int) -> bytes:
    if size > _LONGEST_READ:  # which takes its memory first, and a damaged header may claim any size
        return b"".join(_read_exactly(plain, min(_LONGEST_READ, left)) for left in range(size, 0, -_LONGEST_READ))
    data = plain.read(size)
    if len(data) < size:
        raise tarfile.ReadError("unexpected end of data")
    return data


def _skip_zeros(plain: BinaryIO) -> bool:
    """Pass over the marks of an archive's end. Returns whether anything follows them."""
    while block := plain.read(_BLOCK):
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
            if not (data := self._raw.read(tarfile.RECORDSIZE if self._raw.tell() else _BLOCK)):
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
