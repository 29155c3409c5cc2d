"""``mix``, which makes one recipe of several."""

from collections.abc import Mapping
from typing import Any, Literal

from shardmark.checkpoint.fingerprint import BRANCH_SEPARATOR
from shardmark.dataset import StatefulIterableDataset, as_recipe
from shardmark.errors import agreed, whole_number
from shardmark.pipeline.node import AnyNode
from shardmark.stages.mix import Mix, as_schedule
from shardmark.stages.repeat import Repeat
from shardmark.stages.token_mix import TokenMix


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[Any, Any],
    *,
    by: Literal["samples", "tokens"] = "samples",
    max_passes: Mapping[str, int] | None = None,
) -> StatefulIterableDataset:
    """Draw from several sources by weight. Each starts again when it runs out, unless it has a `repeat(n)`.

    Any 400 samples in a row leave the mixture within 2 points of the weights. After a later `shuffle` they
    vary as a random draw does, and a later `filter` or `pack` changes the shares.

    A resume may reweight, add, drop or reorder sources, and a dropped one keeps its place. New weights start at once if
    `mix` is the last stage, and otherwise with the first draw that no later stage has buffered. In that case, and by
    tokens, give a source weight 0 instead of dropping it. Renaming a source, or changing the weights of a mixture
    inside another, needs `strict=False`.

    Args:
        sources: Streams, recipes or `Dataset`s, by name.
        weights: A weight for each name. Or a schedule: such weights by the sample from which they hold.
        by: With `"tokens"`, the weights and a schedule's numbers count `input_ids`. So tokenized documents can be mixed
            first, and packed together.
        max_passes: By name, the passes after which a source retires. The others then share its weight, and the epoch
            ends when all have retired. `repeat(n)` on a source means the same.

    Example:
        ```python
        mixed = mix({"web": web, "code": code}, {"web": 0.8, "code": 0.2})
        annealed = mix({"web": web, "code": code}, {0: {"web": 4, "code": 1}, 1_000_000: {"web": 1, "code": 1}})
        ```
    """
    if not isinstance(sources, Mapping) or not all(map(_is_source_name, sources)):
        raise TypeError(f"sources must be a dict by name, and a name is some text without {BRANCH_SEPARATOR!r}.")
    if by not in ("samples", "tokens"):
        raise ValueError(f'by must be "samples" or "tokens", not {by!r}.')
    max_passes = max_passes or {}
    if unknown := set(max_passes) - set(sources):
        raise ValueError(f"max_passes names {sorted(unknown)}, and the sources are {sorted(sources)}.")
    schedule = as_schedule(weights, set(sources))
    recipes = {name: as_recipe(sources[name]) for name in sorted(sources)}
    nodes = {name: _repeated(name, recipe._node, max_passes.get(name)) for name, recipe in recipes.items()}
    mixed = StatefulIterableDataset(TokenMix(nodes, schedule) if by == "tokens" else Mix(nodes, schedule))
    mixed._lanes = agreed("lanes", *(recipe._lanes for recipe in recipes.values()))
    mixed._rank = agreed("rank and world size", *(recipe._rank for recipe in recipes.values()))
    return mixed


def _repeated(name: str, node: AnyNode, max_passes: int | None) -> AnyNode:
    if max_passes is not None:
        if node.endless:
            raise ValueError(
                f"Source {name!r} is endless, so max_passes cannot count its passes. Drop its repeat(None)."
            )
        return Repeat(node, whole_number("max_passes", max_passes))
    has_own_passes = any(each.passes is not None for each in node.main_line())
    return node if node.endless or has_own_passes else Repeat(node, None)


def _is_source_name(name: object) -> bool:
    return isinstance(name, str) and bool(name) and BRANCH_SEPARATOR not in name
