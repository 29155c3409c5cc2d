"""The one protocol of sources and stages.

``node.open(lane, cursor)`` yields blocks, each with the cursor after it. Opened at that cursor, the node yields
the rows that follow. Cursors are small JSON values and are never changed in place; None is the start.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmark.blocks import Block, Skip, join
from shardmark.errors import DataError, FetchError, is_network, summary
from shardmark.host import Ahead, Host
from shardmark.origins import Tag, trace
from shardmark.state import BRANCH, Fingerprint, Schedule

Blocks = Iterator[tuple[Block, Any]]
Mark = tuple[Any, int]
"""A node's cursor, and how many rows after it are used."""


@dataclass(frozen=True)
class Policy:
    """What to do about faults. It never changes the order, so it is no part of the fingerprint."""

    skip: bool = False
    max_skipped: int = 1000
    retry_seconds: float = 600

    def tolerate(self, faults: int, last: Skip) -> None:
        if faults > self.max_skipped:
            raise DataError(
                f"More than max_skipped={self.max_skipped} bad rows or files in one epoch. The last: {last.message}"
            )


class Shuffling(NamedTuple):
    seed: int
    buffer_size: int
    spread: int | None


@dataclass
class Eras:
    """The weights of a lane's mixture, each from a draw on, and how many draws it has made."""

    schedules: list[tuple[int, Schedule]] = field(default_factory=list)
    drawn: int = 0


@dataclass(frozen=True)
class Lane:
    """A lane as one node sees it. Stages hand a changed copy down to their inputs."""

    host: Host
    index: int
    count: int
    run: int
    seed: int
    key: tuple[int | str, ...]  # the epoch, then the branches and passes on the way down
    name: str = ""  # of the branch
    source: int = 0  # the number of the branch's first source
    passes: int = 0
    shuffling: Shuffling | None = None
    wants: Callable[[str], bool] = lambda column: True
    eras: Eras | None = None

    def share(self, index: int) -> int:
        """The part of the data that a lane reads. It moves with each pass, so that no rows are favoured."""
        return (index + self.passes) % self.count

    def error(self, reason: str, tag: Tag) -> DataError:
        codes = trace(tag).codes
        return DataError(reason, *self.host.locate(codes[0])[1:]) if codes else DataError(reason)

    def reject(self, policy: Policy, error: DataError, rows: int = 1, files: int = 0) -> Skip:
        """Raise for bad data, or return the record of skipping it."""
        if not policy.skip:
            raise DataError(f'{error.reason} (on_error="skip" passes over bad data)', error.file, error.row)
        return Skip(self.name, rows, files, str(error))

    def rows(self, block: Block) -> list[Any]:
        """A block's rows, or an error that names the one that does not decode."""
        try:
            return block.rows()
        except Exception:
            self.sift(block, Policy(), Block.rows, "does not decode")
            raise

    def sift(self, block: Block, policy: Policy, attempt: Callable[[Block], object], fault: str) -> Block:
        """The rows on which ``attempt`` succeeds. The others are rejected, one by one."""
        sound, skips = [], block.skips
        for i, tag in enumerate(block.tags):
            try:
                attempt(block.cut(i, i + 1))
                sound.append(i)
            except (DataError, ImportError, MemoryError):
                raise
            except Exception as error:
                bad = self.error(f"{fault}: {summary(error)}", tag)
                if is_network(error):
                    raise FetchError(*bad.args) from error
                skips += (self.reject(policy, bad),)
        return replace(block.pick(np.array(sound, dtype=np.intp)), skips=skips)


class Tap:
    """Takes rows from a node in any amounts, and knows the mark to come back to."""

    def __init__(self, open_: Callable[[Lane, Any], Blocks], lane: Lane, mark: Mark | None, policy: Policy) -> None:
        self._before: Any = mark[0] if mark else None
        self._used = mark[1] if mark else 0
        self._blocks, self._policy = open_(lane, self._before), policy
        self._held: tuple[Block, Any] | None = None

    def mark(self) -> Mark:
        return self._before, self._used

    def load(self) -> Block | None:
        """The block that the next row is in, or None at the end."""
        while self._held is None:
            self._held = next(self._blocks, None)
            if self._held is None:
                return None
            if self._used and self._used >= len(self._held[0]):
                self._before, self._used, self._held = self._held[1], self._used - len(self._held[0]), None
        return self._held[0]

    def take(self, count: int) -> Block:
        """The next rows: fewer than ``count`` only at the end."""
        parts, faults = [], 0
        while count and (block := self.load()) is not None:
            assert self._held
            part = block.cut(self._used, self._used + count)
            parts.append(part)
            count -= len(part)
            self._used += len(part)
            if isinstance(self._blocks, Ahead) and 2 * self._used >= len(block):
                self._blocks.nudge()
            if self._used == len(block):
                self._before, self._used, self._held = self._held[1], 0, None
            if part.skips:
                faults += len(part.skips)
                self._policy.tolerate(faults, part.skips[-1])
        return join(parts)

    def next(self, count: int) -> Block | None:
        """As ``take``, but None once nothing is left."""
        block = self.take(count)
        return block if block.tags or block.skips else None

    def pass_empty(self) -> Block:
        """Take the loaded block, which has no rows."""
        assert self._held
        (block, self._before), self._held = self._held, None
        return block


class Node(ABC):
    """An immutable source or stage."""

    policy: Policy
    endless = False

    @abstractmethod
    def open(self, lane: Lane, cursor: Any) -> Blocks:
        """Open the inputs at once, so that they start to read ahead, and return the lazy blocks."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    @abstractmethod
    def inputs(self) -> dict[str, "Node"]:
        """By the name of their branch; a stage's one input is named ""."""

    def nodes(self, name: str = "") -> Iterator[tuple[str, "Node"]]:
        """This node and all below it, each with the name of its branch."""
        yield name, self
        for label, node in self.inputs().items():
            yield from node.nodes(branch(name, label))

    def line(self) -> Iterator["Node"]:
        """This node and those below it, down to a source or a mixture."""
        yield self
        if "" in self.inputs():
            yield from self.inputs()[""].line()

    def tap(self, lane: Lane, mark: Mark | None = None, **changes: Any) -> Tap:
        return Tap(self.open, replace(lane, **changes), mark, self.policy)


class Stage(Node):
    """A node with one input."""

    def __init__(self, parent: Node, label: str) -> None:
        self.parent, self.label = parent, label
        self.policy, self.endless = parent.policy, parent.endless

    def fingerprint(self) -> Fingerprint:
        lines = self.parent.fingerprint()
        return lines | {"": [*lines[""], self.label]} if self.label else lines

    def inputs(self) -> dict[str, Node]:
        return {"": self.parent}

    def inner(self, cursor: Any) -> Any:
        """The input's cursor within this stage's. Most keep a mark, then counters."""
        return cursor and cursor[0] and cursor[0][0]


def branch(*names: str) -> str:
    return BRANCH.join(filter(None, names))


def positive(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value.__index__())
