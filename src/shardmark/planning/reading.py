"""Decides how a source is read: how many places a lane has open, how files are weighed, and how long turns are."""

import math

from msgspec.structs import replace

from shardmark.checkpoint.plan import Consecutive, SourcePlan
from shardmark.order.layout import Spread
from shardmark.order.sizes import SIZES
from shardmark.order.topology import LANES_PER_RANK
from shardmark.pipeline.needs import Needs
from shardmark.planning.look import FEW_FILES, FEW_UNITS, MOST_OPEN_PLACES, DataLook
from shardmark.sources.source import ALL_ROWS, Source
from shardmark.stages.shuffle import USUAL_BUFFER_SIZE, affordable_window

_SPREAD = 10
_SEEKING_PLACES_IN_ALL = 640  # each costs requests at the start, and many lanes mix a step well among themselves
_STREAMS_IN_ALL = 10_240  # the same for whole files, each of which is a request to the Hub's resolver
_MOST_WEIGHINGS = 2048  # every rank weighs every file, and that is a request to the Hub's resolver
_MANY_LANES = 64
_TINY_PLACE_BYTES = 4096
_WELL_MIXED_PLACES = 16  # that a step should draw on

# Under a batched function, each open place gives its rows a batch at a time.
_LEAST_BATCHES_IN_A_PLACE = 2
_LONG_LANE_BATCHES = 100  # then one batch of each open place is under a tenth of the pass
_BATCHES_TO_MIX = 2
_SHORT_LANE_PLACES = 4  # a shorter lane mixes two batches of each open place, so that its rows do not come in waves
_MOST_BATCHES_TO_MIX = 32
_HARMLESS_DELAY = 0.03  # of a pass, for which a slow place's rows may wait to fill a small batch
_LONGEST_WAIT = 2048  # in rows, since a resume reads those again


def plain_plan(source: Source, needs: Needs, affordable_places: int) -> SourcePlan:
    """The plan that needs no look at the rows."""
    is_spread = bool(needs.shuffling) and source.has_sizes
    spread = _spread(source, needs, affordable_places) if is_spread else Spread()
    return SourcePlan(
        needs.branch,
        source.data_lines(),
        len(source.described.files),
        source.exclusion_line(),
        needs.shuffling,
        spread.cuts,
        spread.open,
        needs.needs_equal_lanes,
        scatters=is_spread and source.is_small,
        window=needs.shuffling.buffer_size if needs.shuffling and needs.feeds_shuffle else 0,
        is_fine=needs.needs_time,
        extent=() if source.rows == ALL_ROWS else tuple(source.extent),
        held_out=source.holdout_digest,
        reader=source.reader.kind,
    )


def fair_plan(source: Source, needs: Needs, look: DataLook) -> SourcePlan:
    """The plan of a fresh start."""
    plan = plain_plan(source, needs, look.count_affordable_places(source, needs))
    if source.has_sizes and (not source.is_small or needs.batch_rows):
        plan = _with_lanes_alike(plan, source, needs, look)
    if source.has_sizes and not needs.shuffling and needs.lanes == 1 and _is_local_and_compressed(source):
        plan = replace(plan, densities=look.find_densities(source, needs.counts_tokens))  # they only serve progress
    if needs.all_lanes > _MANY_LANES and source.nbytes < plan.cuts * SIZES.scaled(_TINY_PLACE_BYTES):
        plan = replace(plan, cuts=min(plan.cuts, _SPREAD))  # such a job goes through a tiny source many times a step
    if source.has_sizes and not source.is_small and needs.shuffling:
        plan = _with_row_bytes(plan, source, needs, look)
    if needs.batch_rows:
        plan = _with_consecutive_rows(plan, source, needs, look)
    return plan


