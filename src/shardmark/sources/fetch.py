"""A file's bytes. Retries happen here, below any decompressor, at the offset where the bytes stopped."""

import io
from collections.abc import Iterator
from typing import Any

from fsspec.core import url_to_fs
from huggingface_hub import get_session

from shardmark.errors import FetchError
from shardmark.sources.files import File
from shardmark.sources.retry import Patience, StatusError

REQUEST_BYTES = 8 << 20
_LOCAL_BYTES = 1 << 20


def read(file: File, start: int, stop: int, patience: Patience) -> bytes:
    return b"".join(fetch(file, start, stop, patience, stop - start))


def fetch(file: File, start: int, stop: int, patience: Patience, at_once: int) -> Iterator[bytes]:
    """Exactly the bytes from ``start`` to ``stop``: a short answer is never the end of a file."""
    stop = min(stop, file.size)
    body: Iterator[bytes] = iter(())

    def more() -> bytes:
        nonlocal body
        data = next(body, b"")
        if not data:
            body = _request(file, start, min(stop, start + at_once), patience)
            data = next(body, b"")
        if not data:
            raise ConnectionError("the answer was empty")
        return data[: stop - start]

    while start < stop:
        data = patience.call(file.name, more)
        start += len(data)
        yield data


class Reader(io.RawIOBase):
    """A seekable file for libraries that want one. It fetches ``at_once`` bytes at a time, or just what is read."""

    def __init__(self, file: File, patience: Patience, at_once: int = 0) -> None:
        self._file, self._patience, self._at_once = file, patience, at_once
        self._position = self._reached = 0
        self._held: list[tuple[int, bytes]] = []
        self._stream: Iterator[bytes] | None = None

    @classmethod
    def buffered(cls, file: File, patience: Patience) -> io.BufferedReader:
        """For reading front to back. Its reads are never short, so a decompressor behaves alike on any network."""
        return io.BufferedReader(cls(file, patience, REQUEST_BYTES if file.protocol else _LOCAL_BYTES), 1 << 16)

    def hold(self, ranges: list[tuple[int, int]]) -> None:
        """Fetch these ranges, a request each, for the reads to come."""
        self._held = [(start, read(self._file, start, stop, self._patience)) for start, stop in ranges]

    def readinto(self, buffer: Any) -> int:
        at = self._position
        if at >= self._file.size:
            return 0
        if not any(start <= at < start + len(data) for start, data in self._held):
            if not self._at_once:
                self.hold([(at, at + len(buffer))])
            else:
                if self._stream is None or self._reached != at:
                    self._stream = fetch(self._file, at, self._file.size, self._patience, self._at_once)
                self._held = [(at, next(self._stream))]
                self._reached = at + len(self._held[0][1])
        view = next(memoryview(data)[at - start :] for start, data in self._held if start <= at < start + len(data))
        count = min(len(view), len(buffer))
        buffer[:count] = view[:count]
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _request(file: File, start: int, stop: int, patience: Patience) -> Iterator[bytes]:
    if file.http:
        yield from _get(file, start, stop, patience)
        return
    if file.protocol:
        fs, path = url_to_fs(file.url, **file.options)
        data = fs.cat_file(path, start=start, end=stop)
    else:
        with open(file.url, "rb", buffering=0) as local:
            local.seek(start)
            data = local.read(stop - start)
        if not data:
            raise _changed(file)
    yield data


def _get(file: File, start: int, stop: int, patience: Patience) -> Iterator[bytes]:
    # The Hub's client, for its proxy settings; it drops the token when a redirect leaves the host.
    headers = {**file.headers, "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    parts: list[bytes] = []
    with get_session().stream("GET", file.http, headers=headers, timeout=patience.stall) as reply:
        if reply.status_code not in (200, 206, 416):
            raise StatusError(reply.status_code, reply.headers)
        ranged = reply.status_code != 200
        size = reply.headers.get("Content-Range" if ranged else "Content-Length", "*").rpartition("/")[2]
        if size not in ("*", str(file.size)) or reply.status_code == 416:
            raise _changed(file)
        if ranged and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise ConnectionError("the answer holds another range than the one asked for")
        if not ranged and (start or stop < file.size):
            patience.warn("A server ignores Range requests, so every seek downloads its file from the start.")
        at = start if ranged else 0
        try:
            for part in reply.iter_raw():
                if patience.host and patience.host.closed.is_set():
                    raise FetchError("the loader was closed", file.name)
                if ranged:
                    parts.append(part)  # gathered, so that no connection stays open while a lane rests
                elif at + len(part) > start:
                    yield part[max(0, start - at) :]
                at += len(part)
        except Exception as error:
            if not parts or isinstance(error, FetchError):
                raise
            patience.note(file.name, error)
    yield b"".join(parts)


def _changed(file: File) -> FetchError:
    return FetchError(f"it had {file.size} bytes at the start and has changed since", file.name)
