"""The errors that users catch, and the way they are warned."""

import warnings
from collections.abc import Iterator


class StateMismatchError(ValueError):
    """A state is damaged or was saved for other data or another recipe, or the ranks disagree on theirs."""


class DataError(RuntimeError):
    """Data could not be read, or a user's function failed on it.

    ``file`` and ``row`` (from 0) say where, or are None where that is unknown.
    """

    def __init__(self, reason: str, file: str | None = None, row: int | None = None) -> None:
        super().__init__(reason, file, row)
        self.reason, self.file, self.row = reason, file, row

    def __str__(self) -> str:
        place = self.file if self.row is None else f"{self.file}, row {self.row}"
        return printable(f"{place}: {self.reason}" if self.file else self.reason)


class FetchError(DataError):
    """The bytes did not arrive. They may be sound, so this is never skipped."""


def summary(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}"[:300])


def printable(text: str) -> str:
    """Messages quote users' data, which must not steer a terminal or forge a line of a log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def is_network(error: BaseException) -> bool:
    """Whether another library's exception is about the transport, and not about the data."""
    clients = ("aiohttp", "botocore", "httpcore", "httpx", "huggingface_hub", "requests", "urllib3")
    return any(
        isinstance(link, ConnectionError | TimeoutError | FileNotFoundError | PermissionError)
        or bool(getattr(link, "errno", None))
        or type(link).__module__.startswith(clients)
        for link in causes(error)
    )


def warn(message: str) -> None:
    warnings.warn(f"shardmark: {message}", UserWarning, stacklevel=2)
