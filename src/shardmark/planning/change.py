"""``load_state_dict(state, strict=False)``: makes of a saved state one that another recipe goes on from.

Every lane gets a new cursor at the position. So no later state, however old some of its cursors, needs the old recipe.
"""

import copy
import math
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from shardmark.checkpoint import comparison
from shardmark.checkpoint.chain import Above, Chain, Link, NewStart
from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.fingerprint import branch_name, check_same_recipe
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import StateMismatchError
from shardmark.order.seeds import digest
from shardmark.order.sequence import samples_before
from shardmark.pipeline.node import AnyNode, Stage, StageCursor
from shardmark.planning import chains
from shardmark.planning.rechain import Continued, Rechaining
from shardmark.planning.rewind import STAGE_LABELS, Spot, below_stage, may_move_rows, rewind
from shardmark.planning.unmix import split_among_sources
from shardmark.stages.mix import Mix
from shardmark.stages.repeat import Repeat, RepeatCursor

T = TypeVar("T")

_MOST_ROWS_A_SAMPLE = 1 << 20


@dataclass(frozen=True)
class ChangeReport:
    """What `load_state_dict(state, strict=False)` found. No row that was still to come is lost.

    Attributes:
        changes: A line for each. An edited function shows only when it runs, and is not among them.
        max_repeated_rows: A bound on the rows that come again. It allows for edited functions.

    Example:
        ```python
        print(loader.load_state_dict(state, strict=False))
        ```
    """

    changes: tuple[str, ...]
    max_repeated_rows: int

    def __str__(self) -> str:
        return "\n".join([*self.changes, f"at most {self.max_repeated_rows:,} rows come again"])


