"""Takes saved cursors apart, from the top of a chain down, without the recipe that made them.

Each cursor holds its input's, from where its buffer began. Going down one link so gives up that buffer, and the rows
of it that were delivered come again.
"""

import math
import re
from typing import NamedTuple

from shardmark.checkpoint.chain import Link
from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.pipeline.checks import add_checks
from shardmark.pipeline.node import StageCursor, WindowCursor
from shardmark.stages.deal_out import DealCursor, count_chunk_rows
from shardmark.stages.pack import ConcatCursor
from shardmark.stages.repeat import RepeatCursor
from shardmark.stages.shuffle import ShuffleCursor
from shardmark.stages.tokenize import DOCUMENTS
from shardmark.stages.transform import TransformCursor

_CURSORS: dict[str, type[StageCursor]] = {  # by the start of a stage's label
    "shuffle(": ShuffleCursor,
    "map(": TransformCursor,
    "filter(": TransformCursor,
    "tokenize(": StageCursor,
    "pack(": ConcatCursor,
    "batch_by_length(": WindowCursor,
}
STAGE_LABELS = tuple(_CURSORS)


class Spot(NamedTuple):
    """Where a lane or a team stands in the rows of some node."""

    bookmark: Bookmark = START
    again: float = 0  # at most so many rows after it have been delivered
    passes: tuple[int, ...] = ()  # of the repeats that were passed on the way down, the outermost first

    def given_up(self) -> "Spot":
        """At the start of its block."""
        return Spot(Bookmark(self.bookmark.cursor, 0), self.again + self.bookmark.rows, self.passes)


def is_one_for_one(link: Link) -> bool:
    return link.label == "map()" or link.label.startswith("tokenize(")


def may_move_rows(links: tuple[Link, ...]) -> bool:
    """Whether editing a function among these links could change which rows come out where."""
    labels = [link.label for link in links]
    first = next((index for index, label in enumerate(labels) if label.startswith(("map(", "filter("))), len(labels))
    return any(
        link.kind == "stage" and not is_one_for_one(link) and "shuffle(" not in link.label for link in links[first:]
    )


def rewind(links: tuple[Link, ...], spots: list[Spot], run: int) -> list[Spot]:
    """From the rows above some links to those below them. Below a deal there is a spot for each team."""
    for link in reversed(links):
        if link.kind == "deal":
            teams = link.count or 1
            require(len(spots) % teams == 0, "its teams do not divide its lanes")
            spots = [_below_deal(spots[team::teams], run, link.flag) for team in range(teams)]
        else:
            spots = [_below_repeat(spot) if link.kind == "repeat" else below_stage(link.label, spot) for spot in spots]
    return spots


def below_stage(label: str, spot: Spot) -> Spot:
    """An empty label stands for a stage that only passes its rows on."""
    kind = next((kind for start, kind in _CURSORS.items() if label.startswith(start)), StageCursor)
    is_whole = kind is ConcatCursor and ", whole" in label
    cursor = parse_cursor(WindowCursor if is_whole else kind, spot.bookmark.cursor)
    inner = cursor.input if cursor else START
    if not label or is_one_for_one(Link("stage", label)):
        return spot._replace(bookmark=_moved_on(inner, spot.bookmark.rows, spot.bookmark.check))
    if isinstance(cursor, ConcatCursor):
        inner = _moved_on(inner, cursor.documents_out, cursor.documents_check)
    return Spot(inner, _count_inputs(label, cursor, spot), spot.passes)


def count_rows(links: tuple[Link, ...], samples: float) -> float:
    """At most so many rows of a source went into so many samples above these links."""
    for link in links:
        if link.label.startswith(("pack(", "map(batch", "batch_by_length(")):
            samples = _count_inputs(link.label, None, Spot(START, samples))
    return samples


def _moved_on(bookmark: Bookmark, rows: int, check: int) -> Bookmark:
    is_checked = (bookmark.check or not bookmark.rows) and (check or not rows)
    return Bookmark(bookmark.cursor, bookmark.rows + rows, add_checks(bookmark.check, check) if is_checked else 0)


def _count_inputs(label: str, cursor: StageCursor | None, spot: Spot) -> float:
    """At most so many of a stage's input rows, from its cursor on, went into samples that were delivered."""
    delivered = spot.bookmark.rows + spot.again
    if label.startswith("shuffle("):
        return delivered + getattr(cursor, "rows_out", 0)
    if label.startswith("filter("):
        return delivered
    size = re.search(r"\d+", label)  # of a batch, or of a sequence in tokens
    most = delivered and delivered * ((size and int(size[0])) or math.inf)
    if label.startswith("pack(") and ", concat" in label:
        if size and delivered and not spot.again:  # they are of one block, which ends within a group of documents
            most = min(most, int(size[0]) + DOCUMENTS)
        return most + (
            DOCUMENTS - cursor.documents_out if isinstance(cursor, ConcatCursor) and cursor.tokens_out else 0
        )
    return most


def _below_repeat(spot: Spot) -> Spot:
    cursor = parse_cursor(RepeatCursor, spot.bookmark.cursor) or RepeatCursor(0, None)
    return Spot(
        Bookmark(cursor.input, spot.bookmark.rows, spot.bookmark.check), spot.again, (*spot.passes, cursor.passes)
    )


def _below_deal(members: list[Spot], run: int, by_runs: bool) -> Spot:
    """The latest cursor in front of which the team's lanes have delivered everything."""
    size = count_chunk_rows(len(members), run, by_runs)
    takes_turns = by_runs and size == run  # each chunk is then one lane's
    cursors = [parse_cursor(DealCursor, spot.bookmark.cursor) or DealCursor(START, 0) for spot in members]

    def first_undelivered(member: int) -> tuple[tuple[int, ...], int]:
        chunk, spot = cursors[member].chunk, members[member]
        if takes_turns:
            chunk += (member - chunk) % len(members) + spot.bookmark.rows // run * len(members)
        return spot.passes, chunk

    limit = min(map(first_undelivered, range(len(members))))
    places = [(spot.passes, cursor.chunk) for spot, cursor in zip(members, cursors)]
    passes, chunk = max(place for place in places if place <= limit)
    again = 0.0
    for spot, cursor in zip(members, cursors):
        chunks = max(0, cursor.chunk - chunk) if spot.passes == passes else math.inf
        between = chunks and chunks * size / len(members) + (run if by_runs else 2)
        again += between + spot.bookmark.rows + spot.again
    return Spot(cursors[places.index((passes, chunk))].input, again, passes)
