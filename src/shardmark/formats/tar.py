"""WebDataset shards. The standard library reads the members, and datasets makes a row of those with one key."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece
from shardmark.formats.reader import FILE_START, FilePiece, Footprint, Offset, Reading, StreamFiles
from shardmark.pipeline.block import Block
from shardmark.storage.fetch import read_range

_KEY = re.compile(r"((?:.*/)?[^.]+)\.[^/]*")
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ")


class _Member(NamedTuple):
    key: str
    name: str
    data: bytes
    stop: int  # the byte of the file after it


class TarReader(ByteRangeReader):
    """A resume seeks in a plain shard. A compressed one is decompressed from its top, but not decoded again."""

    kind = "webdataset"

    @classmethod
    def create(cls, stream: StreamFiles) -> "TarReader | None":
        return cls(stream) if stream.format == "WebDataset" else None

    def can_seek(self) -> bool:
        """datasets also takes zip archives as shards, and those are left to it."""
        return not read_range(self.files[0], 0, 4, self.retrier()).startswith(b"PK\x03\x04")

    def footprint(self, file: int) -> Footprint:
        return super().footprint(file)._replace(expansion=1.2)

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        begin, row = reading.offset
        with reading.open(self.files[reading.span.file]) as raw:
            raw.seek(begin)
            is_plain = bool(begin) or not raw.read(6).startswith(_COMPRESSED)
            raw.seek(begin)
            for samples in _in_groups(_members(raw, is_plain), self.piece_bytes()):
                stop = samples[-1][-1].stop
                load = partial(self._load, reading, samples, row)
                row += len(samples)
                stop = max(begin + 1, stop)
                yield byte_piece(begin, stop, len(samples), load, Offset(stop, row) if is_plain else FILE_START)
                begin = stop

    def _load(
        self, reading: Reading, samples: list[list[_Member]], row: int, indices: NDArray[np.intp] | None
    ) -> Block:
        file, block = reading.span.file, Block([], [])
        for index in range(len(samples)) if indices is None else indices.tolist():
            try:
                block.data.append(self.stream.builder.sample_of(file, [(m.name, m.data) for m in samples[index]]))
                block.tags.append(reading.first_code() + row + index)
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                reason = f"the sample {samples[index][0].key!r} does not decode: {summary(error)}"
                block.skips += (
                    self.policy.reject(DataError(reason, self.name(file), row + index), reading.lane.branch),
                )
        return block


def _members(raw: BinaryIO, is_plain: bool) -> Iterator[_Member]:
    """The members that datasets uses: plain files that have an extension and are not hidden."""
    with tarfile.open(fileobj=raw, mode="r:" if is_plain else "r|*") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            key = _KEY.fullmatch(member.name)
            is_hidden = posixpath.basename(member.name).startswith((".", "__"))
            if key and member.isreg() and not is_hidden:
                data = _content(archive, member, raw if is_plain else None)
                yield _Member(key[1], member.name, data, archive.offset if is_plain else raw.tell())
        if is_plain:  # tarfile takes a damaged or cut header for the end
            raw.seek(archive.offset)
            if any(raw.read(tarfile.BLOCKSIZE)):
                raise tarfile.ReadError(f"the header at byte {archive.offset} is damaged")


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, plain: BinaryIO | None) -> bytes:
    """A member's bytes. They are read straight from an uncompressed file if possible, which saves two copies."""
    if plain is None or member.issparse():
        return archive.extractfile(member).read()  # type: ignore[union-attr]
    plain.seek(member.offset_data)
    data = plain.read(member.size)
    if len(data) < member.size:
        raise tarfile.ReadError("unexpected end of data")
    return data


def _in_groups(members: Iterator[_Member], piece_bytes: int) -> Iterator[list[list[_Member]]]:
    """The samples of each piece. Those in front of a fault come first, and then the error."""
    samples: list[list[_Member]] = []
    nbytes = 0
    try:
        for _, group in groupby(members, key=lambda member: member.key):
            samples.append(list(group))
            nbytes += sum(tarfile.BLOCKSIZE + len(member.data) for member in samples[-1])
            if nbytes >= piece_bytes:
                yield samples
                samples, nbytes = [], 0
    except (tarfile.TarError, EOFError):
        yield from filter(None, [samples])
        raise
    yield from filter(None, [samples])
