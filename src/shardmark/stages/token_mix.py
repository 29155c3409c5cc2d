"""``mix(by="tokens")``. Each draw goes to the input that is furthest behind its share of the lane's tokens."""

from dataclasses import replace

from shardmark.checkpoint.cursor import Count
from shardmark.order.draws import DRAWS, LaneOrder, Schedule, pick_by_weight, without_retired
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.stages.combination import DrawCursor, Draws
from shardmark.stages.mix import Mix, schedules_of
from shardmark.stages.pack_documents import list_lengths

_PARTS_OF_A_TOKEN = 1024  # debts are whole numbers of these, so that JSON keeps them exactly


class TokenDrawCursor(DrawCursor, frozen=True):
    tokens: Count
    owed: dict[str, int]  # by how much each input is behind its share


class TokenMix(Mix):
    cursor_type = TokenDrawCursor
    by_tokens = True

    def __init__(self, sources: dict[str, AnyNode], schedule: Schedule) -> None:
        super().__init__(sources, schedule, "mix by tokens")

    def input_lane(self, lane: Lane, name: str) -> Lane:
        return replace(super().input_lane(lane, name), wants=lambda column: column == "input_ids" or lane.wants(column))

    def open(self, lane: Lane, cursor: DrawCursor | None) -> Blocks[DrawCursor]:
        start = cursor if isinstance(cursor, TokenDrawCursor) else TokenDrawCursor(0, {}, (), 0, {})
        return _TokenDraws(self, lane, start).blocks()


class _TokenDraws:
    def __init__(self, node: TokenMix, lane: Lane, cursor: TokenDrawCursor) -> None:
        self._plan = node.planned
        self._lane = lane
        self._draws = Draws(node, lane, cursor)
        self._draws.note_count(self._plan)
        self._schedules = schedules_of(self._plan, lane.index, lane.weights.first_draws)
        self._tokens = cursor.tokens
        self._owed = dict(cursor.owed)
        for name in self._shares():
            self._draws.stream(name)

    def blocks(self) -> Blocks[DrawCursor]:
        while self._shares():
            parts: list[Block] = []
            stop = self._draws.count + DRAWS
            while self._draws.count < stop and (shares := self._shares()):
                parts.append(self._draw(shares))
            self._draws.note_count(self._plan)
            cursor = self._draws.cursor()
            yield (
                join(parts),
                TokenDrawCursor(cursor.draws, cursor.bookmarks, cursor.spent, self._tokens, dict(self._owed)),
            )

    def _shares(self) -> dict[str, float]:
        """Lanes advance together, so one lane's tokens tell where in a schedule all are."""
        schedule = next(each for first, each in reversed(self._schedules) if first <= self._draws.count)
        phases = without_retired(schedule, self._draws.spent)
        tokens = self._plan.drawn_before + self._tokens * self._lane.count
        weights = next((each for start, each in reversed(phases) if start <= tokens), {})
        total = sum(weights[name] for name in sorted(weights))
        return {name: weights[name] / total for name in sorted(weights) if weights[name]}

    def _draw(self, shares: dict[str, float]) -> Block:
        name = max(shares, key=lambda name: self._owed.get(name, 0))
        if not self._owed:  # or all lanes would begin with the same input
            order = LaneOrder(self._lane.index, self._lane.count, self._plan.turn_length, seed=self._plan.seed)
            name = pick_by_weight(order, self._draws.count, [(0, [(0, shares)])])[0]
        row = self._draws.stream(name).take(1)
        if not row.tags:
            self._draws.spent.add(name)
            return row
        tokens = self._count_tokens(row)
        for other, share in shares.items():
            self._owed[other] = self._owed.get(other, 0) + round(share * tokens * _PARTS_OF_A_TOKEN)
        self._owed[name] -= tokens * _PARTS_OF_A_TOKEN
        self._tokens += tokens
        self._draws.count += 1
        return row

    def _count_tokens(self, row: Block) -> int:
        """An empty document counts as one token, so that no input is drawn from for ever."""
        row = row if row.table is not None else self._lane.decoded(row)
        tokens = int(list_lengths(row, "input_ids")[0]) if "input_ids" in row.column_names() else -1
        if tokens < 0:
            raise self._lane.error('mix(by="tokens") finds no input_ids; tokenize each source first', row.tags[0])
        return max(1, tokens)
