"""Any stream that no reader of ours takes is read by datasets itself. A resume replays the current shard."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from shardmark.errors import DataError, FetchError, summary
from shardmark.formats.csv_checks import OPTIONS_HINT, check_csv
from shardmark.formats.listed import RowList, identify
from shardmark.formats.reader import FULL, Access, Bounds, FilePiece, Footprint, Reader, Reading
from shardmark.order.seeds import derive_seed
from shardmark.order.sizes import SIZES
from shardmark.pipeline.block import Block, Skip, content_bytes, join, no_rows
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.seeding import seeded
from shardmark.pipeline.signature import sign
from shardmark.pipeline.stream import RowStream
from shardmark.storage.cache import DiskCache
from shardmark.storage.compression import plain_size
from shardmark.storage.files import Location
from shardmark.storage.listing import Listing
from shardmark.storage.relay import Redirect, relay
from shardmark.storage.retry import Notice, is_network_error

_ROWS = 32  # are pulled from datasets at a time, and the user's code is seeded anew for each such pull
_MEASURED_ROWS = 1024


class Shards(Protocol):
    """A stream of datasets, divided into shards. hf/shards.py implements it."""

    count: int
    format: str  # the name of its builder, if it has one
    label: str  # for the fingerprint
    options: dict[str, str]
    pure: bool  # it runs none of the user's code
    locations: list[Location]

    def open(self, shard: int, redirect: Redirect, by_location: bool) -> Iterator[Any]:
        """Yield rows, or tables of them. A file is to be read from the URL that ``redirect`` gives for it.

        With ``by_location``, shard ``n`` is the file ``locations[n]``. Without it, the shards are numbered as datasets
        numbers them, which a ``shuffle`` in the chain may have permuted.
        """


class FallbackReader(Reader):
    """Where the protocol speaks of a file, this reader takes a shard of the stream.

    Shards that are not files, such as a generator's, have no sizes and so no ``pieces``. Those are read through
    ``shard_blocks``, by sources/shards.py.
    """

    kind = "opaque"
    row_list: RowList | None = None  # the same rows, if they can be fetched by number; it identifies them in a state

    def __init__(self, shards: Shards, policy: FaultPolicy, cache: DiskCache | None) -> None:
        super().__init__(Listing(shards.locations, policy.retry_seconds, cache), policy)
        self.shards = shards
        self._identity: dict[str, str] = {}
        self.pure = shards.pure
        self.runs_generator = not shards.pure and not shards.locations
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

    def pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The file is replayed from its top. How many rows it has is estimated from the size of the first ones."""
        if not reading.span.cut(1):  # the file cannot be cut, and another span reads all of it
            return
        blocks = self._blocks_within(reading, Bounds(0, reading.bounds.stop))
        rows = RowStream(((block, None) for block in blocks), self.policy)
        block = rows.take(1)
        while len(block) < _MEASURED_ROWS and content_bytes(block) < SIZES.piece and rows.load():
            block = join([block, rows.take(len(block) or 1)])
        row_bytes = max(1.0, content_bytes(block) / max(1, len(block)))
        piece_rows = max(len(block), int(SIZES.piece / row_bytes))
        block = join([block, rows.take(piece_rows - len(block))])
        all_rows = len(block)
        if rows.load():
            all_rows = max(all_rows, int(plain_size(self.files[reading.span.file], reading.retrier) / row_bytes))
        first_row = begin = 0
        while block.tags or block.skips:
            end = max(begin + 1, (first_row + len(block)) * FULL // max(1, all_rows))
            yield FilePiece.of(block, begin, end).within(reading.bounds, first_row)
            first_row, begin = first_row + len(block), end
            block = rows.take(piece_rows)

    def find(self, reading: Reading, rows: int) -> tuple[int, int | None]:
        """It counts blocks and not pieces, which a generator has none of, and which would read further than needed."""
        seen = sum(map(len, self._blocks_within(reading, Bounds(0, rows + 1))))
        return (rows, rows) if seen > rows else (seen, None)

    def measure_row(self, reading: Reading) -> float:
        block = next(self._blocks_within(reading, reading.bounds), no_rows())
        return block.nbytes / max(1, len(block))

    def reject_rest(self, error: DataError, lane: Lane) -> Skip:
        """Raise an error of ``shard_blocks``, or return the record of skipping the rest of that shard."""
        if isinstance(error, FetchError) or not self.pure:  # the network or the user's code failed, and not the data
            raise error
        return self.policy.reject(error, lane.branch, rows=0, files=1)

    def _blocks_within(self, reading: Reading, bounds: Bounds) -> Iterator[Block]:
        """A shard's rows within bounds. If the shard is damaged and may be skipped, the last block says so."""
        if bounds.is_empty:
            return
        row = 0
        try:
            for block in self.shard_blocks(reading):
                if row + len(block) > bounds.start:
                    stop = len(block) if bounds.stop is None else bounds.stop - row
                    yield block.cut(max(0, bounds.start - row), stop)
                row += len(block)
                if bounds.stop is not None and row >= bounds.stop:
                    return
        except DataError as error:
            yield no_rows(self.reject_rest(error, reading.lane))

    def shard_blocks(self, reading: Reading, by_location: bool = True) -> Iterator[Block]:
        """All rows of a shard as datasets gives them, up to a ``DataError``. ``Shards.open`` explains ``by_location``.

        Most files reach datasets through our relay, which retries by itself. After a network fault in any other,
        the shard is opened again, and the blocks that are already out are passed over.
        """
        shard, name = reading.span.file, self.name(reading.span.file)
        blocks: Iterator[Block] | None = None
        pulled = rows = 0

        def pull() -> Block | None:
            nonlocal blocks
            try:
                blocks = blocks or itertools.islice(self._pulls(reading, redirect, by_location), pulled, None)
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
                code = reading.first_code() + rows
                block.tags = list(range(code, code + len(block)))
                yield block
                pulled += 1
                rows += len(block)

    def _pulls(self, reading: Reading, redirect: Redirect, by_location: bool) -> Iterator[Block]:
        lane, shard = reading.lane, reading.span.file
        items = self.shards.open(shard, redirect, by_location)
        for number in itertools.count():
            if self.pure:
                block = _pull_rows(items, SIZES.piece)
            else:
                with seeded(derive_seed(lane.seed, lane.key, shard, number)), _as_the_only_process():
                    block = _pull_rows(items, math.inf)
                self._have_compared(reading, number, block)
            if not block.tags:
                return
            yield block

    def _have_compared(self, reading: Reading, number: int, block: Block) -> None:
        """Workers that share a generator's shard each run it, and keep their own rows. So they must get the same.

        The loader compares the first blocks and ever fewer later ones, since it has to remember them.
        """
        lane, is_power_of_two = reading.lane, number & (number - 1) == 0
        if self.runs_generator and get_worker_info() and is_power_of_two and not lane.passes:
            rows = block.data if block.table is None else block.table.to_pydict()
            if signature := sign(rows):
                reading.retrier.tell(Notice(generated=((lane.source, lane.key, reading.span.file, number), signature)))


@contextmanager
def _as_the_only_process() -> Iterator[None]:
    """A generator that sees a worker may give only that worker's part, as any stream of datasets within it does."""
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        yield
    finally:
        torch_worker._worker_info = info


def _pull_rows(items: Iterator[Any], most_bytes: float) -> Block:
    parts: list[Block] = []
    rows = nbytes = 0
    while rows < _ROWS and nbytes < most_bytes and (item := next(items, None)) is not None:
        data = item if isinstance(item, pa.Table) else [_as_yielded(dict(item))]
        parts.append(Block(data, [0] * len(data)))
        rows += len(data)
        nbytes += parts[-1].nbytes
    return join(parts)


def _as_yielded(value: Any) -> Any:
    """A copy of whatever a generator may fill again for its next row."""
    if type(value) is dict:
        return {key: _as_yielded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if set(map(type, value)) <= {int, float, str} else map(_as_yielded, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | bytearray | set) else value
