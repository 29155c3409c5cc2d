"""A tree of nodes as a whole: the state that it starts from, the plan that it follows, and the jobs that it does."""

import heapq
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import msgspec

from shardmark.checkpoint.cursor import Bookmark
from shardmark.checkpoint.plan import Kind, Plan
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import DataError, FetchError, StateMismatchError
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import FaultPolicy, Lane, LaneWeights
from shardmark.pipeline.node import AnyNode
from shardmark.planning.builder import Builder, NamedSources, SourceUse
from shardmark.planning.order1.recipe import simplified_for
from shardmark.planning.planner import Planner
from shardmark.planning.spots import first_key
from shardmark.planning.weights import find_first_draws
from shardmark.runtime.jobs import Job, Run
from shardmark.runtime.lane_reader import Collate, LaneReader
from shardmark.runtime.lookup import SourceLookup
from shardmark.sources.source import Source


class Recipe:
    """Calling it with a job yields that job's runs. ``seed`` is the loader's.

    ``described`` is the tree as the user built it. ``root`` is the one that runs, once a state has been prepared.
    """

    def __init__(self, described: AnyNode, seed: int, collate: Collate | None, lanes_are_pinned: bool) -> None:
        self.described = self.root = described
        self.seed = seed
        self.sources: NamedSources = []
        self.uses: list[SourceUse] = []  # how each source is read in an ordinary pass
        self.policies: dict[str, FaultPolicy] = {}
        self.origins = SourceLookup()
        self._collate = collate
        self.lanes_are_pinned = lanes_are_pinned
        self._followed: tuple[Plan, int | None] | None = None  # and the epoch, on which leftovers depend

    def fresh(self, lanes: int, run: int) -> State:
        state = State(plan=Plan(lanes, run, self.seed), fingerprint=self.described.fingerprint())
        state.fingerprint[""] = [*state.fingerprint[""], f"seed={self.seed}"]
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
            lane = Lane(context, 0, 1, self.seed, (0,))
            builder = Builder(simplified_for(state, self.described), lane, state.epoch, self.origins.use)
            yield Planner(builder, self.lanes_are_pinned)

    def prepare(self, state: State) -> None:
        """Find out once, before any worker starts, what every lane needs. A state that has no plan yet gets one."""
        if self._followed == (state.plan, state.epoch if state.plan.began_at else None):
            return
        with self.planning(state) as planner:
            tree = state.plan.tree or planner.plan(state.lanes, state.run)
            state.plan = msgspec.structs.replace(state.plan, tree=tree)
            builder = planner.builder
            self.root = builder.build(tree, state.lanes)
            builder.prepare_all()
        self.sources = builder.sources
        self.uses = [use for use in builder.uses if use.is_ordinary]
        self.policies = {name: source.policy for name, source in self.sources}
        self._followed = state.plan, state.epoch if state.plan.began_at else None

    @property
    def may_give_other_rows(self) -> bool:
        """Whether an edit of a function, which no fingerprint shows, could change which rows come out where."""
        nodes = [node for _, node in self.described.simplified().nodes()]
        moves_rows = any(node.kind in (Kind.FILTERS, Kind.REGROUPS) or node.skips_rows for node in nodes)
        return moves_rows and nodes[0].calls_functions()

    def passes_checks(self, state: State, lanes: Sequence[int]) -> bool:
        """Whether these lanes, opened at their cursors, pass over the same rows as when the state was saved."""
        self.prepare(state)
        try:
            for first in range(0, len(lanes), LANES_PER_RANK):
                with closing(ProcessContext(lanes[first : first + LANES_PER_RANK], self.origins)) as context:
                    streams = [
                        self.root.stream(replace(lane, only_verifies=True), _bookmark_of(state, lane.index))
                        for lane in self._lanes(state, context)
                    ]
                    for stream in streams:
                        stream.load()
        except StateMismatchError:
            return False
        except FetchError:
            raise
        except DataError:  # the run itself will say so, if it fails there too
            pass
        return True

    def __call__(self, job: Job) -> Generator[Run, None, None]:
        """The runs of the job's lanes, in the order in which they will be needed."""
        state = job.state
        self.prepare(state)  # a persistent worker may have begun with another
        collate = self._collate if job.collates else None
        due = sorted((start, lane) for lane, start in job.starts.items())
        branches = [name for name, _ in self.sources]
        with closing(ProcessContext([lane for _, lane in due], self.origins)) as context:
            readers = {lane.index: LaneReader(self.root, lane, state, branches) for lane in self._lanes(state, context)}
            while due:
                start, lane = heapq.heappop(due)
                run = readers[lane].read_run(start, collate)
                if run.size == state.run:
                    heapq.heappush(due, (run.stop, lane))
                else:
                    del readers[lane]
                yield run

    def _lanes(self, state: State, context: ProcessContext) -> list[Lane]:
        key, seed = first_key(state), state.plan.seed
        lanes = [Lane(context, index, state.lanes, seed, key, context.lanes) for index in context.lanes]
        first_draws = find_first_draws(state, self.root, lanes)
        return [replace(lane, weights=LaneWeights(first_draws.get(lane.index, {}))) for lane in lanes]


def _bookmark_of(state: State, lane: int) -> Bookmark:
    return (state.cursors.get(lane) or LaneCursor()).parse_bookmark()
