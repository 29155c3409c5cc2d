"""Pinning happens in a thread, and changes neither batches nor state. Without a GPU, torch's call is replaced."""

import threading

import pytest
import torch
from support import ids, recipe, resumed, saved, write

from shardmark import DataError, StatefulDataLoader
from shardmark.loader import pinning
from shardmark.testing import assert_resumes


@pytest.fixture
def threads(monkeypatch):
    """The names of those that pin."""
    names, pin = set(), pinning.pin_memory if torch.cuda.is_available() else dict
    if not torch.cuda.is_available():
        monkeypatch.setattr(pinning, "device_setter", lambda: lambda: None)
    monkeypatch.setattr(pinning, "pin_memory", lambda batch: names.add(threading.current_thread().name) or pin(batch))
    return names


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_off_the_training_thread(tmp_path, threads, workers):
    write(tmp_path, [70, 3, 28])

    def make(pin_memory=True):
        return StatefulDataLoader(recipe(tmp_path).shuffle(0, 9), 4, num_workers=workers, pin_memory=pin_memory)

    assert ids(make()) == ids(make(False))
    assert_resumes(make, cuts=[1, 12, 25, 26])
    assert threads == {"shardmark-pin_0"}
    assert next(iter(make()))["id"].is_pinned() == torch.cuda.is_available()


def test_an_error_comes_after_the_batches_before_it(tmp_path, threads):
    write(tmp_path, [100])

    def loader(bad):
        data = recipe(tmp_path, lanes=1).map(lambda row: {"id": row["id"] // (row["id"] != bad)})
        return StatefulDataLoader(data, 32, pin_memory=True)

    failing, got = loader(70), []
    with pytest.raises(DataError, match="row 70"):
        for batch in failing:
            got += batch["id"].tolist()
    assert got == list(range(64))
    assert ids(resumed(loader(-1), saved(failing))) == list(range(64, 100))
