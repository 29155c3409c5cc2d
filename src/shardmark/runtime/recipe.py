"""A tree of nodes as a whole: the state that it starts from, the plan that it follows, and the jobs that it does."""

import datetime
import heapq
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from shardmark.checkpoint.plan import Plan, Seeds
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import StateMismatchError, leaving_bad_data_to_the_run
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import FaultPolicy, Lane, LaneWeights
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream
from shardmark.planning.builder import Builder, NamedSources, SourceUse
from shardmark.planning.counting import RowCounter
from shardmark.planning.order1.recipe import simplified_for
from shardmark.planning.planner import Cluster, Planner, is_unshuffled
from shardmark.planning.spots import first_key
from shardmark.planning.trials import unnoticed
from shardmark.planning.weights import find_first_draws
from shardmark.runtime.jobs import Job, Turn
from shardmark.runtime.lane_reader import Collate, LaneReader
from shardmark.runtime.lookup import SourceLookup
from shardmark.sources.source import Source


class Recipe:
    """Calling it with a job yields that job's turns. ``seed`` is that of the user's functions.

    ``described`` is the tree as the user built it. ``root`` is the one that runs, once a state has been prepared.
    """

    def __init__(self, described: AnyNode, seed: int, collate: Collate | None, cluster: Cluster) -> None:
        self.described = self.root = described
        self.seed = seed
        self.sources: NamedSources = []
        self.uses: list[SourceUse] = []  # how each source is read in an ordinary pass
        self.policies: dict[str, FaultPolicy] = {}
        self.origins = SourceLookup()
        self._collate = collate
        self.cluster = cluster
        self._followed: tuple[Plan, int | None] | None = None  # and the epoch, on which leftovers depend

    @property
    def is_large_and_unshuffled(self) -> bool:
        """Such a stream comes in file order only if it has one lane."""
        root = self.described.simplified()
        sources = root.find(Source)
        has_sizes = all(source.has_sizes for source in sources)
        return is_unshuffled(root) and has_sizes and not all(source.reader.is_small() for source in sources)

    def fresh(self, lanes: int, turn_length: int, seeds: Seeds) -> State:
        date = datetime.date.today() if any(node.reads_date for _, node in self.described.nodes()) else None
        state = State(plan=Plan(lanes, turn_length, seeds, date=date), fingerprint=self.described.fingerprint())
        state.fingerprint[""] = [*state.fingerprint[""], f"seed={seeds.loader}"]
        state.weights = self.described.mixture_weights()
        for name, node in self.described.nodes():
            if isinstance(node, Source):
                state.reader_options[name] = node.described.options()
                if content := node.described.listing.content():
                    state.contents[name] = content
        return state

    @contextmanager
    def planning(self, state: State) -> Iterator[Planner]:
        """A planner, which may read while this lasts. It numbers the sources anew, so ``prepare`` must follow it."""
        self._followed = None
        with closing(ProcessContext([0], self.origins)) as context:
            lane = Lane(context, 0, 1, self.seed, (0,), date=state.plan.date)

            def planner_of(root: AnyNode, described: AnyNode | None = None) -> Planner:
                return Planner(Builder(root, lane, state.epoch, self.origins.use), self.cluster, described)

            described = simplified_for(state, self.described)
            yield planner_of(described.without_counting(RowCounter(planner_of, self.seed)), described)

    def prepare(self, state: State) -> None:
        """Find out once, before any worker starts, what every lane needs. A state that has no plan yet gets one."""
        if self._followed == (state.plan, state.epoch if state.plan.began_at else None):
            return
        with self.planning(state) as planner:
            if state.plan.tree is None:
                state.plan = planner.completed(state.plan)
            assert state.plan.tree
            builder = planner.builder
            self.root = builder.build(state.plan.tree, state.lanes)
            builder.prepare_all()
        self.sources = builder.sources
        self.uses = [use for use in builder.uses if use.is_ordinary]
        self.policies = {name: source.policy for name, source in self.sources}
        self._followed = state.plan, state.epoch if state.plan.began_at else None

    def passes_checks(self, state: State, lanes: Sequence[int]) -> bool:
        """Whether these lanes, opened at their cursors, pass over the same rows as when the state was saved."""
        self.prepare(state)
        return unnoticed(self.root, lambda recipe: recipe._passes_checks(state, lanes), self)

    def _passes_checks(self, state: State, lanes: Sequence[int]) -> bool:
        try:
            with leaving_bad_data_to_the_run():
                for first in range(0, len(lanes), LANES_PER_RANK):
                    self._verify(state, lanes[first : first + LANES_PER_RANK])
        except StateMismatchError:
            return False
        return True

    def _verify(self, state: State, lanes: Sequence[int]) -> None:
        with closing(ProcessContext(lanes, self.origins)) as context:
            streams = [self._open_to_verify(state, lane) for lane in self._lanes(state, context)]
            for stream in streams:
                stream.load()

    def __call__(self, job: Job) -> Generator[list[Turn], None, None]:
        """The turns of the job's lanes, in the order in which they will be needed."""
        state, turn_length = job.state, job.state.turn_length
        self.prepare(state)  # a persistent worker may have begun with another
        collate = self._collate if job.collates else None
        due = sorted((start, lane) for lane, start in job.starts.items())
        branches = [name for name, _ in self.sources]
        with closing(ProcessContext([lane for _, lane in due], self.origins)) as context:
            readers = {lane.index: LaneReader(self.root, lane, state, branches) for lane in self._lanes(state, context)}
            while due:
                turns: list[Turn] = []
                try:
                    while due and len(turns) < job.turns_at_once:
                        start, lane = heapq.heappop(due)
                        turns.append(turn := readers[lane].read_turn(start, collate, job.keeps_samples))
                        if turn.size == turn_length:
                            heapq.heappush(due, (start + turn_length, lane))
                        else:
                            del readers[lane]
                except Exception:
                    yield turns  # which may complete a batch in front of the fault
                    raise
                yield turns
                context.allow_fetching_ahead()

    def _open_to_verify(self, state: State, lane: Lane) -> RowStream:
        cursor = state.cursors.get(lane.index) or LaneCursor()
        stream = self.root.stream(replace(lane, only_verifies=True), cursor.parse_bookmark())
        stream.expect(*cursor.beyond)
        return stream

    def _lanes(self, state: State, context: ProcessContext) -> list[Lane]:
        key, date = first_key(state), state.plan.date
        lanes = [Lane(context, index, state.lanes, self.seed, key, context.lanes, date) for index in context.lanes]
        first_draws = find_first_draws(state, self.root, lanes)
        return [replace(lane, weights=LaneWeights(first_draws.get(lane.index, {}))) for lane in lanes]
