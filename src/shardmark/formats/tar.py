"""WebDataset shards. datasets makes a row of the members that have one key."""

import re
import tarfile
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmark.errors import DataError, summary
from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece
from shardmark.formats.reader import FILE_START, FilePiece, Footprint, Offset, Reading, StreamFiles
from shardmark.formats.tar_samples import RowMaker, Sample
from shardmark.pipeline.block import Block
from shardmark.storage.archives import CORRUPT_ARCHIVE, ZIP_MAGIC, Member, read_members
from shardmark.storage.fetch import read_range
from shardmark.storage.local import LocalStore
from shardmark.storage.local_reads import read_directly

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
        maker = RowMaker(self.stream.builder, reading.span.file)
        for samples in self._groups(reading):
            last = samples[-1].members[-1]
            load = partial(self._load, reading, maker, samples, row)
            row += len(samples)
            stop = max(begin + 1, last.stop)
            yield byte_piece(begin, stop, len(samples), load, Offset(stop, row) if last.can_go_on_there else FILE_START)
            begin = stop

    def _groups(self, reading: Reading) -> Iterator[list[Sample]]:
        def read(raw: BinaryIO) -> Iterator[list[Sample]]:
            yield from _in_groups(read_members(raw, reading.offset.byte), self.piece_bytes())

        file = self.files[reading.span.file]
        if isinstance(file.store, LocalStore) and reading.retrier.kept is None:
            yield from read_directly(file, reading.retrier, read)
        else:
            with reading.open(file) as raw:
                yield from read(raw)

    def _load(
        self, reading: Reading, maker: RowMaker, samples: list[Sample], row: int, indices: NDArray[np.intp] | None
    ) -> Block:
        first_code = reading.first_code() + row
        block = Block([], [])
        for index in range(len(samples)) if indices is None else indices.tolist():
            try:
                made = maker.rows_of(samples[index])
                block.data += made
                block.tags += [first_code + index] * len(made)
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                reason = f"the sample {samples[index].key!r} does not decode: {summary(error)}"
                fault = DataError(reason, self.name(reading.span.file), row + index)
                block.skips += (self.policy.reject(fault, reading.lane.branch),)
        return block


def _in_groups(members: Iterator[Member], piece_bytes: int) -> Iterator[list[Sample]]:
    """The samples of each piece. Those in front of a fault come first, and then the error."""
    samples: list[Sample] = []
    of_last_key: list[Member] = []  # which are a whole sample only once another has begun
    last_key, nbytes = "", 0
    try:
        for member in members:
            if not (named := _KEY.fullmatch(member.name)):  # datasets leaves out a member that has no ending
                continue
            if named[1] != last_key and of_last_key:
                samples.append(Sample(last_key, of_last_key))
                of_last_key = []
                if nbytes >= piece_bytes:
                    yield samples
                    samples, nbytes = [], 0
            of_last_key.append(member)
            last_key = named[1]
            nbytes += tarfile.BLOCKSIZE + len(member.data)
    except CORRUPT_ARCHIVE:
        yield from filter(None, [samples])
        raise
    if of_last_key:
        yield [*samples, Sample(last_key, of_last_key)]
