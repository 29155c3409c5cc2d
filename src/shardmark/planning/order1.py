"""All that a state of order 1 does differently. It is frozen: released runs go on in it through all later epochs.

Its sources deal themselves (``order.deal``, ``readers.source``, ``readers.sequential``), and every stage runs in each
lane by itself. So the tree runs as it is described, but for what follows.
"""

from dataclasses import replace

from shardmark.pipeline.node import AnyNode
from shardmark.stages.file_order import ByOrder
from shardmark.stages.pack import Pack


def arrange(node: AnyNode) -> AnyNode:
    if isinstance(node, ByOrder):
        return node.order_1
    node = node.with_inputs({name: arrange(each) for name, each in node.inputs().items()})
    if isinstance(node, Pack):
        node.documents = replace(node.documents, adds_eos="never" if node.tokenizer_adds_eos else "always")
        node.counts_dropped = False
    return node
