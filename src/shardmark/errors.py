"""What users are told when something is wrong: the errors that they catch, warnings, and checks of arguments."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import cloudpickle

T = TypeVar("T")

_SECRET_PARTS = re.compile(r"\?[\w%.-]+=[^\s'\"]*|(?<=://)[^/\s]*@")  # a query, or a user and a password


class StateMismatchError(ValueError):
    """A state is damaged or was saved for other data or another recipe, or the ranks disagree on theirs.

    Example:
        ```python
        try:
            loader.load_state_dict(state)
        except StateMismatchError as error:
            print(error)  # it has the saved and the current value
        ```
    """


class DataError(RuntimeError):
    """Data could not be read, or a function of yours failed on it. The last state still resumes.

    Args:
        reason: What went wrong.
        file: Where, or `None` if that is unknown. It is an attribute too.
        row: Counted from 0, or `None`. It is an attribute too.

    Example:
        ```python
        try:
            batch = loader.peek()
        except DataError as error:
            print(error.file, error.row)
        ```
    """

    def __init__(self, reason: str, file: str | None = None, row: int | None = None) -> None:
        super().__init__(reason, file, row)
        self.reason = reason
        self.file = file
        self.row = row

    def __str__(self) -> str:
        if not self.file:
            return printable(self.reason)
        place = self.file if self.row is None else f"{self.file}, row {self.row}"
        return printable(f"{place}: {self.reason}")


class FetchError(DataError):
    """The bytes did not arrive. They may be sound, so this is never skipped."""


@contextmanager
def leaving_bad_data_to_the_run() -> Iterator[None]:
    """For a look at the data before a run. Bad data only ends the ``with`` block, since the run itself will report it.

    A failed fetch is raised, because no plan may depend on the network.
    """
    try:
        yield
    except FetchError:
        raise
    except DataError:
        pass


def damaged_state(fault: object) -> StateMismatchError:
    return StateMismatchError(printable(f"The state is damaged: {fault}. Load another checkpoint."))


def summary(error: BaseException) -> str:
    """Another library's exception, short enough to quote, and without the parts of a URL that may be secret."""
    text = f"{type(error).__name__}: {error}"[:2000]
    return printable(_SECRET_PARTS.sub("", text)[:300])


def portable(error: Exception) -> Exception:
    """The error, or one with its text if it cannot be sent to another process."""
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def printable(text: str) -> str:
    """Messages quote users' data, which must not steer a terminal or forge a line of a log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def warn(message: str) -> None:
    warnings.warn(f"shardmark: {message}", UserWarning, stacklevel=2)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Check an argument. numpy's and torch's integers pass, and booleans do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value.__index__())


def agreed(what: str, *values: T | None) -> T | None:
    """The value of a setting that can be given in several places, or None if it is given in none."""
    given = {value for value in values if value is not None}
    if len(given) > 1:
        raise ValueError(f"The {what} are given more than once, as {sorted(given, key=str)}. Keep one.")
    return given.pop() if given else None
