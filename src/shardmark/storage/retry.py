"""Which faults pass, how long to wait for them, and what to say about the others.

Errors come from many clients, so they are told apart by their attributes and their causes, not by their classes.
"""

import asyncio
import errno
import logging
import re
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import tenacity

from shardmark.errors import DataError, FetchError, printable, summary

T = TypeVar("T")
log = logging.getLogger("shardmark")

_EXPLANATIONS = {
    401: "the token is missing or invalid; log in with `hf auth login`, or pass token= to load_dataset",
    403: "access is denied; check the credentials, and accept the terms of a gated dataset",
    404: "the file is not there; it or its revision was removed, or it is private",
}
_PASSING_ERRNOS = {  # of networks, and of the disks that are mounted over them
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.ENOBUFS, errno.EADDRNOTAVAIL),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_CLIENTS = ("aiobotocore", "aiohttp", "azure", "botocore", "google", "httpcore", "httpx", "requests", "urllib3")
_TRANSPORT_NAME = re.compile(r"Connect|Timeout|Transport|Protocol|Payload|Incomplete|Stream|Chunked|Service(Req|Res)")
_LASTING_NAMES = ("OfflineModeIsEnabled", "SSLCertVerificationError", "UnsupportedProtocol", "LocalProtocolError")
_FAILED_REFRESHES = ("CredentialRetrievalError", "MetadataRetrievalError")  # of botocore's credentials

_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=30)


class Notice(NamedTuple):
    """What a thread that reads has to tell the user. It travels to the loader with the next turn of samples."""

    warning: str = ""
    retries: int = 0
    generated: tuple[Hashable, str] | None = None  # some rows of a generator, and their signature in this worker


