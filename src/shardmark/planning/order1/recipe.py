"""The recipe that runs for the rest of an epoch that began in order 1.

Order 1 left some sources to datasets that today's order reads in a way of its own: lists of rows, and chains that end
in a step which counts rows. Their cursors count datasets' rows, so datasets goes on reading them until the epoch ends.
"""

from torch.utils.data import get_worker_info

from shardmark.checkpoint.state import State
from shardmark.pipeline.node import AnyNode
from shardmark.planning.order1 import alone
from shardmark.sources.source import Source
from shardmark.stages.file_order import WholeChain


def simplified_for(state: State, described: AnyNode) -> AnyNode:
    """The tree that is planned and built for a state, given the one that the user has built."""
    is_to_be_migrated = state.old_plan is not None and state.old_plan.order == 1 and has_begun(state)
    if is_to_be_migrated or state.plan.began_in_order_1:
        described = _left_to_datasets(described)
    return described.simplified()


def has_begun(state: State) -> bool:
    """A worker that has delivered nothing must still read its old share, since the other workers go on with theirs."""
    return state.position > 0 or (alone.is_one_of_several(state) and get_worker_info() is not None)


def _left_to_datasets(node: AnyNode) -> AnyNode:
    if isinstance(node, WholeChain):
        return node.as_source
    if isinstance(node, Source):
        is_list = getattr(node.described, "row_list", None) is not None
        return node.read_by(node.described.kind) if is_list else node
    return node.with_inputs({name: _left_to_datasets(each) for name, each in node.inputs().items()})
