"""Looks up the files of a source in their stores, once and only when they are needed."""

import zlib
from collections.abc import Sequence

from shardmark.checkpoint.state import Content
from shardmark.order.seeds import digest
from shardmark.storage.buckets import BucketStore, S3Store
from shardmark.storage.cache import DiskCache
from shardmark.storage.fetch import read_range
from shardmark.storage.files import File, Location, Store
from shardmark.storage.hub import HubStore
from shardmark.storage.local import LocalStore, content_of
from shardmark.storage.retry import Retrier
from shardmark.storage.web import WebStore

_STORES: dict[str, type[Store]] = {
    "": LocalStore,
    "hf": HubStore,
    "http": WebStore,
    "https": WebStore,
    "s3": S3Store,
    "s3a": S3Store,
}
_SAMPLED_FILES = 4
_SAMPLED_BYTES = 16 << 10


class Listing:
    def __init__(self, locations: Sequence[Location], retry_seconds: float, cache: DiskCache | None) -> None:
        self.locations = locations
        self.declared_rows: int | None = None  # of all these files, by the dataset card
        self._retry_seconds = retry_seconds
        self._cache = cache
        self._files: list[File] | None = None
        self._sample = ""
        self._local_content: Content | None = None

    @property
    def files(self) -> list[File]:
        if self._files is None:
            self._files = self._look_up()
        return self._files

    @property
    def is_remote(self) -> bool:
        return bool(self.locations and self.locations[0].protocol)

    @property
    def lacks_cache(self) -> bool:
        return self.is_remote and self._cache is None

    def of(self, locations: Sequence[Location]) -> "Listing":
        """A listing of other locations, with the same settings."""
        return Listing(locations, self._retry_seconds, self._cache)

    def content(self) -> Content | None:
        """What a state keeps, to tell whether files of the same names and sizes hold the same bytes."""
        files = self.files
        if files and not any(file.protocol for file in files):
            self._local_content = self._local_content or content_of(files)
            return self._local_content
        ids = [file.content_id or (file.version if file.store.keeps_versions_in_state else "") for file in files]
        if not files or not all(ids):
            return None
        if files[0].store.keeps_versions_in_state and not self._sample:
            self._sample = digest([self._checksum_of_ends(file) for file in files[:: -(-len(files) // _SAMPLED_FILES)]])
        are_hashes = all(file.content_id for file in files)
        return Content(files[0].protocol, digest(ids), files[0].commit, self._sample, are_hashes)

    def _checksum_of_ends(self, file: File) -> list[int]:
        starts = {0, max(0, file.size - _SAMPLED_BYTES)}
        retrier = Retrier(self._retry_seconds)
        return [zlib.crc32(read_range(file, start, start + _SAMPLED_BYTES, retrier)) for start in sorted(starts)]

    def _look_up(self) -> list[File]:
        by_protocol: dict[str, list[Location]] = {}
        for location in self.locations:
            by_protocol.setdefault(location.protocol, []).append(location)
        found = {}
        for protocol, locations in by_protocol.items():
            store = _STORES.get(protocol, BucketStore)()
            store.cache = self._cache if protocol else None
            found[protocol] = iter(store.look_up(locations, Retrier(self._retry_seconds)))
        return [next(found[location.protocol]) for location in self.locations]
