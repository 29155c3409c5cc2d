"""Ranged requests over HTTP. The Hub's client is httpx or requests, by its release."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import requests

from shardmark.errors import FetchError
from shardmark.storage.files import File, changed
from shardmark.storage.retry import Retrier, StatusError

_PART_BYTES = 1 << 16
_WHOLE_FILE_STEP = 1 << 20


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]


@contextmanager
def send(client: Any, method: str, url: str, headers: Mapping[str, str], retrier: Retrier) -> Iterator[Reply]:
    """A GET follows redirects, and a HEAD does not. Both clients drop credentials when a redirect leaves the host."""
    settings: dict[str, Any] = {"headers": {**headers, "Accept-Encoding": "identity"}, "timeout": retrier.stall_seconds}
    if isinstance(client, requests.Session):
        with client.request(method, url, stream=True, allow_redirects=method == "GET", **settings) as reply:
            yield Reply(reply.status_code, reply.headers, reply.raw.stream(_PART_BYTES, decode_content=False))
    else:
        with client.stream(method, url, follow_redirects=method == "GET", **settings) as reply:
            yield Reply(reply.status_code, reply.headers, reply.iter_raw())


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def read_body(reply: Reply, file: File, start: int, stop: int, retrier: Retrier) -> Generator[bytes, None, bytes]:
    """The bytes from ``start`` on. It returns the last of them, and all of a range.

    Pass those on once the reply is closed, so that no connection is busy while a lane rests.
    """
    _check_reply(reply, file, start)
    is_whole_file = reply.status == 200
    if is_whole_file and (start or stop < file.size):
        retrier.warn("A server ignores Range requests, so every seek downloads its file from the start.")
    offset = 0 if is_whole_file else start
    parts: list[bytes] = []
    try:
        for part in reply.body:
            if retrier.closed.is_set():
                raise FetchError("the loader was closed", file.name)
            if offset + len(part) > start:
                parts.append(part[max(0, start - offset) :])
            offset += len(part)
            if is_whole_file and parts and offset >= min(stop, start + _WHOLE_FILE_STEP):
                yield _drain(parts)
                start, stop = offset, file.size
    except Exception as error:
        if not parts or isinstance(error, FetchError):
            raise
        retrier.note_retry(file.name, error)  # the next request starts where this one was cut
    return _drain(parts)


def _drain(parts: list[bytes]) -> bytes:
    data = b"".join(parts)
    parts.clear()
    return data


def _check_reply(reply: Reply, file: File, start: int) -> None:
    if reply.status == 416:
        raise changed(file)
    if reply.status == 200:
        size = reply.headers.get("Content-Length", "*")
    elif reply.status == 206:
        size = reply.headers.get("Content-Range", "*").rpartition("/")[2]
    else:
        raise StatusError(reply.status, reply.headers)
    if size not in ("*", str(file.size)):
        raise changed(file)
    if reply.status == 206 and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
        raise ConnectionError("the answer holds another range than the one asked for")
