"""An exception as a value, so that it can leave a worker or take a batch's place in the order."""

import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from shardmark.errors import portable


class WorkerTraceback(Exception):
    pass


class Failure:
    def __init__(self, error: Exception, worker_traceback: str = "") -> None:
        self.error = error
        self._worker_traceback = worker_traceback

    def __reduce__(self) -> tuple[Any, ...]:
        info = get_worker_info()
        lines = [f"in worker {info.id if info else '?'}:\n", *traceback.format_exception(self.error)]
        return Failure, (portable(self.error), "".join(lines))

    def throw(self) -> NoReturn:
        """Only once. It lets go of the error, whose traceback would otherwise keep a loop and its workers alive."""
        if self._worker_traceback:
            raise vars(self).pop("error") from WorkerTraceback(self._worker_traceback)
        raise vars(self).pop("error")


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or its ``Failure``."""
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(error)
