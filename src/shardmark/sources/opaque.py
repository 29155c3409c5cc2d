"""Any other stream, read by datasets itself. A resume replays the current shard."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, Protocol

import pyarrow as pa

from shardmark.blocks import Block, join
from shardmark.errors import DataError, FetchError, is_network, summary
from shardmark.node import Blocks, Policy
from shardmark.randomness import derive, seeded
from shardmark.sources import files
from shardmark.sources.relay import relayed
from shardmark.sources.sequential import Chunk, strides
from shardmark.sources.source import Reading, Source
from shardmark.state import Fingerprint

_ROWS = 32  # pulled under one seed
_MISREAD = re.compile(r"[;\t]|^\s|\s$|^Unnamed: [1-9]|^__index_level_")  # in the name of a CSV column


class Shards(Protocol):
    """A stream as the translation hands it over."""

    count: int
    label: str
    pure: bool
    locations: list[files.Location]

    def open(self, shard: int, redirect: Callable[[str], str]) -> Iterator[Any]:
        """Yield rows, or tables of them."""


class Opaque(Source):
    kind = "opaque"

    def __init__(self, shards: Shards, policy: Policy) -> None:
        super().__init__(shards.locations, policy)
        self.shards, self.pure = shards, shards.pure
        self._file_each = len(shards.locations) == shards.count

    def access(self) -> str:
        return "replaying"

    def sizes(self) -> list[int]:
        return super().sizes() if self._file_each else [1] * self.shards.count

    def units(self) -> int:
        return sum(map(bool, self.weights))

    def name(self, file: int) -> str:
        return super().name(file) if self._file_each else f"shard {file}"

    def fingerprint(self) -> Fingerprint:
        return {"": [*super().fingerprint()[""], f"{self.shards.count} shards of {self.shards.label}"]}

    def read(self, reading: Reading, cursor: Any) -> Blocks:
        if cursor == -1:
            return
        try:
            for chunk, first, indices in strides(reading, cursor, partial(self._chunks, reading)):
                block, code = chunk.payload.pick(indices), reading.code() + first
                block.tags = [code + i for i in indices.tolist()]
                yield block, first + chunk.rows
        except DataError as error:
            if isinstance(error, FetchError) or not self.pure:  # a failure of the user's own code is no bad data
                raise
            skip = reading.lane.reject(self.policy, error, 0, 1)
            yield Block([], [], (skip,) if reading.span.counts_faults() else ()), -1

    def _chunks(self, reading: Reading) -> Iterator[Chunk]:
        """After a network fault in a reader that is not relayed, the shard starts again and is replayed."""
        shard, name = reading.span.file, self.name(reading.span.file)
        blocks: Iterator[Block] | None = None
        pulled = rows = 0

        def pull() -> Block | None:
            nonlocal blocks
            try:
                blocks = blocks or islice(self._blocks(reading, redirect), pulled, None)
                return next(blocks, None)
            except Exception as error:
                blocks = None
                if isinstance(error, DataError | MemoryError) or (self.pure and is_network(error)):
                    raise
                raise DataError(f"reading from here on failed: {summary(error)}", name, rows) from error

        with relayed(self.files[shard : shard + 1] if self._file_each else self.files, reading.patience) as redirect:
            while (block := reading.patience.call(name, pull)) is not None:
                if not pulled and block.columnar and self.shards.label.startswith("csv"):
                    _check_header(block.data.column_names, reading)
                pulled, rows = pulled + 1, rows + len(block)
                yield Chunk(len(block), block.nbytes, block)

    def _blocks(self, reading: Reading, redirect: Callable[[str], str]) -> Iterator[Block]:
        lane, shard = reading.lane, reading.span.file
        items = self.shards.open(shard, redirect)
        for number in range(sys.maxsize):
            parts: list[Block] = []
            with nullcontext() if self.pure else seeded(derive(lane.seed, lane.key, shard, number)):
                while sum(map(len, parts)) < _ROWS and (item := next(items, None)) is not None:
                    table = isinstance(item, pa.Table)
                    parts.append(Block(item, [0] * len(item)) if table else Block([dict(item)], [0]))
            if not (block := join(parts)).tags:
                return
            yield block


def _check_header(names: list[str], reading: Reading) -> None:
    """datasets takes any first line for a header, and we must give its rows. But we can say so."""
    if any(map(_MISREAD.search, names)):
        reading.patience.warn(
            f"A CSV file has the columns {names!r:.200}, so its header may be misread. For another separator, a title "
            "above the header or spaces around names, give load_dataset sep=, skiprows= or skipinitialspace=."
        )
