"""Any other stream, read by datasets itself. A resume replays the current shard."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats.csv_checks import OPTIONS_HINT, check_csv
from shardmark.formats.listed import RowList, identify
from shardmark.formats.reader import Access, Footprint, Reader, Reading, UnreadableFile
from shardmark.formats.sequential import Chunk, Stride
from shardmark.order.seeds import derive_seed
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.node import Blocks
from shardmark.pipeline.seeding import seeded
from shardmark.storage.cache import DiskCache
from shardmark.storage.files import Location
from shardmark.storage.listing import Listing
from shardmark.storage.relay import relay
from shardmark.storage.retry import is_network_error

_ROWS = 32  # pulled under one seed

Redirect = Callable[[str], str]


class Shards(Protocol):
    """A stream of datasets, as the translation hands it over."""

    count: int
    format: str  # the name of its builder, if it has one
    label: str  # for the fingerprint
    options: dict[str, str]
    pure: bool
    locations: list[Location]

    def open(self, shard: int, redirect: Redirect, by_location: bool) -> Iterator[Any]:
        """Yield rows, or tables of them. A file is to be read from the URL that ``redirect`` gives for it.

        ``by_location`` asks that the shards be numbered as the locations are, which order 1 does not.
        """


class FallbackReader(Reader[int]):
    """Its "files" are the stream's shards."""

    kind = "opaque"
    row_list: RowList | None = None  # the same rows, if they can be fetched by number

    def __init__(self, shards: Shards, policy: FaultPolicy, cache: DiskCache | None) -> None:
        super().__init__(Listing(shards.locations, policy.retry_seconds, cache), policy)
        self.shards = shards
        self._identity: dict[str, str] = {}
        self.pure = shards.pure
        self.shards_are_files = len(shards.locations) == shards.count
        self.reads_file_by_file = self.pure and self.shards_are_files

    def access(self) -> Access:
        return "replaying"

    def footprint(self, file: int) -> Footprint:
        return Footprint(8 * SIZES.piece, SIZES.piece)  # datasets reads about 10 MB at a time

    def sizes(self) -> list[int]:
        return super().sizes() if self.shards_are_files else [1] * self.shards.count

    def name(self, file: int) -> str:
        return super().name(file) if self.shards_are_files else f"shard {file}"

    def settings(self) -> list[str]:
        return [f"{self.shards.count} shards of {self.shards.label}"]

    def options(self) -> dict[str, str]:
        if self.row_list is not None and not self._identity:
            self._identity = identify(self.row_list)
        return self.shards.options | self._identity

    def read(self, reading: Reading, cursor: int | None) -> Blocks[int]:
        return self._blocks(reading, Stride(reading, cursor, partial(self._chunks, reading)))

    def _blocks(self, reading: Reading, stride: Stride) -> Blocks[int]:
        try:
            for chunk, indices in stride.pick():
                block, code = chunk.payload, reading.first_code() + chunk.first
                block = replace(block) if len(indices) == len(block) else block.pick(indices)
                block.tags = [code + i for i in indices.tolist()]
                yield block, chunk.stop
        except DataError as error:
            if isinstance(error, FetchError) or not self.pure:  # a failure of the user's own code is no bad data
                raise
            raise UnreadableFile(error, stride.counts_faults) from None

    def _chunks(self, reading: Reading) -> Iterator[Chunk[Block]]:
        """After a network fault in a reader that is not relayed, the shard starts again and is replayed."""
        shard, name = reading.span.file, self.name(reading.span.file)
        blocks: Iterator[Block] | None = None
        pulled = rows = 0

        def pull() -> Block | None:
            nonlocal blocks
            try:
                blocks = blocks or itertools.islice(self._shard(reading, redirect), pulled, None)
                return next(blocks, None)
            except Exception as error:
                blocks = None
                if isinstance(error, DataError | MemoryError) or (self.pure and is_network_error(error)):
                    raise
                hint = f". {OPTIONS_HINT}" if self.shards.format == "Csv" else ""
                raise DataError(f"reading from here on failed: {summary(error)}{hint}", name, rows) from error

        files = self.files[shard : shard + 1] if self.shards_are_files else self.files
        with relay(files, reading.retrier, reading.lane.context.streams) as redirect:
            while (block := reading.retrier.call(name, pull)) is not None:
                if block.table is not None and self.shards.format == "Csv":
                    check_csv(block.table, reading.retrier)
                yield Chunk(rows, len(block), block.nbytes, block)
                pulled += 1
                rows += len(block)

    def _shard(self, reading: Reading, redirect: Redirect) -> Iterator[Block]:
        lane, shard = reading.lane, reading.span.file
        items = self.shards.open(shard, redirect, by_location=reading.deal is None)
        for number in itertools.count():
            with nullcontext() if self.pure else seeded(derive_seed(lane.seed, lane.key, shard, number)):
                block = _pull_rows(items, SIZES.piece if self.pure else math.inf)
            if not block.tags:
                return
            yield block


def _pull_rows(items: Iterator[Any], most_bytes: float) -> Block:
    parts: list[Block] = []
    rows = nbytes = 0
    while rows < _ROWS and nbytes < most_bytes and (item := next(items, None)) is not None:
        data = item if isinstance(item, pa.Table) else [dict(item)]
        parts.append(Block(data, [0] * len(data)))
        rows += len(data)
        nbytes += parts[-1].nbytes
    return join(parts)
