"""Files in S3, and in any other store that fsspec reaches, such as Google's and Azure's."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fsspec.asyn import sync
from fsspec.core import url_to_fs

from shardmark.errors import FetchError
from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier

_FEW_FILES = 16  # are looked up one by one, since their folder may hold millions
_VERSIONS = ("generation", "ETag", "etag", "mtime", "created")  # as gcsfs, s3fs, adlfs and others call it
_MD5 = re.compile(r'"?[0-9a-f]{32}"?')

Entry = Mapping[str, Any]


class BucketStore(Store):
    keeps_versions_in_state = True

    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        wanted = Counter(posixpath.dirname(location.url) for location in locations)
        entries: dict[str, Entry] = {}
        for location in locations:
            if wanted.pop(posixpath.dirname(location.url), 0) > _FEW_FILES:
                with suppress(FetchError):  # reading a named key needs no right to list
                    entries |= retrier.call(location.name, partial(_list_folder, location))

        def look_up(location: Location) -> File:
            entry = entries.get(location.url) or retrier.call(location.name, partial(_describe, location))
            return location.found_in(self, entry["size"], version=_version(entry), content_id=_content_id(entry))

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(look_up, locations))

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        """fsspec has no conditional read. But bytes are of the right version if that is still there after them."""
        filesystem, path = _open_store(file)
        data = filesystem.cat_file(path, start=start, end=stop)
        entry = filesystem.info(path)
        if (entry["size"], _version(entry)) != (file.size, file.version):
            raise changed(file)
        yield data


class S3Store(BucketStore):
    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        """Under KMS or a key of the user's, an ETag only looks like an MD5. No listing tells, so one file must."""
        files = super().look_up(locations, retrier)
        if not retrier.call(files[0].name, partial(_has_own_key, files[0])):
            return files
        return [replace(file, content_id="") for file in files]

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        """The answer itself names its version, which saves the second request."""
        filesystem, path = _open_store(file)
        bucket, key, version_id = filesystem.split_path(path)
        arguments = filesystem.req_kw | ({"VersionId": version_id} if version_id else {})
        reply = filesystem.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **arguments)
        data = sync(filesystem.loop, reply["Body"].read)
        if _version(reply).strip('"') != file.version.strip('"'):
            raise changed(file)
        yield data


def _has_own_key(file: File) -> bool:
    filesystem, path = _open_store(file)
    bucket, key, _ = filesystem.split_path(path)
    head = filesystem.call_s3("head_object", filesystem.kwargs, Bucket=bucket, Key=key, **filesystem.req_kw)
    return head.get("ServerSideEncryption", "").startswith("aws:kms") or "SSECustomerAlgorithm" in head


def _open_store(location: Location) -> Any:
    """Without the cache of listings, which would hide a new version."""
    options = location.options.get(location.protocol, {}) | {"use_listings_cache": False}
    return url_to_fs(location.url, **{**location.options, location.protocol: options})


def _describe(location: Location) -> Entry:
    filesystem, path = _open_store(location)
    entry: Entry = filesystem.info(path)
    return entry


def _list_folder(member: Location) -> dict[str, Entry]:
    filesystem, path = _open_store(member)
    entries = filesystem.ls(posixpath.dirname(path), detail=True)
    return {f"{posixpath.dirname(member.url)}/{posixpath.basename(entry['name'])}": entry for entry in entries}


def _version(entry: Entry) -> str:
    return next((str(entry[key]) for key in _VERSIONS if entry.get(key)), "")


def _content_id(entry: Entry) -> str:
    """Empty where the same bytes may get another id: S3's ETag of an upload in parts, and Google's and Azure's etag."""
    if entry.get("crc32c"):  # every object of Google's has it, while composed ones lack an MD5
        return f"crc32c {entry['crc32c']}"
    if md5 := (entry.get("content_settings") or {}).get("content_md5"):  # Azure, unless uploaded in blocks
        return bytes(md5).hex()
    return str(entry["ETag"]) if _MD5.fullmatch(entry.get("ETag", "")) else ""
