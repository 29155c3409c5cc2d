"""A recipe at work: its state, and the runs of its lanes."""

import copy
import heapq
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmark import origins
from shardmark.blocks import Block, Skip, join
from shardmark.errors import StateMismatchError
from shardmark.host import Host
from shardmark.node import Eras, Lane, Node, Stage, Tap
from shardmark.order import consumed
from shardmark.sources import files
from shardmark.sources.source import Source
from shardmark.stages.mix import mixture
from shardmark.state import Cursor, Era, State, Totals

UNNAMED = "data"
"""What origins and totals call the source of a recipe that has only one."""
_FORWARD_ROWS = 256
_ANCHORS = 1 << 14  # that are remembered


class Run(NamedTuple):
    """Up to a run length of a lane's samples. A shorter one is the lane's last."""

    lane: int
    start: int
    size: int
    payload: Any  # the batch if ``collated``, or else the samples
    collated: bool
    tags: list[origins.Tag]
    cursor: Cursor
    skips: tuple[Skip, ...] = ()
    news: tuple[str | None, ...] = ()
    sign: str | None = None  # tells whether two copies of a foreign iterable begin alike


@dataclass(frozen=True)
class Job:
    """Which lanes a process is to read, each from which sample on."""

    state: State
    starts: dict[int, int]
    collates: bool = False


Collate = Callable[[Lane, Block, int], Any]


class Recipe:
    def __init__(self, root: Node, seed: int, collate: Collate | None = None) -> None:
        self.root, self.seed, self.collate = root, seed, collate
        self.sources = [(name, node) for name, node in root.nodes() if isinstance(node, Source)]
        self.policies = {name: source.policy for name, source in self.sources}
        self.mix = mixture(root)
        self._anchors: dict[int, tuple[str, str, int]] = {}

    def fresh(self, lanes: int, run: int) -> State:
        fingerprint = self.root.fingerprint()
        contents = {name: found for name, source in self.sources if (found := files.content(source.files))}
        eras = [Era(0, self.mix.schedule)] if self.mix and self.mix.schedule else []
        fingerprint[""] = [*fingerprint[""], f"seed={self.seed}"]
        return State(lanes=lanes, run=run, fingerprint=fingerprint, contents=contents, eras=eras)

    def adopt(self, saved: State, fresh: State) -> None:
        """Bring a checked state up to date with this recipe's sources and weights."""
        saved.fingerprint |= fresh.fingerprint
        saved.contents |= fresh.contents
        if not self.mix or saved.eras[-1].schedule == fresh.eras[0].schedule:
            return
        while len(saved.eras) > 1 and all(self._is_past(saved, lane) for lane in range(saved.lanes)):
            del saved.eras[0]
        first, *later = saved.eras  # weights that came in at this very position were never used
        kept = [first, *(era for era in later if era.position < saved.position)] if saved.position else []
        saved.eras = [*kept, Era(saved.position, fresh.eras[0].schedule)]
        drawn = {name for era in kept for _, weights in era.schedule for name, weight in weights.items() if weight}
        if (dropped := sorted(drawn - self.mix.sources.keys())) and self.root is not self.mix:
            raise StateMismatchError(
                f"The state draws on {dropped}, and this mixture has {sorted(self.mix.sources)}. The stages after "
                "mix hold rows of a source for a while: keep it, and give it weight 0."
            )

    def prepare(self, state: State) -> None:
        with closing(Host([], self.locate)) as host:
            for number, (name, source) in enumerate(self.sources):
                lane = Lane(host, 0, 1, 1, self.seed, (0,), name, number)
                if bounds := source.prepare(lane, state.facts.get(name)):
                    state.facts[name] = bounds

    def locate(self, code: int) -> origins.Origin:
        name, file, shift = self._anchors.get(code >> origins.BITS) or self._anchor(code)
        return tuple.__new__(origins.Origin, (name, file, code - shift))  # faster than its constructor

    def _anchor(self, code: int) -> tuple[str, str, int]:
        """What the rows that count from one anchor share: their source, their file, and their code less their row."""
        address = origins.decode(code)
        name, source = self.sources[address.source]
        if len(self._anchors) > _ANCHORS:
            self._anchors.clear()
        found = name or UNNAMED, source.name(address.file), code - source.row(address)
        self._anchors[code >> origins.BITS] = found
        return found

    def __call__(self, job: Job) -> Iterator[Run]:
        """The runs of the job's lanes, in the order in which they will be needed."""
        with closing(Host(list(job.starts), self.locate)) as host:
            eras = [consumed(range(job.state.lanes), job.state.run, {}, era.position) for era in job.state.eras[1:]]
            due = sorted((start, lane) for lane, start in job.starts.items())
            readers = {lane: _Reader(self, job, host, lane, eras) for _, lane in due}
            while due:
                start, lane = heapq.heappop(due)
                run = readers[lane].run(start)
                if run.size == job.state.run:
                    heapq.heappush(due, (start + run.size, lane))
                else:
                    del readers[lane]
                yield run

    def _is_past(self, state: State, lane: int) -> bool:
        """Whether a lane's cursor has no more need of the first era."""
        cursor, position = state.cursors.get(lane), state.eras[1].position
        if cursor is None or position not in cursor.switches:
            return False
        inner = cursor.mark[0]
        for node in self.root.line():
            inner = node.inner(inner) if isinstance(node, Stage) else inner
        return bool((inner[0] if inner else 0) >= cursor.switches[position])