def count_lanes_in_batch(uses: list[tuple[SourcePlan, Source, int]], lanes: int) -> int:
    """From how many lanes a batch must come to be as mixed as in datasets. Each source runs as lanes of its own.

    Where many ranks mix a step of few files among themselves, that is not worth its cost.
    """
    places = 0.0  # that a lane mixes at a time
    for plan, source, own_lanes in uses:
        if not plan.shuffling or not source.has_sizes or own_lanes == 1 or (source.is_small and not plan.consecutive):
            return 1
        in_a_lane = math.ceil((source.units or 0) / own_lanes)
        places += min(in_a_lane, plan.consecutive.batches_to_mix, plan.open_places) if plan.consecutive else in_a_lane
    has_batches = any(plan.consecutive for plan, _, _ in uses)
    if not places or (not has_batches and places * max(1, lanes // LANES_PER_RANK) >= _WELL_MIXED_PLACES):
        return 1
    return math.ceil(_SPREAD / places)


def _with_row_bytes(plan: SourcePlan, source: Source, needs: Needs, look: DataLook) -> SourcePlan:
    """Where no footer tells them, that takes a request, and a large job has none to spare."""
    assert needs.shuffling
    row_bytes = source.footprint.row_bytes
    if row_bytes is None and needs.shuffling.buffer_size == USUAL_BUFFER_SIZE and needs.all_lanes <= _MOST_WEIGHINGS:
        row_bytes = look.measure_first_rows(source)
    window = plan.window and affordable_window(needs.shuffling, int(row_bytes or 0), needs)
    return replace(plan, row_bytes=int(row_bytes or 0), window=window)


def _is_local_and_compressed(source: Source) -> bool:
    is_cheap_to_weigh = len(source.weights) <= FEW_FILES and not source.reader.listing.is_remote
    return is_cheap_to_weigh and source.reader.access() == "decompressing"


def _spread(source: Source, needs: Needs, affordable: int) -> Spread:
    """A team has the places of all its lanes. Of small data, all files are open at once."""
    given = needs.shuffling and needs.shuffling.spread
    if not source.is_small:
        in_all = _SEEKING_PLACES_IN_ALL if source.reader.access() == "seeking" else _STREAMS_IN_ALL
        places = given or max(1, needs.least_places, min(_SPREAD, affordable, in_all // needs.all_lanes))
        return Spread(places, places)
    members = needs.all_lanes // needs.lanes
    cuts = min(MOST_OPEN_PLACES, (given or _SPREAD) * members)
    teams_in_a_process = min(needs.lanes, max(1, LANES_PER_RANK // members))
    return Spread(cuts, cuts if given else min(affordable, max(cuts, MOST_OPEN_PLACES // teams_in_a_process)))


def _with_lanes_alike(plan: SourcePlan, source: Source, needs: Needs, look: DataLook) -> SourcePlan:
    """Lanes take equal turns, so one that has fewer samples ends early, and the rest of the pass lacks its files."""
    if not needs.shuffling and not needs.needs_equal_lanes:
        return plan
    units_in_a_lane = math.ceil((source.units or 0) / needs.lanes)
    has_few_files = len(source.weights) <= FEW_FILES
    if needs.shuffling and not needs.shuffling.spread and source.unit_bytes is None and has_few_files:
        can_open_all = units_in_a_lane <= plan.open_places * needs.lanes_it_stands_for
        plan = replace(plan, open_places=max(plan.open_places, units_in_a_lane)) if can_open_all else plan
    if needs.lanes == 1:
        return plan
    ranks = math.ceil(needs.all_lanes / LANES_PER_RANK)
    is_cheap = has_few_files and ranks * len(source.weights) <= _MOST_WEIGHINGS
    weights = look.find_densities(source, needs.counts_tokens) if is_cheap else ()
    has_few_units = has_few_files and units_in_a_lane < FEW_UNITS
    needs_equal_lanes = plan.needs_equal_lanes or bool(weights) or has_few_units
    return replace(plan, densities=weights, needs_equal_lanes=needs_equal_lanes, shares_within_ranks=True)


def _with_consecutive_rows(plan: SourcePlan, source: Source, needs: Needs, look: DataLook) -> SourcePlan:
    if not source.has_sizes or (needs.lanes == 1 and not needs.shuffling):
        return replace(plan, consecutive=Consecutive(needs.batch_rows))
    batches = max(1, look.size(source).rows) * look.share_kept(needs.filter) / needs.batch_rows
    least_place = math.ceil(source.nbytes / batches * _LEAST_BATCHES_IN_A_PLACE)
    places, mixed = plan.open_places, 1
    if needs.shuffling and batches / needs.lanes >= _LONG_LANE_BATCHES:
        places, mixed = min(places, _MOST_BATCHES_TO_MIX), _BATCHES_TO_MIX * needs.lanes_it_stands_for
    elif needs.shuffling:
        places = min(places, _SHORT_LANE_PLACES * needs.lanes_it_stands_for)
        mixed = min(_MOST_BATCHES_TO_MIX, _BATCHES_TO_MIX * _SHORT_LANE_PLACES * needs.lanes_it_stands_for)
    wait = min(_LONGEST_WAIT, int(_HARMLESS_DELAY * batches * needs.batch_rows / needs.lanes))
    consecutive = Consecutive(needs.batch_rows, least_place, mixed, wait, may_share=needs.filter is None)
    return replace(plan, open_places=places, scatters=False, consecutive=consecutive)
