"""Files on any web server. They are fetched with datasets' own client, which has the user's ``storage_options``."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import aiohttp
from fsspec.asyn import sync
from fsspec.core import url_to_fs

from shardmark.errors import FetchError
from shardmark.storage import http
from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier, StatusError


class WebStore(Store):
    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        with ThreadPoolExecutor(16) as pool:  # the web has no listings, so each is a request
            return list(pool.map(lambda each: retrier.call(each.name, partial(self._ask, each)), locations))

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        with _get(file, http.range_header(start, stop), retrier) as reply:
            if reply.status < 300 and _differ(file.version, _version(reply.headers)):
                raise changed(file)
            rest = yield from http.read_body(reply, file, start, stop, retrier)
        yield rest

    def _ask(self, location: Location) -> File:
        filesystem, path = url_to_fs(location.url, **location.options)
        info = filesystem.info(path)
        if info["size"] is None:
            raise FetchError("the server does not give its size; download it, or use a server that does", location.name)
        return location.found_in(self, info["size"], version=_version(info))


def is_served(location: Location, retrier: Retrier) -> bool:
    """fsspec takes any failure for a missing file. A server may also answer 403 for one."""
    with _get(location, http.range_header(0, 1), retrier) as reply:
        if reply.status >= 400 and reply.status not in (403, 404, 410, 416):
            raise StatusError(reply.status, reply.headers)
        return reply.status not in (403, 404, 410)


@contextmanager
def _get(file: Location, headers: Mapping[str, str], retrier: Retrier) -> Iterator[http.Reply]:
    """fsspec's own reads tell no status or headers, so the request goes through its session."""
    filesystem, url = url_to_fs(file.url, **file.options)
    options = filesystem.kwargs | {
        "headers": {**filesystem.kwargs.get("headers", {}), **headers, "Accept-Encoding": "identity"},
        "timeout": aiohttp.ClientTimeout(sock_connect=retrier.stall_seconds, sock_read=retrier.stall_seconds),
        "auto_decompress": False,
    }

    async def begin() -> Any:
        session = await filesystem.set_session()
        return await session.get(filesystem.encode_url(url), **options)

    reply = sync(filesystem.loop, begin)
    try:
        yield http.Reply(reply.status, reply.headers, iter(partial(sync, filesystem.loop, reply.content.readany), b""))
    finally:
        filesystem.loop.call_soon_threadsafe(reply.release)


def _version(headers: Mapping[str, Any]) -> str:
    name = "ETag" if headers.get("ETag") else "Last-Modified"
    return f"{name}: {headers[name].removeprefix('W/')}" if headers.get(name) else ""


def _differ(listed: str, answered: str) -> bool:
    """A server may leave a header out of some answers. Only two values of the same header can differ."""
    return listed != answered and listed.partition(":")[0] == answered.partition(":")[0]
