"""What a mixture's weights come to: each source's share, and its passes in so many steps."""

from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from shardmark.checkpoint.state import Schedule, State
from shardmark.pipeline.context import ProcessContext
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.origins import trace
from shardmark.planning.teams import Planner
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source
from shardmark.stages.mix import Mix
from shardmark.stages.pack import Pack
from shardmark.stages.pack_documents import list_lengths
from shardmark.stages.reweighting import main_mixture
from shardmark.stages.token_mix import TokenMix

_TRIAL_DRAWS = 256


class _Draw(NamedTuple):
    """The mean draw from one source."""

    passes: float
    tokens: float


def plan_mixture(recipe: Recipe, state: State, samples: int, steps: int) -> dict[str, Any]:
    """It tries a few draws of each source. Filters, and the retiring of sources, are left out of the count."""
    mixture = main_mixture(recipe.root)
    if mixture is None:
        return {}
    draws = _try_draws(recipe, state, mixture)
    by_tokens = isinstance(mixture, TokenMix)
    first = mixture.schedule[0][1]
    tokens_a_draw = sum(weight * draws[name].tokens for name, weight in first.items())
    if by_tokens:
        tokens_a_draw = 1 / sum(weight / draws[name].tokens for name, weight in first.items())
    packs = [node for node in recipe.root.main_line() if isinstance(node, Pack)]
    tokens = samples * (packs[0].packing.seq_len if packs else tokens_a_draw)
    amount = tokens if by_tokens else tokens / tokens_a_draw  # in the unit of the weights
    plan = {}
    for name, draw in draws.items():
        share = _mean_weight(mixture.schedule, name, amount)
        passes = share * amount / (draw.tokens if by_tokens else 1) * draw.passes
        plan[name] = f"{share:.1%} of the {'tokens' if by_tokens else 'draws'}, about {passes:,.2f} passes"
    return {f"mixture in {steps:,} steps": plan}


def _mean_weight(schedule: Schedule, name: str, amount: float) -> float:
    stops = [*(start for start, _ in schedule[1:]), amount]
    return (
        sum(weights[name] * max(0, min(stop, amount) - start) for (start, weights), stop in zip(schedule, stops))
        / amount
    )


def _try_draws(recipe: Recipe, state: State, mixture: Mix) -> dict[str, _Draw]:
    with closing(ProcessContext([0], recipe.origins)) as context:
        lane = Lane(context, 0, state.chains[""].bottom.lanes if state.chains else state.lanes, 1, recipe.seed, (0,))
        planner = Planner(replace(lane, count=1), recipe.root, lanes_are_pinned=False)
        return {name: _try(node, mixture.input_lane(lane, name), planner) for name, node in mixture.sources.items()}


def _try(node: AnyNode, lane: Lane, planner: Planner) -> _Draw:
    block = node.stream(lane).take(_TRIAL_DRAWS)
    if not block.tags:
        return _Draw(0, 1)
    has_ids = "input_ids" in block.column_names()
    tokens = max(1.0, float(list_lengths(block, "input_ids").mean())) if has_ids else 1.0
    rows = sum(trace(tag).rows for tag in block.tags) / len(block)
    return _Draw(rows / max(1, sum(map(planner.count_rows, node.find(Source)))), tokens)
