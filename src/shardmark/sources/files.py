"""The files of a source: their sizes, their content ids, and how to reach them."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from fsspec.core import url_to_fs
from huggingface_hub import HfFileSystem
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardmark.errors import FetchError
from shardmark.randomness import digest
from shardmark.sources.retry import Patience
from shardmark.state import Content


@dataclass(frozen=True)
class Location:
    """A file as ``load_dataset`` resolved it. Its URL and fsspec options may hold credentials."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)
    codec: str = ""

    @property
    def protocol(self) -> str:
        protocol, separator, _ = self.url.partition("://")
        return protocol if separator else ""

    @property
    def name(self) -> str:
        """The URL without credentials, for messages and origins."""
        if self.protocol in ("", "hf"):
            return self.url
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@dataclass(frozen=True)
class File(Location):
    size: int = 0
    content: str = ""
    commit: str = ""
    http: str = field(default="", repr=False)  # set where we send the requests ourselves
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)


def list_files(locations: Sequence[Location], retry_seconds: float) -> list[File]:
    """Look the files up by folder. For the Hub and buckets, ``load_dataset`` has left those listings cached."""
    patience = Patience(retry_seconds)
    folders: dict[str, dict[str, dict[str, Any]]] = {}

    def find(location: Location) -> File:
        facts: dict[str, Any]
        if not location.protocol:
            facts = {"size": patience.call(location.name, partial(os.path.getsize, location.url))}
        elif location.protocol in ("http", "https"):
            facts = patience.call(location.name, partial(_web_file, location))
        else:
            folder, name = posixpath.split(location.url)
            if folder not in folders:
                folders[folder] = patience.call(location.name, partial(_folder, location))
            if name not in folders[folder]:
                raise FetchError("the file is no longer there", location.name)
            facts = folders[folder][name]
        return File(location.url, location.options, location.codec, **facts)

    if any(location.protocol in ("http", "https") for location in locations):  # the web has no listings
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(find, locations))
    return [find(location) for location in locations]


def describe(files: Sequence[File]) -> str:
    """Names and sizes, without folders or times, so that moved data resumes."""
    names = digest([(posixpath.basename(file.name), file.size) for file in files])
    return f"{len(files)} files of {sum(file.size for file in files)} bytes, names and sizes {names}"


def content(files: Sequence[File]) -> Content | None:
    if not files or not all(file.content for file in files):
        return None
    return Content(files[0].protocol, digest([file.content for file in files]), files[0].commit)


def _folder(location: Location) -> dict[str, dict[str, Any]]:
    fs, path = url_to_fs(location.url, **location.options)
    entries = {posixpath.basename(entry["name"]): entry for entry in fs.ls(posixpath.dirname(path), detail=True)}
    if not isinstance(fs, HfFileSystem):
        return {name: {"size": e["size"], "content": e.get("ETag", "")} for name, e in entries.items()}
    # Workers get a plain URL: a file system of their own would ask the API about the repo again.
    base, headers = fs.url(path).rpartition("/")[0], build_hf_headers(token=fs.token)
    shared = {"commit": getattr(fs.resolve_path(path), "revision", ""), "headers": headers}
    return {
        name: {
            "size": e["size"],
            "content": e.get("blob_id") or e.get("xet_hash") or "",
            "http": f"{base}/{quote(name)}",
        }
        | shared
        for name, e in entries.items()
    }


def _web_file(location: Location) -> dict[str, Any]:
    fs, path = url_to_fs(location.url, **location.options)
    options = location.options.get(location.protocol, {})
    options = options.get("client_kwargs", {}) | options
    headers = dict(options.get("headers", {}))
    if options.get("auth"):
        headers["Authorization"] = options["auth"].encode()
    size = fs.info(path)["size"]
    if size is None:
        raise FetchError("the server does not give its size; download it, or use a server that does", location.name)
    return {"size": size, "http": location.url, "headers": headers}
