"""A read-only stand-in for the Hugging Face Hub on 127.0.0.1, which is also a plain web server.

``root/org/name/...`` is the dataset repo ``org/name``, and ``/files/...`` serves ``root`` as any web server would.
As on the real Hub, a file's URL leads to a rationed resolver, which redirects to a signed address that expires.
Put ``hub.env`` in the environment before importing datasets, then set ``datasets.config.USE_PARQUET_EXPORT = False``.
"""

import hashlib
import json
import math
import random
import re
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

_REPO = r"(\w[\w.-]*/\w[\w.-]*)"
_API = re.compile(rf"/api/datasets/{_REPO}(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(rf"/datasets/{_REPO}/(resolve)/([^/]+)/(.+)")


def _digest(value):
    return hashlib.sha1(repr(value).encode(), usedforsecurity=False).hexdigest()


def _digest_of_file(path):
    digest = hashlib.sha1(usedforsecurity=False)
    with path.open("rb") as file:
        while part := file.read(1 << 20):
            digest.update(part)
    return digest.hexdigest()


class Hub(ThreadingHTTPServer):
    """The attributes that ``reset`` sets may be changed while it runs."""

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_OFFLINE": "0"}
        self.env |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("TELEMETRY", "XET", "IMPLICIT_TOKEN")}
        self.lock = threading.Lock()
        self._old, self._blobs, self._listings = {}, {}, {}
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exc):
        self.shutdown()
        self.server_close()

    def reset(self):
        self.latency, self.stall_seconds, self.reset_seconds = 0.0, 2.0, 0
        self.script = []  # faults for the next file requests: a status, "cut", "shift", "stall", "drop" or None
        self.faults, self.rate, self.random = [], 0.0, random.Random(0)  # then these, for that share of requests
        self.token = None  # if set, every repo is private
        self.signs = True  # or else the resolver gives the bytes itself, as it does for small files
        self.cdn = self  # the Hub that serves the signed addresses, under another host name
        self.lifetime, self.signature = 3600, 0  # an address lasts so many seconds, or until the signature is changed
        self.expired_status = 403
        self.quota_left = None  # if set, an injected 429 says so, and asks for a wait of one second
        self.quota, self.quota_seconds = {}, 300  # requests in each window, for "api" and for "resolvers"
        self._window, self._used = time.monotonic(), Counter()
        self.frozen = False  # whether listings are made only once
        self.page, self.ranges = 1000, True
        self.forget()

    def forget(self):
        """``requests`` and ``bytes`` count by kind: info, tree, paths-info, head, card, redirect, file, other.

        ``rationed`` counts by quota, and ``refused`` those that were over it.
        """
        self.requests, self.bytes, self.injected = Counter(), Counter(), 0
        self.rationed, self.refused = Counter(), 0
        self.log = []  # method, path, Range, Authorization

    def keep(self, repo):
        """Go on serving the repo's present commit after its files are edited."""
        commit, entries = self.listing(self.root / repo)
        self._old[commit] = shutil.copytree(self.root / repo, self.root / ".old" / commit), entries
        return commit

    def listing(self, folder):
        if not self.frozen or folder not in self._listings:
            self._listings[folder] = self._list(folder)
        return self._listings[folder]

    def _list(self, folder):
        entries = {}
        for path in sorted(folder.rglob("*")):
            name, stat = path.relative_to(folder).as_posix(), path.stat()
            if path.is_dir():
                entries[name] = {"type": "directory", "path": name, "size": 0, "oid": _digest(name)}
                continue
            key = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if key not in self._blobs:
                self._blobs[key] = _digest_of_file(path)
            entries[name] = {"type": "file", "path": name, "size": stat.st_size, "oid": self._blobs[key]}
        return _digest((folder.name, entries)), entries

    def ration(self, quota):
        """Count one request against a quota, and return the seconds to wait if it is over that."""
        with self.lock:
            if time.monotonic() >= self._window + self.quota_seconds:
                self._window, self._used = time.monotonic(), Counter()
            if self._used[quota] >= self.quota.get(quota, math.inf):
                self.refused += 1
                return math.ceil(self._window + self.quota_seconds - time.monotonic())
            self._used[quota] += 1
            self.rationed[quota] += 1
            return None

    def admit(self, kind, entry):
        """Count one request, and return the fault it is due, if any."""
        with self.lock:
            self.requests[kind] += 1
            self.log.append(entry)
            if kind != "file":
                return None
            unlucky = self.random.random() < self.rate
            fault = self.script.pop(0) if self.script else self.random.choice(self.faults) if unlucky else None
            self.injected += fault is not None
            return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format, *args):
        pass

    def handle(self):
        with suppress(ConnectionError):  # clients may hang up at any moment
            super().handle()

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repo, action, revision, path = (unquote(g or "") for g in (match.groups() if match else [""] * 4))
        plain = url.path.startswith("/files/")
        self.kind = "other" if not match else action if action in ("tree", "paths-info") else "info"
        if action == "resolve" or plain:
            self.kind = "head" if self.command == "HEAD" else "card" if path == "README.md" else "file"
        if action == "resolve" and self.kind == "file" and hub.signs:
            self.kind = "redirect"
        token = self.headers.get("Authorization")
        self.fault = hub.admit(self.kind, (self.command, self.path, self.headers.get("Range"), token))
        time.sleep(hub.stall_seconds if self.fault == "stall" else hub.latency)
        if self.fault in ("drop", "stall"):
            self.close_connection = True
            return None
        if isinstance(self.fault, int):
            limit = {"RateLimit": f'"resolvers";r=0;t={hub.reset_seconds}'} if self.fault == 429 else {}
            if self.fault == 429 and hub.quota_left:
                limit = {"RateLimit": f'"resolvers";r={hub.quota_left};t=290', "Retry-After": "1"}
            return self._reply(self.fault, b"injected fault", limit)
        quota = "resolvers" if action == "resolve" else "api"
        if match and (wait := hub.ration(quota)) is not None:
            return self._reply(429, b"over the quota", {"RateLimit": f'"{quota}";r=0;t={wait}'})
        if plain and self._is_refused(parse_qs(url.query)):
            return self._reply(hub.expired_status, b"expired", {})
        if plain:
            file = (hub.root / unquote(url.path.removeprefix("/files/"))).resolve()
            inside = file.is_relative_to(hub.root.resolve()) and file.is_file()
            return self._file(file, {"ETag": f'"{file.stat().st_mtime_ns:x}"'}) if inside else self._reply(404, b"", {})
        if hub.token and token != f"Bearer {hub.token}":
            return self._reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if not match or not (hub.root / repo).is_dir():
            return self._missing("RepoNotFound")
        folder = hub.root / repo
        commit, entries = hub.listing(folder)
        if revision in hub._old:
            commit, (folder, entries) = revision, hub._old[revision]
        elif revision not in ("", "main", commit):
            return self._missing("RevisionNotFound")
        found = entries.get(path, {}).get("type")
        if self.kind == "info":
            files = [{"rfilename": p} for p, e in entries.items() if e["type"] == "file"]
            return self._json({"id": repo, "sha": commit, "private": bool(hub.token), "siblings": files})
        if action == "paths-info":
            return self._json([entries[p] for p in form.get("paths", []) if p in entries])
        if action == "tree" and (not path or found == "directory"):
            return self._tree(url, entries, f"{path}/" if path else "")
        if action != "resolve" or found != "file":
            return self._missing("EntryNotFound", commit)
        headers = {"ETag": f'"{entries[path]["oid"]}"', "X-Repo-Commit": commit}
        if hub.signs and path != "README.md":
            return self._redirect(folder / path, entries[path], commit)
        return self._file(folder / path, headers)

    do_HEAD = do_POST = do_GET

    def _redirect(self, file, entry, commit):
        """An address that is asked for with a range holds for that range alone."""
        hub = self.server
        there = f"http://localhost:{hub.cdn.server_port}/files/{quote(file.relative_to(hub.root).as_posix())}"
        query = {"Expires": time.time() + hub.lifetime, "Signature": f"signed{hub.cdn.signature}"}
        query |= {"Range": self.headers["Range"]} if "Range" in self.headers else {}
        linked = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{entry["oid"]}"', "X-Linked-Size": str(entry["size"])}
        self._reply(302, b"", linked | {"Location": f"{there}?{urlencode(query)}"})

    def _is_refused(self, query):
        if "Signature" not in query:
            return False
        is_current = (
            query["Signature"] == [f"signed{self.server.signature}"] and float(query["Expires"][0]) > time.time()
        )
        return not is_current or query.get("Range", [self.headers.get("Range")]) != [self.headers.get("Range")]

    def _tree(self, url, entries, prefix):
        deep = "recursive=true" in url.query.lower()
        found = [e for p, e in entries.items() if p.startswith(prefix) and (deep or "/" not in p[len(prefix) :])]
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        stop = start + self.server.page
        link = f'<{self.server.url}{url.path}?recursive={deep}&cursor={stop}>; rel="next"'
        self._json(found[start:stop], {"Link": link} if stop < len(found) else {})

    def _file(self, path, headers):
        size = path.stat().st_size
        status, start, stop = 200, 0, size
        wanted = self.server.ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted and any(wanted.groups()):
            first, last = wanted.groups()
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            if self.fault == "shift":  # as a proxy may that has another range in its cache
                start = max(0, start - 7)
            if start >= stop:
                return self._reply(416, b"", {"Content-Range": f"bytes */{size}"})
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            headers["Accept-Ranges"] = "bytes" if self.server.ranges else "none"
            return self._reply(status, file.read(stop - start), headers)

    def _json(self, value, headers=None):
        self._reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))

    def _missing(self, code, commit=""):
        self._reply(404, code.encode(), {"X-Error-Code": code} | ({"X-Repo-Commit": commit} if commit else {}))

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        if self.fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        body = b"" if self.command == "HEAD" else body
        with self.server.lock:  # before sending, so a client that has its answer sees the count
            self.server.bytes[self.kind] += len(body)
        self.end_headers()
        self.wfile.write(body)
