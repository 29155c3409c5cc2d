"""Plans how one branch goes on under another recipe: which links it keeps, and where its lanes then stand."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from shardmark.checkpoint.chain import Chain, Link
from shardmark.checkpoint.cursor import Bookmark, parse_cursor
from shardmark.checkpoint.state import State
from shardmark.errors import StateMismatchError
from shardmark.pipeline.node import AnyNode, Stage
from shardmark.planning import chains
from shardmark.planning.rewind import Spot, count_rows, is_one_for_one, may_move_rows, rewind
from shardmark.sources.by_progress import LEAST_UNSORTED_WINDOW
from shardmark.sources.in_order import InOrderCursor
from shardmark.sources.source import SourceCursor
from shardmark.stages.deal_out import DealCursor, count_chunk_rows
from shardmark.stages.repeat import RepeatCursor


class Continued(NamedTuple):
    """A branch under its new recipe."""

    chain: Chain
    bookmarks: list[Bookmark]  # of its lanes, at its top
    again: float  # at most so many delivered rows come again


class Rechaining:
    """``node`` is the branch of the new recipe. ``excludes`` says that it leaves out other files than before."""

    def __init__(self, old: Chain, node: AnyNode, state: State, excludes: bool = False) -> None:
        self._old = old
        self._state = state
        self._excludes = excludes
        self._bottom, stages = chains.split(node)
        links = chains.links_of(stages)
        self._times = [link.count for link in links if link.kind == "repeat"]
        self._old_times = [link.count for link in old.links if link.kind == "repeat"]
        self._endless = node.endless
        stages_with_cursors = [stage for stage in stages if isinstance(stage, Stage)]
        self.kept, matched = self._keep([stage.label for stage in stages_with_cursors])
        self._fresh = stages_with_cursors[matched:]
        self.can_move = may_move_rows(self.kept) or self._bottom.calls_functions()
        """Whether an edit, which no fingerprint shows, could have moved the rows that the kept links give."""

    def go_on(self, spots: list[Spot], counts: list[int]) -> Continued:
        """From the lanes' spots at the top of the old chain. ``counts`` are their samples so far."""
        dropped = self._old.links[len(self.kept) :]
        spots = [self._checkable(spot) for spot in rewind(dropped, spots, self._state.run)]
        bottom = self._old.bottom
        if not self.kept:
            spots = list(map(self._at_bottom, spots))
            bottom = replace(bottom, feeds_shuffle=False)
        again = (
            self._count_buffered(spots) if self.can_move else count_rows(self.kept, sum(spot.again for spot in spots))
        )
        # The repeats move down to the kept links, which go on with the pass that they are in.
        links, bookmarks = list(self.kept), [spot.bookmark for spot in spots]
        for depth, link in enumerate((link for link in dropped if link.kind == "repeat"), 1):
            links.append(link)
            bookmarks = [_in_pass(bookmark, spot.passes[-depth]) for bookmark, spot in zip(bookmarks, spots)]
        if len(self._times) > len(self._old_times):
            links.append(Link("repeat", "", self._times[-1], flag=True))
            bookmarks = [_in_pass(bookmark, 0) for bookmark in bookmarks]
        elif self._times != self._old_times:
            self._end_after_current_pass(links, bookmarks)
        bookmarks = self._add_fresh(links, bookmarks, counts)
        return Continued(Chain(bottom, tuple(links), self._old.key), bookmarks, again)

    def _keep(self, labels: list[str]) -> tuple[tuple[Link, ...], int]:
        """The lower links that stay, and how many of the new recipe's stages are among them."""
        links = list(self._old.links[: self._most_links()])
        base = chains.count_up_to_deal(tuple(links))  # little data and its shuffles, of which no row need come again
        matched = 0
        for index, link in enumerate(links):
            if link.kind == "stage" and labels[matched : matched + 1] != [link.label]:
                own = [replace(each, kind="shuffle") if each.kind == "stage" else each for each in links[index:base]]
                return (*links[:index], *own), matched
            matched += link.kind == "stage"
        return tuple(links), matched

    def _most_links(self) -> int:
        links, old, new = self._old.links, self._old_times, self._times
        if not (old[:-1] == new[:-1] and len(old) == len(new)) and old[:-1] != new and new[:-1] != old:
            raise StateMismatchError(f"Only the last repeat can change, and they were {old} and are {new}.")
        limits = [0 if self._excludes else len(links)]
        for index, link in enumerate(links):
            if self._state.order == 1 and link.label.startswith(("map(", "filter(")) and may_move_rows(links):
                limits.append(index)  # its cursors have no checks
            if link.kind == "deal" and (may_move_rows(links[:index]) or self._bottom.calls_functions()):
                limits.append(index)  # its lanes must agree on how they go on
        if old != new and len(new) <= len(old):  # what is buffered above the last repeat may be of a pass that is cut
            above = 1 + max(index for index, link in enumerate(links) if link.kind == "repeat")
            limits.append(above + (links[above : above + 1] != () and links[above].kind == "deal"))
        return min(limits)

    def _checkable(self, spot: Spot) -> Spot:
        """Rows are passed over unchecked only where no edit can have moved them."""
        if not self.can_move:
            return spot._replace(bookmark=Bookmark(spot.bookmark.cursor, spot.bookmark.rows))
        return spot if spot.bookmark.check else spot.given_up()

    def _at_bottom(self, spot: Spot) -> Spot:
        """Where the source will cut or order its blocks in another way, a bookmark cannot point into one."""
        above, cursor = self._old.bottom, spot.bookmark.cursor
        was_unsorted = above.feeds_shuffle and above.shuffling and above.shuffling.buffer_size >= LEAST_UNSORTED_WINDOW
        if self._excludes and self._state.order == 1 and (places := parse_cursor(SourceCursor, cursor)):
            again = spot.given_up().again + sum(place.rows for place in places)
            return Spot(Bookmark(tuple(Bookmark(place.cursor, 0) for place in places), 0), again, spot.passes)
        if self._excludes and self._state.order > 1 and not above.shuffling:
            inner = parse_cursor(InOrderCursor, cursor) or InOrderCursor(0, 0)
            moved = replace(inner, rows=inner.rows + spot.bookmark.rows)
            # Rows that were passed over beyond the end of that place come again.
            return Spot(Bookmark(moved if cursor else None, 0), spot.given_up().again, spot.passes)
        return spot.given_up() if self._excludes or was_unsorted else spot

    def _count_buffered(self, spots: list[Spot]) -> float:
        """What comes again if every kept link has to start its buffer anew."""
        if self._bottom.calls_functions():
            return math.inf
        first = next(index for index, link in enumerate(self.kept) if link.label.startswith(("map(", "filter(")))
        for link in reversed(self.kept[first:]):
            spots = rewind((link,), [spot.given_up() for spot in spots], self._state.run)
        return count_rows(self.kept[:first], sum(spot.again for spot in spots))

    def _end_after_current_pass(self, links: list[Link], bookmarks: list[Bookmark]) -> None:
        """Give the last repeat its new number of passes, but let every lane finish those that any has begun."""
        index = max(index for index, link in enumerate(links) if link.kind == "repeat")
        begun = 1
        for bookmark in bookmarks:
            [spot] = rewind(tuple(replace(each, count=1) for each in links[index:]), [Spot(bookmark)], self._state.run)
            begun = max(begun, 1 + spot.passes[-1])
        times = self._times[-1] if len(self._times) == len(self._old_times) else 1
        links[index] = replace(links[index], count=None if times is None else max(times, begun))

    def _add_fresh(self, links: list[Link], bookmarks: list[Bookmark], counts: list[int]) -> list[Bookmark]:
        """Start the changed stages. If the kept links run as teams, so do those that would lose rows in each lane."""
        fresh = chains.links_of(list(self._fresh))
        loses_rows = not self._endless and any(link.label.startswith(("pack(", "map(batch")) for link in fresh)
        shuffles = next((index for index, link in enumerate(fresh) if not chains.shuffling_of(link)), len(fresh))
        in_teams = len(fresh) if loses_rows else shuffles
        for index in range(len(fresh) + 1):
            if index == in_teams and len(bookmarks) < len(counts):
                by_runs = not self._old.key and all(map(is_one_for_one, fresh[index:]))
                links.append(Link("deal", "", len(bookmarks), by_runs))
                bookmarks = self._dealt(bookmarks, counts, by_runs)
            if index < len(fresh):
                links.append(fresh[index])
                bookmarks = [Bookmark(self._fresh[index].starting_at(bookmark), 0) for bookmark in bookmarks]
        return bookmarks

    def _dealt(self, of_teams: list[Bookmark], counts: list[int], by_runs: bool) -> list[Bookmark]:
        """Chunks are numbered on from the runs so far, so that the lane whose turn it is gets the first."""
        teams, run = len(of_teams), self._state.run
        takes_turns = by_runs and count_chunk_rows(len(counts) // teams, run, by_runs) == run
        cursors = [
            DealCursor(each, takes_turns * sum(counts[team::teams]) // run) for team, each in enumerate(of_teams)
        ]
        return [Bookmark(cursors[lane % teams], 0) for lane in range(len(counts))]


def _in_pass(bookmark: Bookmark, passes: int) -> Bookmark:
    return Bookmark(RepeatCursor(passes, bookmark.cursor), bookmark.rows, bookmark.check)
