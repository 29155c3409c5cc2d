"""Files on the Hugging Face Hub, at one commit.

A file's URL leads to the *resolver*, which rations requests. That redirects to a signed address on a CDN, which does
not, and which expires after about an hour. So a file is resolved once, and again after any failure of its address.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from fsspec.core import url_to_fs
from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardmark.errors import FetchError
from shardmark.storage import http
from shardmark.storage.addresses import AddressBook
from shardmark.storage.files import File, Location, Store, changed
from shardmark.storage.retry import Retrier, StatusError, may_pass

_COMMIT = re.compile(r"[0-9a-f]{40}")
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_NEW_ADDRESSES = 2  # that may be refused in a row, before the refusal counts as lasting


class _Folder(NamedTuple):
    """Workers get its plain URL, since a file system of their own would ask the API about the repo again."""

    url: str
    commit: str  # empty in a bucket of the Hub, which has none
    token: Any  # as load_dataset got it; for None, the current one is read for each request


class HubStore(Store):
    def __init__(self) -> None:
        self._folders: dict[str, _Folder] = {}
        self._commits: dict[tuple[str, str], str] = {}  # by repo and branch
        self._addresses = AddressBook()

    def look_up(self, locations: Sequence[Location], retrier: Retrier) -> list[File]:
        """By folder. ``load_dataset`` has left those listings cached, if it pinned a commit itself."""
        listings: dict[str, Mapping[str, Any]] = {}
        files = []
        for location in locations:
            folder, name = posixpath.split(location.url)
            if folder not in listings:
                listings[folder] = retrier.call(location.name, partial(self._list_folder, location))
            if (entry := listings[folder].get(name)) is None:
                raise FetchError("the file is no longer there", location.name)
            content_id = entry.get("blob_id") or entry.get("xet_hash") or ""
            details = {"version": content_id, "content_id": content_id, "commit": self._folders[folder].commit}
            files.append(location.found_in(self, entry["size"], **details))
        return files

    def request(self, file: File, start: int, stop: int, retrier: Retrier) -> Iterator[bytes]:
        folder = self._folders[posixpath.dirname(file.url)]
        url = f"{folder.url}/{quote(posixpath.basename(file.url))}"
        for tries_left in range(_NEW_ADDRESSES, -1, -1):
            address = self._addresses.get(url, partial(_resolve, url, folder, file, retrier))
            headers = http.range_header(start, stop) | _credentials(address, folder)
            try:
                with http.send(get_session(), "GET", address, headers, retrier) as reply:
                    rest = yield from http.read_body(reply, file, start, stop, retrier)
                break
            except Exception as error:
                if address == url or isinstance(error, FetchError):
                    raise
                self._addresses.distrust(url, address)  # it may have expired, or the resolver may know another host
                if may_pass(error) or not tries_left:
                    raise
        yield rest

    def _list_folder(self, member: Location) -> dict[str, Any]:
        filesystem, path = url_to_fs(member.url, **member.options)
        resolved = filesystem.resolve_path(path)
        commit = getattr(resolved, "revision", "")
        if commit and not _COMMIT.fullmatch(commit):
            commit = self._commit_of(filesystem, resolved)
            repo = resolved.repo_id if resolved.repo_type == "model" else f"{resolved.repo_type}s/{resolved.repo_id}"
            path = f"{repo}@{commit}/{resolved.path_in_repo}"
        entries = filesystem.ls(posixpath.dirname(path), detail=True)
        url = filesystem.url(path).rpartition("/")[0]
        self._folders[posixpath.dirname(member.url)] = _Folder(url, commit, filesystem.token)
        return {posixpath.basename(entry["name"]): entry for entry in entries}

    def _commit_of(self, filesystem: Any, resolved: Any) -> str:
        branch = resolved.repo_id, resolved.revision
        if branch not in self._commits:
            api = HfApi(filesystem.endpoint, filesystem.token)
            info = api.repo_info(resolved.repo_id, revision=resolved.revision, repo_type=resolved.repo_type)
            self._commits[branch] = str(info.sha)
        return self._commits[branch]


def _resolve(url: str, folder: _Folder, file: File, retrier: Retrier) -> str:
    """Where the bytes are. It asks without a range, since the address might hold for that range alone."""
    for _ in range(_MAX_REDIRECTS):
        with http.send(get_session(), "HEAD", url, _credentials(url, folder), retrier) as reply:
            b"".join(reply.body)  # so that the connection is kept
        if reply.status >= 400:
            raise StatusError(reply.status, reply.headers)
        if not folder.commit and reply.headers.get("X-Xet-Hash", file.content_id) != file.content_id:
            raise changed(file)
        if reply.status not in _REDIRECTS:
            break
        url = urljoin(url, reply.headers["Location"])
        if not _is_on_hub(url, folder):  # or else the repo has been renamed
            break
    return url


def _credentials(url: str, folder: _Folder) -> dict[str, str]:
    return build_hf_headers(token=folder.token if _is_on_hub(url, folder) else False)


def _is_on_hub(url: str, folder: _Folder) -> bool:
    return urlsplit(url)[:2] == urlsplit(folder.url)[:2]
