"""Plans a batched function so that it gets consecutive rows: as how many lanes it runs, and how its rows wait."""

from shardmark.checkpoint.plan import Batching, Kind, NodePlan, SourcePlan, find
from shardmark.order.topology import largest_divisor
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode
from shardmark.sources.source import Source
from shardmark.stages.batches import PATIENCE, count_chunk_rows

LEAST_BATCHES = 8  # for each lane, so that its short last ones matter little
_LEAST_BATCHES_IF_SHARED = 48  # lanes that share a file by batches differ by about one, which must not show as drift
_LEAST_UNSHARED_UNITS = 4  # for lanes to be about even although they share none


def count_teams(parent: AnyNode, batch_rows: int, look: Look, needs: Needs) -> int:
    """No rows may be dealt out below the function, so it runs as few lanes as any stage there."""
    if not needs.shuffling and look.is_small(parent):
        return 1  # and so gets datasets' own batches
    stages = [node for _, node in parent.nodes() if node.inputs() and node.has_cursor]
    sources = parent.find(Source)
    top_filter = needs.filter or next((stage for stage in stages if stage.kind is Kind.FILTERS), None)
    lanes_unshared = look.count_units(parent) / _LEAST_UNSHARED_UNITS

    limits: list[float] = [look.count_teams(stage, needs) for stage in stages]
    limits += [look.count_files(source) for source in sources if not source.has_sizes]
    if top_filter:
        limits.append(lanes_unshared)
    if all(source.has_sizes for source in sources):
        batches = _LEAST_BATCHES_IF_SHARED if lanes_unshared < needs.lanes and needs.shuffling else LEAST_BATCHES
        least = Size(batches * batch_rows / look.share_kept(top_filter), 0)
        limits.append(max(look.count_lanes_with(least, source, needs.lanes) for source in sources))
    return largest_divisor(needs.lanes, min(limits))


def plan_batching(below: NodePlan, batch_rows: int, needs: Needs, gets_places_in_turns: bool) -> Batching | None:
    """None if the function can take its rows as they come."""
    sources = [source for source in find(below, SourcePlan) if source.consecutive]
    asked = [source.consecutive for source in sources if source.consecutive]
    if not sources or (needs.lanes == 1 and not needs.shuffling):
        return None
    is_last = not needs.batch_rows  # an earlier function must leave its batches whole for the next
    mixed = max(each.batches_to_mix for each in asked) if is_last else 1
    places = sum(source.open_places for source in sources if source.shuffling)
    if not places or not gets_places_in_turns:
        return Batching(0, mixed)
    least_wait = max(each.least_wait for each in asked)
    waiting = max(least_wait, int(PATIENCE * (places + 1) * batch_rows))
    return Batching(waiting, mixed, least_wait, ends_rounds=is_last and mixed >= places)


def count_rows_held(batching: Batching, batch_rows: int) -> int:
    """Rows may wait in front of the batches that are mixed, and the end of a round may take as many again."""
    waiting = batching.most_rows_waiting and batching.most_rows_waiting + 2 * count_chunk_rows(batch_rows)
    return batching.batches_to_mix * batch_rows + 2 * waiting
