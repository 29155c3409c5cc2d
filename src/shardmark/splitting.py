"""Makes the two parts of ``train_test_split``: ``take`` and ``skip`` after a shuffle that draws on many places."""

import math
from numbers import Integral, Real

from shardmark.checkpoint.plan import Seeds
from shardmark.checkpoint.state import State
from shardmark.order.layout import Shuffling
from shardmark.pipeline.node import AnyNode
from shardmark.planning.planner import Cluster
from shardmark.runtime.length import Length, rows_without_reading
from shardmark.runtime.recipe import Recipe
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.slice import Slice

_PLACES = 20  # from which the test rows of large data come; each costs a piece of a file at every evaluation
_WINDOW = 1000
_MOST_COUNTED_ROWS = 1_000_000  # of a generator


def split(node: AnyNode, test_size: object, seed: int) -> tuple[AnyNode, AnyNode]:
    """The training part and the test part."""
    if any(each.repeats_rows for _, each in node.nodes()):
        raise ValueError(
            "Rows come more than once in this data, so both parts would hold the same ones. Split each source first, "
            "and then repeat, mix or interleave the training parts."
        )
    count = _count_test_rows(node, test_size)
    shuffled = Shuffle(node, Shuffling(seed, _WINDOW, None), least_places=_PLACES)
    return Slice(shuffled, count, takes=False, rest_of=node), Slice(shuffled, count, takes=True)


def _count_test_rows(node: AnyNode, test_size: object) -> int:
    if isinstance(test_size, Integral) and not isinstance(test_size, bool) and int(test_size) > 0:
        return int(test_size)
    if isinstance(test_size, Real) and 0 < float(test_size) < 1:
        return math.ceil(round(float(test_size) * _count_rows(node), 6))
    raise ValueError(f"test_size must be a number of rows, or a fraction between 0 and 1, not {test_size!r}.")


def _count_rows(node: AnyNode) -> float:
    """Exactly if the data is small or says so itself, and otherwise by a trial."""
    recipe = Recipe(node, 0, None, Cluster())
    if (rows := rows_without_reading(node, recipe)) is not None:
        return rows
    state: State = recipe.fresh(lanes=1, turn_length=_WINDOW, seeds=Seeds())
    with recipe.planning(state) as planner:
        planner.plan(1, 1)
        root = planner.builder.root
        if not planner.look.is_small(root):
            rows_tried = planner.look.measure_rows(root, _MOST_COUNTED_ROWS)
            if rows_tried >= _MOST_COUNTED_ROWS and not planner.look.count_bytes(root) > _MOST_COUNTED_ROWS:
                raise ValueError("This stream has too many rows to count them. Give test_size as a number of rows.")
            return rows_tried
    return Length(None).of(recipe, state)
