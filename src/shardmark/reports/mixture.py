"""What a mixture's weights come to: each source's share, and its passes in so many steps."""

from dataclasses import replace
from typing import Any, NamedTuple

from shardmark.checkpoint.plan import MixturePlan, main_mixture, ordinary
from shardmark.checkpoint.state import State
from shardmark.order.draws import Schedule
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.origins import sum_credits, trace
from shardmark.pipeline.stream import RowStream
from shardmark.planning.planner import Planner
from shardmark.planning.trials import read_on_trial
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source
from shardmark.stages.token_counts import count_tokens

_TRIAL_DRAWS = 256


class Share(NamedTuple):
    share: float
    unit: str
    passes: float

    def __str__(self) -> str:
        return f"{self.share:.1%} of the {self.unit}, about {self.passes:,.2f} passes"


class _Draw(NamedTuple):
    """The mean draw from one source."""

    passes: float
    tokens: float


def plan_mixture(recipe: Recipe, state: State, samples: int, steps: int) -> dict[str, Any]:
    """It tries a few draws of each source. Filters, and the retiring of sources, are left out of the count."""
    mixture, schedule = main_mixture(state.plan.tree and ordinary(state.plan.tree)), state.weights
    if mixture is None or schedule is None:
        return {}
    draws = _try_draws(Recipe(recipe.described, recipe.seed, None, recipe.cluster), state, mixture)
    by_tokens = mixture.by_tokens
    first = schedule[0][1]
    tokens_a_draw = sum(weight * draws[name].tokens for name, weight in first.items())
    if by_tokens:
        tokens_a_draw = 1 / sum(weight / draws[name].tokens for name, weight in first.items())
    tokens_a_sample = next(filter(None, (node.tokens_a_row for node in recipe.described.main_line())), tokens_a_draw)
    tokens = samples * tokens_a_sample
    amount = tokens if by_tokens else tokens / tokens_a_draw  # in the unit of the weights
    plan = {}
    for name, draw in draws.items():
        share = _mean_weight(schedule, name, amount)
        passes = share * amount / (draw.tokens if by_tokens else 1) * draw.passes
        plan[name] = Share(share, "tokens" if by_tokens else "draws", passes)
    return {f"mixture in {steps:,} steps": plan}


def _mean_weight(schedule: Schedule, name: str, amount: float) -> float:
    stops = [*(start for start, _ in schedule[1:]), amount]
    return (
        sum(weights[name] * max(0, min(stop, amount) - start) for (start, weights), stop in zip(schedule, stops))
        / amount
    )


def _try_draws(recipe: Recipe, state: State, mixture: MixturePlan) -> dict[str, _Draw]:
    draws = {}
    with recipe.planning(state) as planner:
        builder = planner.builder
        for name, node in list(builder.root.main_line())[-1].inputs().items():
            running = builder.build_branch(mixture.inputs[name], node, name, mixture.lanes)
            builder.prepare_all()
            draws[name] = _try(running, replace(builder.lane, count=mixture.lanes, key=(0, name), branch=name), planner)
    return draws


def _try(node: AnyNode, lane: Lane, planner: Planner) -> _Draw:
    rows, tokens = read_on_trial(node, lane, _measure_draws)
    return _Draw(rows / max(1, sum(planner.look.size(source).rows for source in node.find(Source))), tokens)


def _measure_draws(stream: RowStream) -> tuple[float, float]:
    """The rows of the files and the tokens in the mean draw."""
    block = stream.take(_TRIAL_DRAWS)
    if not block.tags:
        return 0, 1
    counts = count_tokens(block, sum_credits(block.tags)).values()
    tokens = max(1.0, sum(count for count, _ in counts) / len(block))
    return sum(trace(tag).rows for tag in block.tags) / len(block), tokens
