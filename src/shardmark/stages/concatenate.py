"""``concatenate_datasets``: one input after another or, under a shuffle, all at once."""

from collections.abc import Mapping

from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.readers.source import Source
from shardmark.stages.combination import DRAWS, Draws, pick_by_weight
from shardmark.stages.interleave import Interleave


class Concatenate(Interleave):
    def __init__(self, sources: Mapping[str, AnyNode]) -> None:
        super().__init__(sources, None, "concatenate")

    def picks(self, lane: Lane, draws: Draws) -> list[str]:
        if not lane.shuffling:
            return [next(name for name in self.sources if name not in draws.spent)] * DRAWS
        weights = {name: float(_count_bytes(node) or 1) for name, node in self.sources.items()}
        return pick_by_weight(lane, draws.count, [(0, [(0, weights)])], draws.spent)


def _count_bytes(node: AnyNode) -> int:
    return sum(source.nbytes for source in node.find(Source))
