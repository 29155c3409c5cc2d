"""The files of a source: their sizes, their content ids, and the store that gives their bytes.

URLs and their options may hold credentials. Only ``name`` is fit for a message, and none of it for a state.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from shardmark.errors import FetchError
from shardmark.order.seeds import digest
from shardmark.storage.retry import Retrier

if TYPE_CHECKING:
    from shardmark.storage.cache import DiskCache

_COMPRESSIONS = ("gzip", "bz2", "xz", "zstd", "lz4")


@dataclass(frozen=True)
class Location:
    """A file as ``load_dataset`` resolved it."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)  # for fsspec
    chain: str = ""  # the links in front of the URL, such as ``gzip://name::``

    @property
    def codec(self) -> str:
        """That of a file that is compressed as a whole, "zip" for all of an archive, and "part" for any other chain."""
        links = self.chain.split("::")[:-1]
        if not links:
            return ""
        protocol, _, member = links[0].partition("://")
        is_whole = len(links) == 1 and (protocol in _COMPRESSIONS or (protocol, member) == ("zip", ""))
        return protocol if is_whole else "part"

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

    def found_in(self, store: "Store", size: int, **details: Any) -> "File":
        return File(self.url, self.options, self.chain, store=store, size=size, **details)


@dataclass(frozen=True, kw_only=True)
class File(Location):
    """A location that has been looked up."""

    store: "Store" = field(repr=False, compare=False)
    size: int
    version: str = ""  # changes whenever the file is replaced
    content_id: str = ""  # a hash of the bytes alone, if the store gives one
    commit: str = ""


class Store(ABC):
    """Where some files of one source are kept. It is pickled for workers, and used by many threads at once."""

    cache: "DiskCache | None" = None
    keeps_versions_in_state = False  # whether a resume compares them, for files that have no content id

    @abstractmethod
    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]: ...

    @abstractmethod
    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        """One try at the bytes from ``start`` on, of the version that was looked up. It may give too few or many."""


def changed(file: File) -> FetchError:
    return FetchError(
        f"it had {file.size} bytes at the start and has changed since. Restore it and resume from the last state",
        file.name,
    )


def describe_files(files: Sequence[File]) -> str:
    """For the fingerprint: names and sizes, without folders or times, so that moved data resumes."""
    names = digest([(posixpath.basename(file.name), file.size) for file in files])
    return f"{len(files)} files of {sum(file.size for file in files)} bytes, names and sizes {names}"
