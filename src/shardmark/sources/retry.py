"""Which faults pass, how long to wait for them, and what to say about the others."""

import errno
import logging
import re
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import tenacity

from shardmark.errors import DataError, FetchError, causes
from shardmark.host import Host

T = TypeVar("T")
log = logging.getLogger("shardmark")

_CAUSES = {
    401: "the token is missing or invalid; log in with `hf auth login`, or pass token= to load_dataset",
    403: "access is denied; check the credentials, and accept the terms of a gated dataset",
    404: "the file is not there; it or its revision was removed, or it is private",
}
_LASTING = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR)
_MISTAKES = (DataError, MemoryError, ImportError, TypeError, AttributeError, NotImplementedError)
_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=30)


class StatusError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class Patience:
    """Tries again until ``seconds`` pass without progress, or the host closes."""

    def __init__(self, seconds: float, host: Host | None = None) -> None:
        self.seconds, self.host = seconds, host
        self.stall = min(30.0, max(seconds / 4, 2.0))  # silence after which a request is given up

    def call(self, file: str, attempt: Callable[[], T]) -> T:
        closed = self.host.closed if self.host else threading.Event()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_passes),
            stop=tenacity.stop_after_delay(self.seconds) | tenacity.stop_when_event_set(closed),
            wait=self._wait,
            sleep=closed.wait,  # type: ignore[arg-type]
            before_sleep=lambda state: self.note(file, _failure(state), state.upcoming_sleep),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except (DataError, MemoryError):
            raise
        except Exception as error:
            gave_up = f", and still after retry_seconds={self.seconds:g}" if _passes(error) else ""
            # Not chained: a client's own message may hold a signed URL.
            raise FetchError(f"cannot be read: {_cause(error)}{gave_up}", file) from None

    def note(self, file: str, error: BaseException, wait: float = 0) -> None:
        if self.host:
            self.host.news.append(None)
        log.log(logging.WARNING if wait > 2 else logging.INFO, "%s: %s; retry in %.1f s", file, _cause(error), wait)

    def warn(self, message: str) -> None:
        if self.host:
            self.host.news.append(message)

    def _wait(self, state: tenacity.RetryCallState) -> float:
        headers = _answer(_failure(state))[1]
        told = re.search(r"\bt=(\d+)", headers.get("RateLimit", "")) if _answer(_failure(state))[0] == 429 else None
        told = told or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        left = self.seconds - (state.seconds_since_start or 0)
        return max(0.0, min(left, _backoff(state) + (int(told[1]) if told else 0)))


def _failure(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome and state.outcome.exception()
    assert error
    return error


def _answer(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error, from whichever client."""
    for link in causes(error):
        reply = getattr(link, "response", link)
        status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
        if isinstance(status, int):
            return status, getattr(reply, "headers", None) or {}
    return None, {}


def _passes(error: BaseException) -> bool:
    if isinstance(error, _MISTAKES) or not isinstance(error, Exception):
        return False
    if status := _answer(error)[0]:
        return status in (408, 429) or status >= 500
    root = list(causes(error))[-1]  # fsspec reports a time-out as a missing file
    lasting = isinstance(root, FileNotFoundError | PermissionError) or getattr(root, "errno", None) in _LASTING
    if isinstance(error, FileNotFoundError | PermissionError) and hasattr(root, "response"):
        lasting = True  # s3fs, translating the bucket's own answer
    return not lasting and type(error).__name__ not in ("OfflineModeIsEnabled", "NoCredentialsError")


def _cause(error: BaseException) -> str:
    if status := _answer(error)[0]:
        return f"HTTP {status}" + (f": {_CAUSES[status]}" if status in _CAUSES else "")
    if isinstance(error, FileNotFoundError | PermissionError) and not _passes(error):
        return _CAUSES[404 if isinstance(error, FileNotFoundError) else 403]
    root = list(causes(error))[-1] if isinstance(error, FileNotFoundError) else error
    return re.sub(r"\w+://\S+", "<url>", f"{type(root).__name__}: {root}")[:200]
