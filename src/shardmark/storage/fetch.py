"""A file's bytes. Retries happen here, below any decompressor, at the offset where the bytes stopped.

The file's size is known, so a short answer is a fault to retry and never the end of the file.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from huggingface_hub import get_session

from shardmark.errors import FetchError
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier, StatusError

REQUEST_BYTES = 8 << 20
_LOCAL_BYTES = 1 << 20


def read_range(file: File, start: int, stop: int, retrier: Retrier) -> bytes:
    """The bytes from ``start`` to ``stop``, in one request if all goes well."""
    return b"".join(stream_range(file, start, stop, retrier, stop - start))


def stream_range(file: File, start: int, stop: int, retrier: Retrier, request_bytes: int) -> Iterator[bytes]:
    """The bytes from ``start`` to ``stop``, a request at a time."""
    stop = min(stop, file.size)
    body: Iterator[bytes] = iter(())

    def next_part() -> bytes:
        nonlocal body
        data = next(body, b"")
        if not data:
            body = _request(file, start, min(stop, start + request_bytes), retrier)
            data = next(body, b"")
        if not data:
            raise ConnectionError("the answer was empty")
        return data[: stop - start]

    while start < stop:
        data = retrier.call(file.name, next_part)
        start += len(data)
        yield data


def open_sequential(file: File, retrier: Retrier) -> io.BufferedReader:
    """For reading front to back. Its reads are never short, so a decompressor behaves alike on any network."""
    request_bytes = REQUEST_BYTES if file.protocol else _LOCAL_BYTES
    return io.BufferedReader(RangedFile(file, retrier, request_bytes), 1 << 16)


class _Held(NamedTuple):
    start: int
    data: bytes


class RangedFile(io.RawIOBase):
    """A seekable file for libraries that want one. It fetches ``request_bytes`` at a time, or just what is read."""

    def __init__(self, file: File, retrier: Retrier, request_bytes: int = 0) -> None:
        self._file = file
        self._retrier = retrier
        self._request_bytes = request_bytes
        self._position = 0
        self._held: list[_Held] = []
        self._stream: Iterator[bytes] | None = None
        self._stream_position = 0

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
        self._position += count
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
        if not self._request_bytes:
            self.hold([(start, start + wanted)])
            return self._held[0]
        if self._stream is None or self._stream_position != start:
            self._stream = stream_range(self._file, start, self._file.size, self._retrier, self._request_bytes)
        self._held = [_Held(start, next(self._stream))]
        self._stream_position = start + len(self._held[0].data)
        return self._held[0]


def _request(file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
    if file.http_url:
        yield from _http_get(file, start, stop, retrier)
    elif file.protocol:
        filesystem, path = url_to_fs(file.url, **file.options)
        yield filesystem.cat_file(path, start=start, end=stop)
    else:
        yield _read_local(file, start, stop)


def _read_local(file: File, start: int, stop: int) -> bytes:
    with open(file.url, "rb", buffering=0) as local:
        local.seek(start)
        data = local.read(stop - start)
    if not data:
        raise _changed(file)
    return data


def _http_get(file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
    # The Hub's client, for its proxy settings; it drops the token when a redirect leaves the host.
    headers = {**file.headers, "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    parts: list[bytes] = []
    with get_session().stream("GET", file.http_url, headers=headers, timeout=retrier.stall_seconds) as reply:
        _check_reply(reply, file, start)
        is_whole_file = reply.status_code == 200
        if is_whole_file and (start or stop < file.size):
            retrier.warn("A server ignores Range requests, so every seek downloads its file from the start.")
        offset = 0 if is_whole_file else start
        try:
            for part in reply.iter_raw():
                if retrier.closed.is_set():
                    raise FetchError("the loader was closed", file.name)
                if not is_whole_file:
                    parts.append(part)  # gathered, so that no connection stays open while a lane rests
                elif offset + len(part) > start:
                    yield part[max(0, start - offset) :]
                offset += len(part)
        except Exception as error:
            if not parts or isinstance(error, FetchError):
                raise
            retrier.note_retry(file.name, error)  # the next request starts where this one was cut
    yield b"".join(parts)


def _check_reply(reply: Any, file: File, start: int) -> None:
    if reply.status_code == 416:
        raise _changed(file)
    if reply.status_code == 200:
        size = reply.headers.get("Content-Length", "*")
    elif reply.status_code == 206:
        size = reply.headers.get("Content-Range", "*").rpartition("/")[2]
    else:
        raise StatusError(reply.status_code, reply.headers)
    if size not in ("*", str(file.size)):
        raise _changed(file)
    if reply.status_code == 206 and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
        raise ConnectionError("the answer holds another range than the one asked for")


def _changed(file: File) -> FetchError:
    return FetchError(f"it had {file.size} bytes at the start and has changed since", file.name)
