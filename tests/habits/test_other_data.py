"""A strict resume notices other data, and a state can be saved at any moment."""

import os
import random
import shutil
import signal
import sys
import threading

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from datasets import Dataset
from support import Tally, ids, recipe, resumed, row, save, saved, stream, take, write
from torch.utils import data as torch_data
from torch_datasets import Augmented, Stateful

from shardmark import StatefulDataLoader, StateMismatchError

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def reshuffle(path, keep=0):
    """At the same size, and but for so many lines at each end."""
    lines = path.read_bytes().splitlines(keepends=True)
    inner = lines[keep : len(lines) - keep]
    path.write_bytes(b"".join([*lines[:keep], *inner[::-1], *lines[len(lines) - keep :]]))


@pytest.mark.parametrize(
    ("sizes", "file", "keep"), [([2000], 0, 0), ([90_000, 5], 0, 40_000), ([3] * 256, 101, 0), ([3] * 600, 101, 0)]
)
def test_a_local_file_that_is_rewritten_at_its_size_is_noticed_and_a_copy_is_not(tmp_path, sizes, file, keep):
    loader = StatefulDataLoader(recipe(write(tmp_path / "a", sizes, "jsonl")), 4)
    take(batches := iter(loader), 5)
    state, expected = saved(loader), take(batches, 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    if len(sizes) <= 256:
        os.utime(tmp_path / "a" / "part-000.jsonl")
    for folder in "ab":
        assert take(resumed(StatefulDataLoader(recipe(tmp_path / folder), 4), state), 1) == expected
    reshuffle(tmp_path / "a" / f"part-{file:03d}.jsonl", keep)
    with pytest.raises(StateMismatchError, match=r"contents were|have been written to"):
        resumed(StatefulDataLoader(recipe(tmp_path / "a"), 4), state)


class Files(torch_data.Dataset):
    def __init__(self, names, folder="/data"):
        self.paths, self.cache, self.calls = [f"{folder}/{name}.jpg" for name in names], [None] * len(names), Tally()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.cache[index] = self.calls(index)
        return index


def permuted(seed):
    return random.Random(seed).sample(range(2000), 2000)


ORDERED = {
    "Dataset": lambda seed: Dataset.from_dict({"id": range(2000)}).shuffle(seed),
    "random_split": lambda seed: torch_data.random_split(
        Augmented(2100), [2000, 100], torch.Generator().manual_seed(seed)
    )[0],
    "list": permuted,
    "array": lambda seed: np.array(permuted(seed)).reshape(-1, 1).repeat(300, 1),
    "tensors": lambda seed: torch_data.TensorDataset(torch.zeros(2000), torch.tensor(permuted(seed))),
    "concatenation": lambda seed: torch_data.ConcatDataset([Files(range(5)), Files(permuted(seed))]),
    "files": lambda seed: Files(permuted(seed), f"/mnt/{random.random()}"),
}


@pytest.mark.parametrize("name", ORDERED)
def test_map_style_data_in_another_order_is_noticed(name):
    def make(seed):
        return StatefulDataLoader(ORDERED[name](seed), 250, True)

    loader = make(1)
    for epoch in range(2):  # in the second, the cache is full
        batches = iter(loader)
        take(batches, 2)
        state, rest = saved(loader), take(batches)
        assert take(resumed(make(1), state)) == rest
        with pytest.raises(StateMismatchError, match="another order"):
            resumed(make(2), state)
        assert make(2).load_state_dict(state, strict=False).changes == ("the items are others",)
        assert resumed(make(2), saved(loader)).epoch == epoch + 1


def test_noticing_loads_no_item():
    take(loader := StatefulDataLoader(Files(range(100)), 10), 9)
    take(resumed(StatefulDataLoader(data := Files(range(100)), 10), saved(loader)))
    assert data.calls.read() == 10


@pytest.mark.parametrize("form", [lambda ids: [("id", "in", ids)], lambda ids: pc.field("id").isin(ids)])
def test_any_change_of_filters_is_noticed(tmp_path, form):
    save(tmp_path / "a.parquet", [row(number) for number in range(400)], 50)

    def make(filters):
        return StatefulDataLoader(stream(tmp_path, filters=filters), 8)

    chosen = list(range(0, 200, 2))
    head = ids(loader := make(form(chosen)), 3)
    assert head + ids(resumed(make(form([*chosen[:40], *chosen[59:39:-1], *chosen[60:]])), saved(loader))) == chosen
    with pytest.raises(StateMismatchError, match="filters"):
        resumed(make(form([*chosen[:50], 399, *chosen[51:]])), saved(loader))
    ids(loader := make([("id", ">", 5), ("id", "<", 300)]), 3)
    with pytest.raises(StateMismatchError, match="filters"):
        resumed(make([("id", "<", 5), ("id", ">", 300)]), saved(loader))


@pytest.mark.parametrize("asker", ["thread", "signal handler"])
@pytest.mark.parametrize("kind", ["stream", "iterable"])
def test_a_state_from_any_moment_resumes(tmp_path, asker, kind):
    data = recipe(write(tmp_path, [700, 90, 410]), lanes=64).shuffle(0, 5)

    def make():
        return StatefulDataLoader(data if kind == "stream" else Stateful(1200, dict), 2)

    loader, states = make(), {}

    def ask(*_):
        state = saved(loader)
        states[state["detail"]] = state

    def in_a_thread():
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()

    def at_each_line(frame, event, argument):
        """Timing would rarely hit the few lines that count a step. So these are all stopped at, in some steps."""
        if event == "line" and len(whole) % 150 == 149:
            in_a_thread() if asker == "thread" else signal.raise_signal(signal.SIGUSR1)
        is_bookkeeping = frame.f_code.co_filename.endswith(("progress.py", "loop.py", "torch_datasets.py"))
        return at_each_line if is_bookkeeping else None

    whole, handler = [], signal.signal(signal.SIGUSR1, ask)
    sys.settrace(at_each_line)
    try:
        for batch in loader:
            whole += take([batch])
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, handler)
    assert len(states) >= 8
    for state in states.values():
        second = resumed(make(), state)
        step = second.stats()["step"]
        assert state["position"] == 2 * step
        assert take(second, 70) == whole[step : step + 70]
