"""The files of a source: their sizes, their content ids, and how to reach them.

URLs and their options may hold credentials. Only ``name`` is fit for a message, and none of it for a state.
"""

import os
import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from fsspec.core import url_to_fs
from huggingface_hub import HfFileSystem
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardmark.checkpoint.state import Content
from shardmark.errors import FetchError
from shardmark.order.seeds import digest
from shardmark.storage.retry import Retrier

_WEB = ("http", "https")


@dataclass(frozen=True)
class Location:
    """A file as ``load_dataset`` resolved it."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)  # for fsspec
    codec: str = ""  # of its compression

    @property
    def protocol(self) -> str:
        """Empty for a local file."""
        protocol, separator, _ = self.url.partition("://")
        return protocol if separator else ""

    @property
    def name(self) -> str:
        """The URL without credentials, for messages and origins."""
        if self.protocol in ("", "hf"):
            return self.url
        parts = urlsplit(self.url)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path}"


@dataclass(frozen=True)
class File(Location):
    """A location that has been looked up."""

    size: int = 0
    content_id: str = ""
    commit: str = ""
    http_url: str = field(default="", repr=False)  # set where we send the requests ourselves
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)


class Listing:
    """The files at some locations, looked up when they are first needed."""

    def __init__(self, locations: Sequence[Location], retry_seconds: float) -> None:
        self.locations = locations
        self._retry_seconds = retry_seconds
        self._files: list[File] | None = None

    @property
    def files(self) -> list[File]:
        if self._files is None:
            self._files = list_files(self.locations, self._retry_seconds)
        return self._files

    @property
    def is_remote(self) -> bool:
        return bool(self.locations and self.locations[0].protocol)


def list_files(locations: Sequence[Location], retry_seconds: float) -> list[File]:
    """Look the files up by folder. For the Hub and buckets, ``load_dataset`` has left those listings cached."""
    retrier = Retrier(retry_seconds)
    folders: dict[str, _Folder] = {}

    def look_up(location: Location) -> File:
        file = File(location.url, location.options, location.codec)
        if not file.protocol:
            return replace(file, size=retrier.call(file.name, partial(os.path.getsize, file.url)))
        if file.protocol in _WEB:
            return retrier.call(file.name, partial(_ask_web_server, file))
        folder = posixpath.dirname(file.url)
        if folder not in folders:
            folders[folder] = retrier.call(file.name, partial(_Folder, file))
        return folders[folder].look_up(file)

    if any(location.protocol in _WEB for location in locations):  # the web has no listings, so each is a request
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(look_up, locations))
    return [look_up(location) for location in locations]


def describe_files(files: Sequence[File]) -> str:
    """For the fingerprint: names and sizes, without folders or times, so that moved data resumes."""
    names = digest([(posixpath.basename(file.name), file.size) for file in files])
    return f"{len(files)} files of {sum(file.size for file in files)} bytes, names and sizes {names}"


def describe_content(files: Sequence[File]) -> Content | None:
    """None unless the store gives every file a content id."""
    if not files or not all(file.content_id for file in files):
        return None
    return Content(files[0].protocol, digest([file.content_id for file in files]), files[0].commit)


class _Folder:
    """The listing of the folder that a file is in, on the Hub or in a bucket."""

    def __init__(self, member: File) -> None:
        filesystem, path = url_to_fs(member.url, **member.options)
        entries = filesystem.ls(posixpath.dirname(path), detail=True)
        self._entries = {posixpath.basename(entry["name"]): entry for entry in entries}
        self._hub_url = ""
        if isinstance(filesystem, HfFileSystem):
            # Workers get a plain URL: a file system of their own would ask the API about the repo again.
            self._hub_url = filesystem.url(path).rpartition("/")[0]
            self._headers = build_hf_headers(token=filesystem.token)
            self._commit = getattr(filesystem.resolve_path(path), "revision", "")

    def look_up(self, file: File) -> File:
        name = posixpath.basename(file.url)
        entry = self._entries.get(name)
        if entry is None:
            raise FetchError("the file is no longer there", file.name)
        if not self._hub_url:
            return replace(file, size=entry["size"], content_id=entry.get("ETag", ""))
        return replace(
            file,
            size=entry["size"],
            content_id=entry.get("blob_id") or entry.get("xet_hash") or "",
            commit=self._commit,
            http_url=f"{self._hub_url}/{quote(name)}",
            headers=self._headers,
        )


def _ask_web_server(file: File) -> File:
    filesystem, path = url_to_fs(file.url, **file.options)
    size = filesystem.info(path)["size"]
    if size is None:
        raise FetchError("the server does not give its size; download it, or use a server that does", file.name)
    options = file.options.get(file.protocol, {})
    options = options.get("client_kwargs", {}) | options
    headers = dict(options.get("headers", {}))
    if options.get("auth"):
        headers["Authorization"] = options["auth"].encode()
    return replace(file, size=size, http_url=file.url, headers=headers)
