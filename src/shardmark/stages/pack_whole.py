"""Fits documents into sequences, each whole within one, and pads the rest."""

import bisect
import math

import msgspec

from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import NodePlan, StagePlan
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.block import Skip
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Needs
from shardmark.pipeline.node import AnyNode, Blocks
from shardmark.pipeline.stage import WindowCursor
from shardmark.pipeline.stream import RowStream
from shardmark.stages.pack_base import TOKEN_BYTES, Pack
from shardmark.stages.pack_groups import Stretch
from shardmark.stages.pack_options import USUAL_WINDOW, Packing
from shardmark.stages.tokenize import DOCUMENTS

_MOST_WINDOW_TOKENS = 1 << 23  # of the default window
_LEAST_WINDOW = 8
_MOST_EXCESS_TOKENS = 1 << 20  # by which a window goes on to the end of a group of documents
_TOKENS_AT_A_TIME = 1 << 18
_FIRST_DOCUMENTS = 4  # of a window, which tell how long its documents are


class WholePack(Pack[WindowCursor]):
    start = WindowCursor(START, 0)

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        super().__init__(parent, packing)
        affordable = max(_LEAST_WINDOW, _MOST_WINDOW_TOKENS // packing.seq_len)
        self._window = min(USUAL_WINDOW, affordable) if packing.window == USUAL_WINDOW else packing.window
        self._most_excess: float = _MOST_EXCESS_TOKENS
        self.most_rows_held = self._window * packing.seq_len + DOCUMENTS

    def plan(self, inputs: dict[str, NodePlan], needs: Needs) -> StagePlan:
        return msgspec.structs.replace(super().plan(inputs, needs), window=self._window)

    def following(self, plan: StagePlan, inputs: dict[str, AnyNode]) -> AnyNode:
        """A plan of format 2 has the window of the label, and always reads whole groups."""
        node = self.with_parent(inputs[""])
        node._window = plan.window or self.packing.window
        node._most_excess = _MOST_EXCESS_TOKENS if plan.window else math.inf
        return node

    def held_bytes(self, input_row_bytes: float) -> float:
        excess = min(_MOST_EXCESS_TOKENS, DOCUMENTS * input_row_bytes / TOKEN_BYTES)
        return (self._window * self.packing.seq_len + excess) * TOKEN_BYTES * (1 + self.packing.shift)

    def blocks(self, rows: RowStream, lane: Lane, cursor: WindowCursor) -> Blocks[WindowCursor]:
        window = cursor.window
        while True:
            documents, skips = self._read_window(rows, lane)
            if not documents and not skips:
                return
            sequences = self._best_fit(documents)
            order = permutation(len(sequences), derive_seed(lane.key, lane.index, window))  # or the longest come first
            window += 1
            yield self.format.block(lane, [sequences[i] for i in order], skips), WindowCursor(rows.bookmark(), window)

    def _read_window(self, rows: RowStream, lane: Lane) -> tuple[list[Stretch], tuple[Skip, ...]]:
        """The amounts that it takes go by tokens alone, since they decide where the window ends."""
        documents: list[Stretch] = []
        skips: tuple[Skip, ...] = ()
        rows_in = tokens = 0
        wanted = self._window * self.packing.seq_len
        while tokens < wanted or (rows_in % DOCUMENTS and tokens < wanted + self._most_excess):
            affordable = _TOKENS_AT_A_TIME * rows_in // (1 + tokens) if rows_in else _FIRST_DOCUMENTS
            block = rows.next(max(1, min(affordable, DOCUMENTS - rows_in % DOCUMENTS)))
            if block is None:
                break
            group, bad = self.documents.read(lane, block)
            documents += group.documents(self.packing.seq_len)
            skips += bad
            rows_in += len(block)
            tokens += group.tokens
        return documents, skips

    def _best_fit(self, documents: list[Stretch]) -> list[list[Stretch]]:
        """Longest first, each into the fullest sequence with room. A longer document comes in parts."""
        seq_len = self.packing.seq_len
        sequences: list[list[Stretch]] = []
        rooms: list[tuple[int, int]] = []  # sorted: the room in a sequence, and its index
        for piece in sorted(documents, key=lambda piece: -piece.length):
            fullest = bisect.bisect_left(rooms, (piece.length, 0))
            if fullest < len(rooms):
                room, index = rooms.pop(fullest)
            else:
                room, index = seq_len, len(sequences)
                sequences.append([])
            sequences[index].append(piece)
            bisect.insort(rooms, (room - piece.length, index))
        return list(map(self.padded, sequences))