class StatusError(Exception):
    """An HTTP answer that holds no data."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str = "") -> None:
        self.status = status
        self.code = code  # the store's own name for it
        self.headers = headers


class Retrier:
    """Tries again until ``seconds`` pass without progress, or ``closed`` is set."""

    def __init__(
        self, seconds: float, closed: threading.Event | None = None, notices: deque[Notice] | None = None
    ) -> None:
        self.seconds = seconds
        self.stall_seconds = min(30.0, max(seconds / 4, 2.0))  # of silence, after which a request is given up
        self.closed = closed or threading.Event()
        self.kept: dict[str, bytes] | None = None  # whole files by their URLs, if they are to be fetched only once
        self._notices = deque() if notices is None else notices

    def call(self, file: str, attempt: Callable[[], T]) -> T:
        began = time.monotonic()
        try:
            try:
                return attempt()
            except Exception as error:
                if not may_pass(error):
                    raise
                failures = [error]
            result: T = self._retrying(file, began)(_after_failure, failures, attempt)
            return result
        except (DataError, MemoryError):
            raise
        except Exception as error:
            gave_up = f", and still after retry_seconds={self.seconds:g}" if may_pass(error) else ""
            # Not chained: a client's own message may hold a signed URL.
            raise FetchError(f"cannot be read: {_explain(error)}{gave_up}", file) from None

    def _retrying(self, file: str, began: float) -> tenacity.Retrying:
        """It is made only after a failure, since making it takes longer than a local read."""
        deadline = began + self.seconds
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_pass),
            stop=tenacity.stop_after_delay(deadline - time.monotonic()) | tenacity.stop_when_event_set(self.closed),
            wait=partial(_wait, deadline),
            sleep=self.closed.wait,  # type: ignore[arg-type]
            before_sleep=lambda state: self.note_retry(file, _failure(state), state.upcoming_sleep),
            reraise=True,
        )

    def note_retry(self, file: str, error: BaseException, wait: float = 0) -> None:
        self._notices.append(Notice(retries=1))
        level = logging.WARNING if wait > 2 else logging.INFO
        log.log(level, "%s: %s; retry in %.1f s", printable(file), _explain(error), wait)

    def warn(self, message: str) -> None:
        self.tell(Notice(warning=message))

    def tell(self, notice: Notice) -> None:
        self._notices.append(notice)


def _after_failure(failures: list[Exception], attempt: Callable[[], T]) -> T:
    """The failure that has already happened counts as the first try."""
    if failures:
        raise failures.pop()
    return attempt()


def _wait(deadline: float, state: tenacity.RetryCallState) -> float:
    wanted = _backoff(state) + _asked_to_wait(_failure(state))
    return max(0.0, min(deadline - time.monotonic(), wanted))


def is_network_error(error: BaseException) -> bool:
    """Whether another library's exception is about the transport, and not about the data."""
    return any(
        isinstance(cause, ConnectionError | TimeoutError | FileNotFoundError | PermissionError)
        or bool(getattr(cause, "errno", None))
        or type(cause).__module__.startswith((*_CLIENTS, "huggingface_hub"))
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _root_cause(error: BaseException) -> BaseException:
    return list(_causes(error))[-1]


def _failure(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome and state.outcome.exception()
    assert error
    return error


def _answer(error: BaseException) -> StatusError | None:
    """The HTTP answer behind an error, from whichever client."""
    for cause in _causes(error):
        reply = getattr(cause, "response", cause)
        status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
        code = ""
        if isinstance(reply, dict):  # botocore's
            code = str(reply.get("Error", {}).get("Code", ""))
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        elif type(cause).__name__ == "HttpError":  # gcsfs's
            status = getattr(cause, "code", None)
        if isinstance(status, int):
            return StatusError(status, getattr(reply, "headers", None) or {}, code)
    return None


def _asked_to_wait(error: BaseException) -> int:
    """The seconds that the server names, in the Hub's header or in the standard one."""
    answer = _answer(error)
    if answer is None:
        return 0
    limit = answer.headers.get("RateLimit", "")
    has_quota_left = re.search(r"\br=[1-9]", limit)  # then the wait is for something else, such as a burst
    if answer.status == 429 and not has_quota_left and (reset := re.search(r"\bt=(\d+)", limit)):
        return int(reset[1])
    after = re.fullmatch(r"\d+", answer.headers.get("Retry-After", ""))
    return int(after[0]) if after else 0


def may_pass(error: BaseException) -> bool:
    """Only what is known to pass does. All causes count, since fsspec reports a time-out as a missing file."""
    causes = list(_causes(error))
    if isinstance(error, DataError) or any(map(_is_lasting, causes)):
        return False
    if any(type(cause).__name__ in _FAILED_REFRESHES for cause in causes):
        return True
    if (answer := _answer(error)) and answer.status >= 300:
        return answer.status in (408, 429) or answer.status >= 500
    return any(map(_is_transport_fault, causes))


def _is_lasting(error: BaseException) -> bool:
    """Some clients keep only the text of a bad certificate's error."""
    return type(error).__name__ in _LASTING_NAMES or "CERTIFICATE_VERIFY_FAILED" in str(error)


def _is_transport_fault(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | asyncio.TimeoutError | socket.gaierror | ssl.SSLError):
        return True
    if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
        return True
    return any(
        kind.__module__.startswith(_CLIENTS) and _TRANSPORT_NAME.search(kind.__name__) for kind in type(error).mro()
    )


def _explain(error: BaseException) -> str:
    if (answer := _answer(error)) and answer.status >= 300:
        status = f"HTTP {answer.status} {answer.code[:60]}" if answer.code.isalpha() else f"HTTP {answer.status}"
        return f"{status}: {_EXPLANATIONS[answer.status]}" if answer.status in _EXPLANATIONS else status
    if isinstance(error, FileNotFoundError | PermissionError) and not may_pass(error):
        return _EXPLANATIONS[404 if isinstance(error, FileNotFoundError) else 403]
    cause = _root_cause(error) if isinstance(error, FileNotFoundError) else error
    return re.sub(r"\w+://\S+", "<url>", summary(cause))[:200]
