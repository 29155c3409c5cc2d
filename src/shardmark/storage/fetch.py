"""A file's bytes. Retries happen here, below any decompressor, at the offset where the bytes stopped.

The file's size is known, so a short answer is a fault to retry and never the end of the file.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from shardmark import timing
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

REQUEST_BYTES = 8 << 20
FIRST_REQUEST_BYTES = 1 << 20
_LEAST_REQUEST_BYTES = 256 << 10


def read_range(file: File, start: int, stop: int, retrier: Retrier) -> bytes:
    """The bytes from ``start`` to ``stop``, in one request if all goes well."""
    return b"".join(stream_range(file, start, stop, retrier, stop - start))


def stream_range(file: File, start: int, stop: int, retrier: Retrier, request_bytes: int) -> Iterator[bytes]:
    """The bytes from ``start`` to ``stop``, a request at a time."""
    download = _Download(file, start, retrier)
    stop = min(stop, file.size)
    while (left := stop - download.offset) > 0:
        yield download.next_part(min(left, request_bytes))[:left]


class _Download:
    """A file from an offset on, out of the disk cache where that has it."""

    def __init__(self, file: File, offset: int, retrier: Retrier) -> None:
        self.offset = offset
        self._file = file
        self._retrier = retrier
        self._body: Iterator[bytes] = iter(())  # a server that ignores ranges goes on sending

    def next_part(self, wanted: int) -> bytes:
        """At least one byte, and maybe more than are wanted."""
        file, kept = self._file, self._retrier.kept
        if kept is None:
            return self._fetch(wanted)
        if file.url not in kept:
            whole, parts = _Download(file, 0, self._retrier), []
            while whole.offset < file.size:
                parts.append(whole._fetch(file.size))
            kept[file.url] = b"".join(parts)[: file.size]
        data = kept[file.url][self.offset : self.offset + wanted]
        self.offset += len(data)
        return data

    def _fetch(self, wanted: int) -> bytes:
        with timing.step(timing.FETCHING):
            data = self._retrier.call(self._file.name, partial(self._try, min(self._file.size, self.offset + wanted)))
        self.offset += len(data)
        return data

    def _try(self, stop: int) -> bytes:
        file, cache = self._file, self._file.store.cache
        data = next(self._body, b"")
        if not data:
            if cache:
                held, stop = cache.read(file, self.offset, stop)
                if held:
                    return held
            self._body = file.store.request(file, self.offset, stop, self._retrier)
            data = next(self._body, b"")
        if not data:
            raise ConnectionError("the answer was empty")
        if cache:
            cache.write(file, self.offset, data, self._retrier)
        return data


FetchAhead = Callable[[Iterator[bytes], int], Iterator[bytes]]
"""Starts to make the first item of an iterator in the background, given about how large that is."""


class OpenStreams:
    """The files that a process reads front to back. Each holds its last request, so they share some memory.

    With ``fetch_ahead``, a remote file's next request is under way while the last one is still being read.
    """

    def __init__(self, nbytes: int = REQUEST_BYTES) -> None:
        self.fetch_ahead: FetchAhead | None = None
        self._nbytes = nbytes
        self._open: WeakSet[RangedFile] = WeakSet()

    def open(self, file: File, retrier: Retrier) -> io.BufferedReader:
        """Its reads are never short, so a decompressor behaves alike on any network."""
        raw = RangedFile(file, retrier, self)
        self._open.add(raw)
        return io.BufferedReader(raw, 1 << 16)

    @property
    def share(self) -> int:
        """The bytes that each open file may hold."""
        return self._nbytes // max(1, len(self._open))

    def request_bytes(self, file: File, in_a_row: int) -> int:
        """Requests grow while a file is read without a seek, so that a short look stays cheap."""
        if not in_a_row or not (file.protocol or file.codec):
            return FIRST_REQUEST_BYTES
        return max(_LEAST_REQUEST_BYTES, min(REQUEST_BYTES, in_a_row, self.share) if file.protocol else 0)


class _Held(NamedTuple):
    start: int
    data: bytes


class RangedFile(io.RawIOBase):
    """A seekable file for libraries that want one. Unless it is one of ``streams``, it fetches just what is read."""

    def __init__(self, file: File, retrier: Retrier, streams: OpenStreams | None = None) -> None:
        self._file = file
        self._retrier = retrier
        self._streams = streams
        self._position = 0
        self._held: list[_Held] = []
        self._download: _Download | None = None
        self._download_start = 0
        self._next_start = 0  # of the request after the one that is held
        self._next_request: Iterator[bytes] | None = None  # once that is under way

    def hold(self, ranges: list[tuple[int, int]]) -> None:
        """Fetch these ranges, a request each, for the reads to come. Those held before are let go."""
        self._held = [_Held(start, read_range(self._file, start, stop, self._retrier)) for start, stop in ranges]

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        held = self._find_held() or self._fetch(len(buffer))
        view = memoryview(held.data)[self._position - held.start :]
        count = min(len(view), len(buffer))
        buffer[:count] = view[:count]
        is_first_read = self._position == self._download_start  # which may be all that a short look wants
        self._position += count
        if held.start > self._download_start or (not is_first_read and len(view) - count < len(held.data) // 2):
            self._fetch_ahead()
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        self._position = base + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _find_held(self) -> _Held | None:
        return next((held for held in self._held if 0 <= self._position - held.start < len(held.data)), None)

    def _fetch(self, wanted: int) -> _Held:
        start = self._position
        if self._streams is None:
            return _Held(start, read_range(self._file, start, start + wanted, self._retrier))
        if self._download is None or self._next_start != start:
            self._download, self._download_start = _Download(self._file, start, self._retrier), start
            self._next_start, self._next_request = start, None
        request, self._next_request = self._next_request or self._request(), None
        self._held = [_Held(start, next(request))]
        self._next_start = self._download.offset
        return self._held[0]

    def _fetch_ahead(self) -> None:
        fetch_ahead = self._streams and self._file.protocol and self._streams.fetch_ahead
        if fetch_ahead and self._next_request is None and self._next_start < self._file.size:
            self._next_request = fetch_ahead(self._request(), self._count_request_bytes())

    def _request(self) -> Iterator[bytes]:
        """The next one, which is made only when its one item is asked for."""
        assert self._download
        return map(self._download.next_part, [self._count_request_bytes()])

    def _count_request_bytes(self) -> int:
        """No request is left over for a smaller rest."""
        assert self._streams
        usual = self._streams.request_bytes(self._file, self._next_start - self._download_start)
        rest = self._file.size - self._next_start
        return rest if usual < rest < usual + min(usual, FIRST_REQUEST_BYTES) else usual
