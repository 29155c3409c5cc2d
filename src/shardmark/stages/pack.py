"""``pack``, which picks the stage for its mode."""

from shardmark.pipeline.node import AnyNode
from shardmark.stages.pack_concat import ConcatPack
from shardmark.stages.pack_options import Packing
from shardmark.stages.pack_whole import WholePack


def pack(parent: AnyNode, packing: Packing) -> AnyNode:
    settled = packing.settled_for(parent)
    return (ConcatPack if settled.mode == "concat" else WholePack)(parent, settled)
