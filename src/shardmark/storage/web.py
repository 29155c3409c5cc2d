"""Files on any web server. The Hub's client stays out of it, since ``HF_HUB_OFFLINE`` would stop that."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import requests
from fsspec.core import url_to_fs
from requests.adapters import HTTPAdapter

from shardmark.errors import FetchError
from shardmark.storage import http
from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier

_CONNECTIONS = 64


class WebStore(Store):
    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        with ThreadPoolExecutor(16) as pool:  # the web has no listings, so each is a request
            return list(pool.map(lambda each: retrier.call(each.name, partial(self._ask, each)), locations))

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        headers = _own_headers(file) | http.range_header(start, stop)
        with http.send(_session(os.getpid()), "GET", file.url, headers, retrier) as reply:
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


@cache
def _session(process_id: int) -> requests.Session:
    """One for each process, since a fork must not use its parent's connections."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session


def _own_headers(file: File) -> dict[str, str]:
    """Those that the user gave in ``storage_options``."""
    options = file.options.get(file.protocol, {})
    options = options.get("client_kwargs", {}) | options
    headers = dict(options.get("headers", {}))
    if options.get("auth"):
        headers["Authorization"] = options["auth"].encode()
    return headers


def _version(headers: Mapping[str, Any]) -> str:
    name = "ETag" if headers.get("ETag") else "Last-Modified"
    return f"{name}: {headers[name].removeprefix('W/')}" if headers.get(name) else ""


def _differ(listed: str, answered: str) -> bool:
    """A server may leave a header out of some answers. Only two values of the same header can differ."""
    return listed != answered and listed.partition(":")[0] == answered.partition(":")[0]
