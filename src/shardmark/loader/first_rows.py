"""Runs a recipe's generators and filters on their first rows, so that the ranks can tell whether they get the same.

Code that splits the data by rank gives each row to one rank alone. So the first row that any rank keeps shows it.
"""

from contextlib import closing

from shardmark.errors import leaving_bad_data_to_the_run
from shardmark.order.seeds import digest
from shardmark.pipeline import checks, origins
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.signature import sign
from shardmark.pipeline.stream import RowStream
from shardmark.planning.builder import Builder
from shardmark.planning.planner import Cluster, Planner
from shardmark.planning.trials import read_on_trial
from shardmark.runtime.lookup import SourceLookup
from shardmark.stages.slice import Slice

_INPUT_ROWS = (64, 4096, 262_144)  # each is tried if no row is left of the one before


def pickers_of(root: AnyNode) -> list[AnyNode]:
    return [node for _, node in root.simplified().nodes() if node.lets_code_pick_rows]


def sign_first_rows(root: AnyNode, seed: int) -> list[str | None]:
    """For each node at which the user's code picks rows. None where it fails, as the run itself will then say."""
    return [_sign_output(node, seed) for node in pickers_of(root)]


def _sign_output(node: AnyNode, seed: int) -> str | None:
    with leaving_bad_data_to_the_run():
        for rows in _INPUT_ROWS:
            if (signature := _read(_with_few_rows(node, rows), seed, is_source=not node.inputs())) != "":
                return signature
        return ""
    return None


def _with_few_rows(node: AnyNode, rows: int) -> AnyNode:
    """No source gives more rows than this, and no function gets more, so the trial ends even if they drop all."""
    inputs = {name: _with_few_rows(each, rows) for name, each in node.inputs().items()}
    if not inputs:
        return Slice(node, rows, takes=True)
    if node.lets_code_pick_rows:
        inputs = {name: Slice(each, rows, takes=True) for name, each in inputs.items()}
    return node.with_inputs(inputs)


def _read(node: AnyNode, seed: int, is_source: bool) -> str | None:
    def sign_block(rows: RowStream) -> str | None:
        block = rows.take(_INPUT_ROWS[0])
        if not block.tags:
            return ""
        # Origins tell which rows a filter keeps. Values, which may differ harmlessly, count only where origins do not.
        are_made = is_source or any(isinstance(origins.trace(tag).codes, origins.SharedCodes) for tag in block.tags)
        values = sign(block.data if block.table is None else block.table.to_pydict()) if are_made else ""
        return None if values is None else digest(checks.of_rows(block.tags), values)

    lookup = SourceLookup()
    with closing(ProcessContext([0], lookup)) as context:
        lane = Lane(context, 0, 1, seed, (0,))
        builder = Builder(node, lane, 0, lookup.use)
        for branch, source in builder.sources:
            builder.prepare(branch, source)
        return read_on_trial(builder.build(Planner(builder, Cluster()).outline(), 1), lane, sign_block)