class _Reader:
    """One lane: seeks to its cursor, fast-forwards, and keeps its totals."""

    def __init__(self, recipe: Recipe, job: Job, host: Host, index: int, eras: list[dict[int, int]]) -> None:
        state, cursor = job.state, job.state.cursors.get(index) or Cursor()
        self.recipe, self.job, self.count, self.totals = recipe, job, cursor.count, cursor.totals
        self.eras = Eras([(0, era.schedule) for era in state.eras[:1]])
        self.switches: dict[int, int] = {}
        self.coming: list[tuple[int, Era]] = []
        for era, counts in zip(state.eras[1:], eras):
            exact = counts[index] if recipe.root is recipe.mix or not counts[index] else None
            if (switch := cursor.switches.get(era.position, exact)) is None:
                self.coming.append((counts[index], era))
            else:
                self._switch(era, switch)
        self.lane = Lane(host, index, state.lanes, state.run, recipe.seed, (state.epoch,), eras=self.eras)
        self.tap: Tap = recipe.root.tap(self.lane, cursor.mark)

    def run(self, start: int) -> Run:
        self._forward(start)
        length = self.job.state.run
        if self.coming and self.coming[0][0] < start + length:  # the weights change within this run
            block = self._across(start + length)
        else:
            block = self._take(length)
        collate = self.recipe.collate if self.job.collates and len(block) == length else None
        payload = collate(self.lane, block, start) if collate else self.lane.rows(block)
        news = self.lane.host.news
        cursor = Cursor(self.count, self.tap.mark(), self.totals, self.switches)
        told = tuple(news.popleft() for _ in range(len(news)))
        return Run(self.lane.index, start, len(block), payload, bool(collate), block.tags, cursor, block.skips, told)

    def _forward(self, start: int) -> None:
        while self.count < start:
            if not self._across(min(start, self.count + _FORWARD_ROWS)).tags:
                raise StateMismatchError(
                    f"Lane {self.lane.index} ends after {self.count} samples, and the state has it at {start}. "
                    "The data or one of your functions has changed."
                )

    def _across(self, stop: int) -> Block:
        """Take up to ``stop``. New weights start with the first draw that no stage has buffered."""
        parts = []
        while self.coming and self.coming[0][0] < stop:
            count, era = self.coming.pop(0)
            parts.append(self._take(count - self.count))
            self.tap.load()
            self._switch(era, self.eras.drawn)
        return join([*parts, self._take(stop - self.count)])

    def _switch(self, era: Era, draw: int) -> None:
        self.eras.schedules.append((draw, era.schedule))
        self.switches = self.switches | {era.position: draw}

    def _take(self, count: int) -> Block:
        block = self.tap.take(count)
        self.count += len(block)
        self.totals = totals = {name: copy.copy(each) for name, each in self.totals.items()}
        plain = [tag >> origins.PASS_SHIFT for tag in block.tags if isinstance(tag, int)]
        credits = [(key, plain.count(key), 0) for key in set(plain)]
        if len(plain) < len(block):
            traces = (tag.credit for tag in block.tags if not isinstance(tag, int))
            credits += [(code >> origins.PASS_SHIFT, rows, tokens) for each in traces for code, rows, tokens in each]
        for key, rows, tokens in credits:
            source, passes = divmod(key, origins.FIELD)
            each = totals.setdefault(self.recipe.sources[source][0], Totals())
            each.rows, each.tokens, each.passes = each.rows + rows, each.tokens + tokens, max(each.passes, passes)
        for skip in block.skips:
            each = totals.setdefault(skip.source, Totals())
            each.faults += 1
            each.skipped_rows, each.skipped_files = each.skipped_rows + skip.rows, each.skipped_files + skip.files
        return block
