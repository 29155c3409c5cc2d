"""Counts and warnings that outlast an iteration. They are no part of the state."""

from collections.abc import Iterable

from shardmark.errors import warn
from shardmark.storage.retry import Notice
from shardmark.timing import Clock


class Reports:
    def __init__(self) -> None:
        self.retries = 0
        self.worker_restarts = 0
        self.wait_seconds = 0.0
        self.first_wait_seconds = 0.0  # the part of those that was for the first batch of a loop
        self.training_seconds = 0.0  # between two batches
        self.clock = Clock()  # of this process
        self.workers_clock = Clock()  # the sum of theirs
        self._warned: set[str] = set()

    def warn_once(self, message: str, topic: str = "") -> None:
        """Once for each topic, or else for each message."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn(message)

    def note(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            self.retries += notice.retries
            if notice.warning:
                self.warn_once(notice.warning)
