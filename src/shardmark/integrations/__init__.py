"""Adapters for training frameworks. Each imports its framework, and nothing else in shardmark does."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This integration needs the {extra!r} extra: install shardmark[{extra}].", name=error.name
        ) from error
