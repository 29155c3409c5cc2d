"""A tree of nodes as a whole: the state that it starts from, the states that it accepts, and the jobs that it does."""

import heapq
from collections.abc import Generator
from contextlib import closing

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.readers.source import ALL_ROWS, Source
from shardmark.runtime.jobs import Job, Run
from shardmark.runtime.lane_reader import Collate, LaneReader
from shardmark.runtime.lookup import SourceLookup
from shardmark.stages import reweighting
from shardmark.stages.interleave import Interleave
from shardmark.storage.files import describe_content

MAX_RUN = 1 << 24
"""The longest run of a loaded state, unless this loader's own batches are longer."""


class Recipe:
    """Calling it with a job yields that job's runs. ``seed`` is the loader's."""

    def __init__(self, root: AnyNode, seed: int, collate: Collate | None = None) -> None:
        self.root = root
        self.seed = seed
        self.sources = [(name, node) for name, node in root.nodes() if isinstance(node, Source)]
        self.policies = {name: source.policy for name, source in self.sources}
        self.origins = SourceLookup(self.sources)
        self._collate = collate

    def fresh(self, lanes: int, run: int) -> State:
        state = State(lanes=lanes, run=run, fingerprint=self.root.fingerprint())
        state.fingerprint[""] = [*state.fingerprint[""], f"seed={self.seed}"]
        state.weight_changes = reweighting.first_weights(self.root)
        state.contents = {
            name: each for name, source in self.sources if (each := describe_content(source.reader.files))
        }
        state.reader_options = {name: source.reader.options() for name, source in self.sources}
        return state

    def adopt(self, saved: State, fresh: State) -> None:
        """Check a state of this recipe in full, and bring it up to date with today's sources and weights."""
        require(saved.run <= max(MAX_RUN, fresh.run), f"it has runs of {saved.run:,} samples")
        require(not (saved.ends and self.root.endless), "it has dry lanes, and the stream is endless")
        for name, source in self.sources:
            if name in saved.findings:
                source.check_extent(saved.findings[name])
        saved.cursors = {lane: cursor for lane, cursor in saved.cursors.items() if self._is_usable(cursor)}
        saved.fingerprint |= fresh.fingerprint
        saved.contents |= fresh.contents
        saved.reader_options |= fresh.reader_options
        reweighting.adopt_weights(saved, self.root)

    def prepare(self, state: State) -> None:
        """Find out once, before any worker starts, what every lane needs."""
        with closing(ProcessContext([], self.origins)) as context:
            for number, (name, source) in enumerate(self.sources):
                source.prepare(Lane(context, 0, 1, 1, self.seed, (0,), name, number), state.findings.get(name))
                if source.rows != ALL_ROWS:
                    state.findings[name] = list(source.extent)

    def __call__(self, job: Job) -> Generator[Run, None, None]:
        """The runs of the job's lanes, in the order in which they will be needed."""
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
        readers = {}
        for index in indices:
            lane = Lane(context, index, state.lanes, state.run, self.seed, (state.epoch,))
            cursor = state.cursors.get(index) or LaneCursor()
            samples = [counts[index] for counts in samples_before_changes]
            weights = reweighting.LaneReweighting(state, self.root, cursor, samples)
            readers[index] = LaneReader(self.root, lane, cursor, weights, branches)
        return readers

    def _is_usable(self, cursor: LaneCursor) -> bool:
        """Raise for a malformed cursor. Without one that is merely of no use, its lane is replayed."""
        bookmark = parse_cursor(Bookmark, cursor.bookmark) or START
        require(bookmark.rows <= cursor.count, "a lane's cursor contradicts its count")
        require(bookmark.cursor is not None or bookmark.rows == cursor.count, "a lane's cursor is missing")
        nested = self.root.cursors(bookmark.cursor)
        return not any(isinstance(node, Interleave) and node.is_overwritten(inner) for node, inner in nested)
