"""Which input each draw of a mixture goes to. The draw's number and a seed decide, so it takes no reading."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmark.order.seeds import GOLDEN, derive_seed, random_keys

DRAWS = 64
"""So many make a block."""

Schedule = list[tuple[Annotated[int, msgspec.Meta(ge=0, le=1 << 62)], dict[str, float]]]
"""Weights by the names of the inputs, each from a number of samples on."""


class LaneOrder(NamedTuple):
    """As much of a lane as decides where its samples lie in the order."""

    number: int
    lanes: int
    turn_length: int
    first_position: int = 0
    seed: int = 0


def pick_by_weight(
    lane: LaneOrder, first_draw: int, schedules: Sequence[tuple[int, Schedule]], excluded: Collection[str] = ()
) -> list[str]:
    """The inputs of a block of draws. Each schedule holds from a draw of this lane on.

    A draw's place in the global order decides, so any stretch of that order is close to the weights. An empty
    schedule gives empty names.
    """
    draws = np.arange(first_draw, first_draw + DRAWS)
    rounds, within_turn = np.divmod(draws, lane.turn_length)
    positions = lane.first_position + (rounds * lane.lanes + lane.number) * lane.turn_length + within_turn
    fractions = (_spots(positions.astype(np.uint64), lane.seed) >> np.uint64(11)) / 2.0**53

    picks: NDArray[Any] = np.full(DRAWS, "", dtype=object)
    for from_draw, schedule in schedules:
        picks[draws >= from_draw] = ""
        for from_position, weights in schedule:
            applies = (draws >= from_draw) & (positions >= from_position)
            if applies.any():
                names = sorted(name for name, weight in weights.items() if weight and name not in excluded)
                edges = np.cumsum([weights[name] for name in names])
                chosen = np.searchsorted(edges[:-1], fractions[applies] * edges[-1], side="right")
                picks[applies] = np.array(names, dtype=object)[chosen]
    return list(picks)


def _spots(positions: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Numbers of which any stretch lies evenly. A seed shifts them all, and reorders each four that follow in a row."""
    if not seed:
        return positions * GOLDEN
    shift, factor = random_keys(2, derive_seed("draws", seed))
    swaps = (positions >> np.uint64(2)) * factor >> np.uint64(62)
    spots: NDArray[np.uint64] = (positions ^ swaps) * GOLDEN + shift
    return spots


def drawn_from(schedule: Schedule) -> set[str]:
    """The inputs that have some weight at some time."""
    return {name for _, weights in schedule for name, weight in weights.items() if weight}


def without_retired(schedule: Schedule, retired: Collection[str]) -> Schedule:
    """Where only retired inputs have weight, the others are drawn alike. It is empty once all have retired."""
    if not retired:
        return schedule
    left = dict.fromkeys(drawn_from(schedule).difference(retired), 1.0)
    phases = [(start, {name: weights[name] for name in left if weights.get(name)}) for start, weights in schedule]
    return [(start, weights or left) for start, weights in phases] if left else []
