"""The footers of parquet files: fetched in one request where possible, and kept in a cache of bounded size."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from shardmark.storage.fetch import read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

FOOTER_CACHE_BYTES = 32 << 20
_CHUNK_BYTES = 700  # for each column of each group, once parsed
_LEAST_BYTES = 1 << 15  # that a footer is taken to need in memory

CORRUPT = (pa.ArrowException, OSError, ValueError, TypeError)
"""What pyarrow raises for a damaged file."""


class GroupRows(NamedTuple):
    """Rows of one group, numbered within the file."""

    number: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Footer:
    metadata: pq.FileMetaData
    starts: list[int]  # the first row of each group, and then the number of rows
    groups: list[GroupRows]  # those that have rows
    nbytes: int  # in memory, roughly
    filtered_out: frozenset[int]  # the groups whose statistics show that ``filters=`` leaves none of their rows

    @property
    def rows(self) -> int:
        return self.starts[-1]


class Footers:
    """The cache of footers. Threads share it without a lock. At worst, a footer is fetched twice."""

    def __init__(self, condition: Any) -> None:
        self._condition = condition
        self._cache: dict[str, Footer] = {}
        self._in_use: WeakValueDictionary[str, Footer] = WeakValueDictionary()  # cached, or held by an open place
        self._share = 0.001  # of a file's size that its footer takes, as the last one suggests

    def __reduce__(self) -> Any:
        return Footers, (self._condition,)

    def get(self, file: File, retrier: Retrier) -> Footer:
        if footer := self._in_use.get(file.url):
            return footer
        footer = self._cache[file.url] = self._in_use[file.url] = self._fetch(file, retrier)
        cached = dict(self._cache)
        if len(cached) > 1 and sum(max(each.nbytes, _LEAST_BYTES) for each in cached.values()) > FOOTER_CACHE_BYTES:
            self._cache.pop(next(iter(cached)), None)
        return footer

    def _fetch(self, file: File, retrier: Retrier) -> Footer:
        guess = 1024 + int(file.size * self._share)
        tail = read_range(file, max(0, file.size - guess), file.size, retrier)
        nbytes = int.from_bytes(tail[-8:-4], "little") + 8  # a file ends with its footer's length and the magic word
        if tail.endswith(b"PAR1") and len(tail) < nbytes <= file.size:
            tail = read_range(file, file.size - nbytes, file.size - len(tail), retrier) + tail
        metadata = pq.read_metadata(pa.BufferReader(tail))
        self._share = min(0.05, 1.25 * nbytes / file.size)
        rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        in_memory = nbytes + _CHUNK_BYTES * metadata.num_row_groups * metadata.num_columns
        starts = [0, *accumulate(rows)]
        groups = [GroupRows(number, *edges) for number, edges in enumerate(pairwise(starts)) if edges[0] < edges[1]]
        return Footer(metadata, starts, groups, in_memory, self._filtered_out(tail, metadata.num_row_groups))

    def _filtered_out(self, tail: bytes, groups: int) -> frozenset[int]:
        if self._condition is None:
            return frozenset()
        try:
            fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(pa.py_buffer(tail))
            return frozenset(range(groups)) - {group.id for group in fragment.subset(self._condition).row_groups}
        except pa.ArrowException:  # reading the rows will say what is wrong
            return frozenset()
