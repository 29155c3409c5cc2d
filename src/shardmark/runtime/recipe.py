"""A tree of nodes as a whole: the state that it starts from, the states that it accepts, and the jobs that it does."""

import heapq
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Literal

from shardmark.checkpoint.chain import Above
from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.fingerprint import branch_name
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import StateMismatchError
from shardmark.pipeline.checks import Checker
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import FaultPolicy, Lane
from shardmark.pipeline.node import AnyNode
from shardmark.planning import chains, order1, order2
from shardmark.planning.change import Change, ChangeReport
from shardmark.planning.teams import Planner
from shardmark.runtime.jobs import Job, Run
from shardmark.runtime.lane_reader import Collate, LaneReader
from shardmark.runtime.lookup import SourceLookup
from shardmark.sources.source import ALL_ROWS, Source
from shardmark.stages import reweighting
from shardmark.stages.interleave import Interleave
from shardmark.stages.slice import Slice

MAX_RUN = 1 << 24
"""The longest run of a loaded state, unless this loader's own batches are longer."""


class Recipe:
    """Calling it with a job yields that job's runs. ``seed`` is the loader's.

    ``described`` is the tree as the user built it. ``root`` is the one that runs, once a state has been prepared.
    """

    def __init__(self, described: AnyNode, seed: int, collate: Collate | None, lanes_are_pinned: bool) -> None:
        self.described = self.root = described
        self.seed = seed
        self.sources: list[tuple[str, Source]] = []
        self.policies: dict[str, FaultPolicy] = {}
        self.origins = SourceLookup()
        self._collate = collate
        self.lanes_are_pinned = lanes_are_pinned
        self._arranged_for: object = None

    def fresh(self, lanes: int, run: int, order: Literal[1, 2]) -> State:
        if order == 1 and self.described.find(Slice):
            raise ValueError("take and skip after a shuffle, a filter or a pack need order 2. Leave order= out.")
        state = State(lanes=lanes, run=run, order=order, fingerprint=self.described.fingerprint())
        state.fingerprint[""] = [*state.fingerprint[""], f"seed={self.seed}"]
        state.weight_changes = reweighting.first_weights(self.described)
        for name, source in _sources(self.described):
            state.reader_options[name] = source.reader.options()
            if content := source.reader.listing.content():
                state.contents[name] = content
        return state

    def adopt(self, saved: State, fresh: State) -> None:
        """Check a state of this recipe in full, and bring it up to date with today's sources and weights."""
        require(saved.run <= max(MAX_RUN, fresh.run), f"it has runs of {saved.run:,} samples")
        require(not (saved.ends and self.described.endless), "it has dry lanes, and the stream is endless")
        root = self._simplified(saved)
        for name, source in _sources(root):
            if name in saved.findings:
                source.check_extent(saved.findings[name])
        root = _arranged(root, saved, planner=None)
        saved.cursors = {lane: cursor for lane, cursor in saved.cursors.items() if _is_usable(root, cursor, saved)}
        saved.fingerprint |= fresh.fingerprint
        saved.contents |= fresh.contents
        saved.reader_options |= fresh.reader_options
        reweighting.adopt_weights(saved, root)

    def change(self, saved: State, fresh: State) -> tuple[State, ChangeReport]:
        """A state of this recipe that goes on from one of another."""
        return Change(saved, fresh, self._simplified(saved)).apply()

    def prepare(self, state: State) -> None:
        """Find out once, before any worker starts, what every lane needs, and note it in the state."""
        if self._arranged_for == _arrangement(state):
            return
        root = self._simplified(state)
        self.sources = _sources(root)
        self.policies = {name: source.policy for name, source in self.sources}
        self.origins.use(self.sources)
        with closing(ProcessContext([0], self.origins)) as context:
            lane = Lane(context, 0, 1, 1, self.seed, (0,))
            for number, (name, source) in enumerate(self.sources):
                source.prepare(replace(lane, branch=name, source=number), state.findings.get(name))
                if source.rows != ALL_ROWS:
                    state.findings[name] = list(source.extent)
                if source.holdouts:
                    _note_holdout(state, name, source.holdout_digest)
            self.root = _arranged(root, state, Planner(lane, root, self.lanes_are_pinned))
        self._arranged_for = _arrangement(state.copy())

    def _simplified(self, state: State) -> AnyNode:
        return order1.arrange(self.described) if state.order == 1 else order2.simplify(self.described)

    def __call__(self, job: Job) -> Generator[Run, None, None]:
        """The runs of the job's lanes, in the order in which they will be needed."""
        self.prepare(job.state)  # a persistent worker may have begun with another
        collate = self._collate if job.collates else None
        with closing(ProcessContext(list(job.starts), self.origins)) as context:
            due = sorted((start, lane) for lane, start in job.starts.items())
            readers = self._open_lanes(job.state, [lane for _, lane in due], context)
            while due:
                start, lane = heapq.heappop(due)
                run = readers[lane].read_run(start, collate)
                if run.size == job.state.run:
                    heapq.heappush(due, (run.stop, lane))
                else:
                    del readers[lane]
                yield run

    def _open_lanes(self, state: State, indices: list[int], context: ProcessContext) -> dict[int, LaneReader]:
        samples_before_changes = reweighting.samples_before_changes(state)
        branches = [name for name, _ in self.sources]
        checker = Checker(state.changes) if state.order > 1 or state.changes else None
        readers = {}
        for index in indices:
            lane = Lane(context, index, state.lanes, state.run, self.seed, (state.epoch,), checker=checker)
            cursor = state.cursors.get(index) or LaneCursor()
            samples = [counts[index] for counts in samples_before_changes]
            weights = reweighting.LaneReweighting(state, self.root, cursor, samples)
            readers[index] = LaneReader(self.root, lane, cursor, weights, branches)
        return readers


def _sources(root: AnyNode) -> list[tuple[str, Source]]:
    return [(name, node) for name, node in root.nodes() if isinstance(node, Source)]


def _note_holdout(state: State, branch: str, digest: int) -> None:
    if state.findings.setdefault(branch_name(branch, "held out"), [digest]) != [digest]:
        raise StateMismatchError(
            "skip or take picks other rows than when the state was saved, as it may in another release of datasets. "
            "Use the release that the run began with."
        )


def _arranged(root: AnyNode, state: State, planner: Planner | None) -> AnyNode:
    decisions = order2.Decisions(state, planner)
    if state.new_start:
        return chains.build(root, state, decisions)
    if state.order == 1:
        return root
    arranged = order2.arrange(root, Above(state.lanes, state.lanes), decisions)
    if planner:
        state.chains = state.chains | chains.describe(arranged, decisions)
    return arranged


def _arrangement(state: State) -> object:
    """All that the tree which runs depends on."""
    return state.order, state.lanes, state.teams, state.spreads, state.findings, state.chains, state.new_start


def _is_usable(root: AnyNode, cursor: LaneCursor, state: State) -> bool:
    """Raise for a malformed cursor. Without one that is merely of no use, its lane is replayed."""
    bookmark = parse_cursor(Bookmark, cursor.bookmark) or START
    if not state.new_start:  # where samples were counted under another recipe
        require(bookmark.rows <= cursor.count, "a lane's cursor contradicts its count")
        require(bookmark.cursor is not None or bookmark.rows == cursor.count, "a lane's cursor is missing")
    nested = root.cursors(bookmark.cursor)
    return not any(isinstance(node, Interleave) and node.is_overwritten(inner) for node, inner in nested)
