"""A stage that lives in one new file, here this one, works with all that the engine does."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from datasets import concatenate_datasets
from support import Tally, ids, recipe, saved, stream, take, write

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.checkpoint.cursor import START
from shardmark.checkpoint.plan import Kind
from shardmark.pipeline.stage import Stage, StageCursor
from shardmark.testing import assert_resumes

SOURCE = Path(__file__).parents[2] / "src/shardmark"


class Reverse(Stage):
    start = StageCursor(START)
    kind = Kind.REORDERS

    def __init__(self, parent, size):
        super().__init__(parent, f"reverse({size})")
        self.size = self.most_rows_held = size

    def blocks(self, rows, lane, cursor):
        while block := rows.next(self.size):
            yield block.pick(np.arange(len(block))[::-1]), StageCursor(rows.bookmark())


class Undeclared(Reverse):
    """It says nothing of itself, which may cost time and precision, and never a row."""

    kind = Stage.kind

    def __init__(self, parent, size):
        super().__init__(parent, size)
        self.most_rows_held = None


def then(data, stage, size=10):
    return data._then(stage(data._node, size))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recipe(write(tmp_path_factory.mktemp("data"), [700, 41, 0, 310], group=25))


def test_it_resumes(data):
    assert ids(StatefulDataLoader(then(data, Reverse), 4, lanes=1), 3) == [*range(9, -1, -1), 19, 18]
    assert_resumes(lambda: StatefulDataLoader(then(data.shuffle(0, 30), Reverse), 4), steps=40)


@pytest.mark.parametrize("stage", [Reverse, Undeclared])
@pytest.mark.parametrize(("before", "after", "most"), [(10, 7, 10), (10, None, 10), (None, 10, 0), (10, 10, 0)])
def test_it_changes(data, stage, before, after, most):
    def loader(size):
        return StatefulDataLoader(then(data.shuffle(0, 30), stage, size) if size else data.shuffle(0, 30), 4, lanes=3)

    head = ids(first := loader(before), 50)
    report = (second := loader(after)).load_state_dict(saved(first), strict=False)
    counts = Counter(head + ids(second))
    assert sorted(counts) == list(range(1051))
    assert counts.total() - 1051 <= min(report.max_repeated_rows, 3 * most)
    assert stage is Undeclared or report.max_repeated_rows <= 3 * 2 * most


@pytest.mark.parametrize(("stage", "rows_read"), [(Reverse, 0), (Undeclared, 1051)])
def test_its_length_is_known_without_a_pass_if_it_says_what_it_is(data, stage, rows_read):
    tally = Tally()
    assert len(then(data.map(tally), stage).with_length()) == 1051
    assert tally.read() == rows_read


def test_its_rows_end_together_with_the_others_of_a_shuffled_concatenation(tmp_path):
    long = stream(write(tmp_path / "a", [900, 100], make=lambda i: {"id": i, "text": str(i) * 300}))
    short = stream(write(tmp_path / "b", [3000], first=1000))
    both = StatefulIterableDataset(concatenate_datasets([long, short]), lanes=1)._node
    while len(both.inputs()) == 1:
        both = both.inputs()[""]
    both = both.with_inputs(both.inputs() | {"0": Reverse(both.inputs()["0"], 10)})
    got = np.array(ids(StatefulDataLoader(StatefulIterableDataset(both, lanes=1).shuffle(0, 50), 8)))
    assert sorted(got) == list(range(4000))
    assert max(abs(np.mean(part < 1000) - 0.25) for part in np.array_split(got, 10)) < 0.07


def test_it_is_explained(data):
    loader = StatefulDataLoader(then(data.shuffle(), Reverse), 4)
    take(loader, 1)
    assert "reverse(10)" in loader.explain()


def test_nothing_outside_the_stages_and_the_migration_asks_for_a_stages_class():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    in_stages = {path for path in trees if path.parent.name == "stages"}
    classes = [node for path in in_stages for node in ast.walk(trees[path]) if isinstance(node, ast.ClassDef)]
    stages = {each.name for each in classes if not each.name.endswith("Cursor")} - {"WholeChain"}  # it is no stage
    asked = []
    for path in trees.keys() - in_stages - {SOURCE / "planning/migration.py"}:
        for call in (node for node in ast.walk(trees[path]) if isinstance(node, ast.Call)):
            if getattr(call.func, "id", getattr(call.func, "attr", "")) in ("isinstance", "issubclass", "find"):
                asked += [(path.name, each.id) for each in ast.walk(call) if getattr(each, "id", "") in stages]
    assert {"Shuffle", "Pack", "Mix"} <= stages and asked == []
