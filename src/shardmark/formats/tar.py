"""WebDataset shards. datasets makes a row of the members that have one key."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece
from shardmark.formats.reader import FILE_START, FilePiece, Footprint, Offset, Reading, StreamFiles
from shardmark.pipeline.block import Block
from shardmark.storage.archives import CORRUPT_ARCHIVE, ZIP_MAGIC, Member, read_members
from shardmark.storage.fetch import read_range

_KEY = re.compile(r"((?:.*/)?[^.]+)\.[^/]*")


class TarReader(ByteRangeReader):
    """A resume seeks in a plain shard. A compressed one is decompressed from its top, but not decoded again."""

    kind = "webdataset"
    local_threads = 0

    @classmethod
    def create(cls, stream: StreamFiles) -> "TarReader | None":
        return cls(stream) if stream.format == "WebDataset" and stream.codecs == {""} else None

    def can_seek(self) -> bool:
        """datasets also takes zip archives as shards, and those are left to it."""
        return not read_range(self.files[0], 0, 4, self.retrier()).startswith(ZIP_MAGIC)

    def footprint(self, file: int) -> Footprint:
        return super().footprint(file)._replace(expansion=1.2)

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        begin, row = reading.offset
        with reading.open(self.files[reading.span.file]) as raw:
            for samples in _in_groups(read_members(raw, begin), self.piece_bytes()):
                _, _, stop, is_plain = samples[-1][-1]
                load = partial(self._load, reading, samples, row)
                row += len(samples)
                stop = max(begin + 1, stop)
                yield byte_piece(begin, stop, len(samples), load, Offset(stop, row) if is_plain else FILE_START)
                begin = stop

    def _load(self, reading: Reading, samples: list[list[Member]], row: int, indices: NDArray[np.intp] | None) -> Block:
        file, block = reading.span.file, Block([], [])
        first_code = reading.first_code() + row
        picked = range(len(samples)) if indices is None else indices.tolist()
        with suppress(Exception):  # then they are tried one by one
            rows = self.stream.builder.samples_of(file, [member[:2] for index in picked for member in samples[index]])
            if len(rows) == len(picked):  # two with one key may have come to lie side by side
                return Block(rows, [first_code + index for index in picked])
        for index in picked:
            try:
                block.data += self.stream.builder.samples_of(file, [member[:2] for member in samples[index]])
                block.tags.append(first_code + index)
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                reason = f"the sample {_key_of(samples[index][0])!r} does not decode: {summary(error)}"
                block.skips += (
                    self.policy.reject(DataError(reason, self.name(file), row + index), reading.lane.branch),
                )
        return block


def _key_of(member: Member) -> str:
    """Empty for a member without an ending, which datasets leaves out."""
    found = _KEY.fullmatch(member.name)
    return found[1] if found else ""


def _in_groups(members: Iterator[Member], piece_bytes: int) -> Iterator[list[list[Member]]]:
    """The samples of each piece. Those in front of a fault come first, and then the error."""
    samples: list[list[Member]] = []
    sample: list[Member] = []  # which is whole only once another has begun
    last_key, nbytes = "", 0
    try:
        for member in members:
            if not (key := _key_of(member)):
                continue
            if key != last_key and sample:
                samples.append(sample)
                sample = []
                if nbytes >= piece_bytes:
                    yield samples
                    samples, nbytes = [], 0
            sample.append(member)
            last_key = key
            nbytes += tarfile.BLOCKSIZE + len(member.data)
    except CORRUPT_ARCHIVE:
        yield from filter(None, [samples])
        raise
    if sample:
        yield [*samples, sample]