class Change:
    """``root`` is the new recipe, simplified for the saved order, and ``fresh`` the state that it would start from."""

    def __init__(self, saved: State, fresh: State, root: AnyNode) -> None:
        self._old = saved
        self._fresh = fresh
        self._root = root
        self._bottom, self._stages = chains.split(root)
        require(
            all(map(saved.fingerprint.get, ["", *comparison.source_names(saved)])), "its fingerprint lacks a source"
        )
        self._shared = comparison.shared_sources(saved, fresh)
        self._chains = saved.chains or (_chains_of_order_1(saved) if saved.order == 1 else {})
        # It begins with a whole run, which moves the position only after an earlier change of batch size.
        self._position = -(-saved.position // saved.run) * saved.run
        self._counts = list(samples_before(self._position, range(saved.lanes), saved.run, {}).values())
        self._cursors = [saved.cursors.get(lane) or LaneCursor() for lane in range(saved.lanes)]
        self._behind = [count - cursor.count for count, cursor in zip(saved.lane_counts().values(), self._cursors)]

    def apply(self) -> tuple[State, ChangeReport]:
        self._check()
        changes = tuple(comparison.list_changes(self._old, self._fresh, self._shared))
        if not self._old.position:
            start = replace(self._fresh, lanes=self._old.lanes, run=self._old.run, order=self._old.order)
            return start.at_start(self._old.epoch), ChangeReport(changes, 0)
        require("" in self._chains, "it does not say how its recipe was arranged")
        if not changes and not self._root.calls_functions():
            return self._old.copy(), ChangeReport((), 0)
        state = self._start_state()
        main = self._keep_mixture(state) if self._is_mixed_as_before() else self._continue_sources(state)
        state.chains[""] = main.chain
        state.cursors = {lane: self._cursor(lane, bookmark, state) for lane, bookmark in enumerate(main.bookmarks)}
        bookmarks = msgspec.json.encode(main.bookmarks)
        state.new_start = NewStart(state.position, digest(bookmarks.decode()))
        return state, ChangeReport(changes, self._at_most_all(main.again))

    def _check(self) -> None:
        old, fresh = self._old, self._fresh
        if old.known != old.position or (old.position and not self._chains):
            raise StateMismatchError(
                "The state was saved right after a seek. Take a step before you change the recipe."
            )
        if not self._shared:
            raise StateMismatchError("The state and this recipe have no source in common. Start without the state.")
        for name, old_name in self._shared.items():
            try:
                check_same_recipe(_only_data(old, old_name), _only_data(fresh, name))
            except StateMismatchError as error:
                raise StateMismatchError(
                    f"{error} Not even strict=False can change a source's files, or what lies under take, skip or an "
                    "interleave. Leave files out with exclude=, and add them as another source of mix()."
                ) from None

    def _start_state(self) -> State:
        old, fresh = self._old, self._fresh
        findings = {new: each for key, each in old.findings.items() if (new := self._new_name(key)) is not None}
        return replace(
            fresh,
            **{
                name: copy.copy(getattr(old, name))
                for name in ("epoch", "step", "lanes", "run", "order", "teams", "spreads")
            },
            position=self._position,
            known=self._position,
            findings=findings,
            chains={},
            changes=old.changes + 1,
        )

    def _is_mixed_as_before(self) -> bool:
        """Whether a mixture under other stages is as it was, and all lanes have taken up its latest weights."""
        old, fresh = self._old, self._fresh
        if not comparison.is_mixture(old) or not isinstance(self._bottom, Mix) or self._root is self._bottom:
            return False
        are_same = comparison.source_names(old) == comparison.source_names(fresh) and all(
            lines == old.fingerprint.get(name) if name else lines[0] == old.fingerprint[""][0]
            for name, lines in fresh.fingerprint.items()
        )
        noted = (each.position in cursor.first_draws for each in old.weight_changes[1:] for cursor in self._cursors)
        source_chains = [chain.links for name, chain in self._chains.items() if name]
        can_be_checked = old.order > 1 or not any(map(may_move_rows, source_chains))
        is_dealt_alike = not any(
            link.kind == "deal" and may_move_rows(links[:index])
            for links in source_chains
            for index, link in enumerate(links)
        )
        return are_same and all(noted) and can_be_checked and is_dealt_alike

    def _keep_mixture(self, state: State) -> Continued:
        state.weight_changes = self._old.weight_changes
        state.chains = dict(self._chains)
        return Rechaining(self._chains[""], self._root, self._old).go_on(self._top_spots(), self._counts)

    def _continue_sources(self, state: State) -> Continued:
        """Each shared source by itself, and a new mixture afresh on top of them."""
        spots = self._spots_of_sources()
        branches = {}
        for name, old_name in self._shared.items():
            node = self._bottom.sources[name] if isinstance(self._bottom, Mix) else self._root
            chain = self._chain_of(old_name)
            excludes = (
                comparison.branch(self._old, old_name).exclusion != comparison.branch(self._fresh, name).exclusion
            )
            if excludes and chains.split(node)[0].inputs():
                raise StateMismatchError("exclude= cannot change in mid-epoch under take, skip or a concatenation.")
            chain, bookmarks, again = Rechaining(chain, node, self._old, excludes).go_on(spots[old_name], self._counts)
            branches[name] = Continued(chain, [Bookmark(StageCursor(each), 0) for each in bookmarks], again)
        if not isinstance(self._bottom, Mix):
            return branches[""]
        state.chains = {name: each.chain for name, each in branches.items()}
        return self._start_mixture(self._bottom, branches)._replace(again=sum(each.again for each in branches.values()))

    def _top_spots(self) -> list[Spot]:
        """A cursor that is old is moved up to the position. Those rows have no check."""
        spots = []
        for cursor, behind in zip(self._cursors, self._behind):
            bookmark = parse_cursor(Bookmark, cursor.bookmark) or START
            require(behind >= 0, "a cursor lies beyond the position")
            spot = Spot(Bookmark(bookmark.cursor, bookmark.rows + behind) if behind else bookmark)
            skipped = sum(totals.skipped_rows for totals in cursor.totals.values())  # a dropped stage may have left out
            spots.append(spot._replace(again=skipped))
        return spots

    def _spots_of_sources(self) -> dict[str, list[Spot]]:
        """At the top of each old source's chain, below the node that keeps its seeds."""
        spots = {"": self._top_spots()}
        if comparison.is_mixture(self._old):
            at_mixture = rewind(self._chains[""].links, spots[""], self._old.run)
            if any(any(spot.passes) for spot in at_mixture):
                raise StateMismatchError("A mixture that is itself repeated cannot change after its first pass.")
            spots = split_among_sources(self._old, at_mixture, self._cursors)
        for name in self._shared.values():
            if self._chain_of(name, as_saved=True).key is not None:
                spots[name] = [below_stage("", spot) for spot in spots[name]]
        return spots

    def _chain_of(self, name: str, as_saved: bool = False) -> Chain:
        """Of an old source, with the key that its seeds have had."""
        require(name in self._chains, "it does not say how a source was arranged")
        chain = self._chains[name]
        if as_saved or chain.key is not None:
            return chain
        passes = [0 for link in self._chains[""].links if link.kind == "repeat" and not link.flag]
        return replace(chain, key=(*passes, name) if name else ())

    def _start_mixture(self, mixture: Mix, branches: dict[str, Continued]) -> Continued:
        links = chains.links_of(self._stages)
        shuffling = next(filter(None, map(chains.shuffling_of, links)), None)
        bookmarks = []
        for lane, count in enumerate(self._counts):
            tokens = sum(totals.tokens for totals in self._cursors[lane].totals.values())
            inputs = {name: each.bookmarks[lane] for name, each in branches.items()}
            bookmark = Bookmark(mixture.starting_at(inputs, count, tokens), 0)
            for stage in self._stages:
                if isinstance(stage, Repeat):
                    bookmark = Bookmark(RepeatCursor(0, bookmark.cursor), 0)
                elif isinstance(stage, Stage):
                    bookmark = Bookmark(stage.starting_at(bookmark), 0)
            bookmarks.append(bookmark)
        return Continued(Chain(Above(len(bookmarks), len(bookmarks), shuffling=shuffling), links), bookmarks, 0)

    def _cursor(self, lane: int, bookmark: Bookmark, state: State) -> LaneCursor:
        old = self._cursors[lane]
        totals = {name: each for name, each in old.totals.items() if self._new_name(name) is None and name}
        totals |= {new: each for name, each in old.totals.items() if (new := self._new_name(name)) is not None}
        done = {new: each for name, each in old.done.items() if (new := self._new_name(name)) is not None}
        first_draws = old.first_draws if state.weight_changes is self._old.weight_changes else {}
        return LaneCursor(self._counts[lane], msgspec.to_builtins(bookmark), totals, first_draws, done)

    def _new_name(self, old_branch: str) -> str | None:
        for name, old_name in self._shared.items():
            if (inner := comparison.name_within(old_branch, old_name)) is not None:
                return branch_name(name, inner)
        return None

    def _at_most_all(self, rows: float) -> int:
        """No more can come again than were delivered. A sample may hold the end of a row that is not yet counted."""
        counted = sum(totals.rows for totals in self._old.totals().values()) + self._old.position
        return math.ceil(min(rows, counted + sum(self._behind) * _MOST_ROWS_A_SAMPLE))


def _only_data(state: State, name: str) -> State:
    """What must stay the same of a source, as the state of that source alone."""

    def within(by_branch: dict[str, T]) -> dict[str, T]:
        return {
            inner: each for key, each in by_branch.items() if (inner := comparison.name_within(key, name)) is not None
        }

    fingerprint = comparison.branch(state, name).data
    return State(fingerprint=fingerprint, contents=within(state.contents), reader_options=within(state.reader_options))


def _chains_of_order_1(state: State) -> dict[str, Chain]:
    """There each line of a fingerprint is a node."""
    found: dict[str, Chain] = {}
    for name in dict.fromkeys(["", *comparison.source_names(state)]):
        links = []
        for line in comparison.branch(state, name).stages:
            if line.startswith("repeat("):
                times = line.removeprefix("repeat(").removesuffix(")")
                links.append(Link("repeat", "", int(times) if times.isdigit() else None))
            elif line.startswith(STAGE_LABELS):
                links.append(Link("stage", line))
        upwards = [*links, *(found[""].links if name else ())]
        shuffling = next(filter(None, map(chains.shuffling_of, upwards)), None)
        found[name] = Chain(Above(state.lanes, state.lanes, name, shuffling=shuffling), tuple(links))
    return found
