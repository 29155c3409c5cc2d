"""Workers that die, functions that fail, and programs that stop."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch
from support import ids, noise, recipe, resumed, saved, take, write
from torch_datasets import Augmented, Counting

from shardmark import DataError, StatefulDataLoader
from shardmark.formats import lines


def workers(loader):
    return [each.process.pid for each in loader._loop.workers.running.values()]


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "map-style", "foreign"])
@pytest.mark.filterwarnings("ignore:shardmark. The iterable")
def test_killed_workers_are_replaced_and_the_batches_stay(tmp_path, kind):
    def heavy(rows):  # so that little is buffered
        return [(row["id"], row["noise"]) for row in rows], bytes(400_000)

    data = {"map-style": Augmented(600), "foreign": Counting(600, "worker", "global")}.get(kind)
    data = data or recipe(write(tmp_path, [400, 200], kind)).shuffle(0, 30).map(noise)
    loader, got = StatefulDataLoader(data, 4, num_workers=2, collate_fn=heavy), []
    with pytest.warns(UserWarning, match="died.*-9"):
        for step, batch in enumerate(loader):
            got.append(batch[0])
            if step % 30 == 5:
                os.kill(workers(loader)[step // 30 % 2], signal.SIGKILL)
    assert loader.stats()["worker_restarts"] >= 4
    assert got == [batch[0] for batch in loader.set_epoch(0) or loader]


@pytest.mark.filterwarnings("ignore:shardmark")
def test_repeated_death_says_where(tmp_path):
    def poison(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row["id"] == 333 else row

    data = recipe(write(tmp_path, [200, 200]), lanes=2)
    loader, got = StatefulDataLoader(data.map(poison), 4, num_workers=2), []
    with pytest.raises(DataError, match=r"part-001\.parquet, row 133: worker 1 died 3 times"):
        for batch in loader:
            got += batch["id"].tolist()
    assert got + ids(resumed(StatefulDataLoader(data.map(dict), 4), saved(loader))) == ids(StatefulDataLoader(data, 4))


@pytest.mark.parametrize("count", [0, 2])
def test_a_failing_function_names_the_file_and_row(tmp_path, count):
    data = (
        recipe(write(tmp_path, [50, 50], "jsonl"), on_error="skip").shuffle().filter(lambda row: 1 / (row["id"] - 77))
    )
    with pytest.raises(DataError, match=r"part-001\.jsonl, row 27: .*ZeroDivisionError") as failure:
        take(StatefulDataLoader(data, 4, num_workers=count))
    assert "1 / (row" in str(failure.getrepr()) + str(failure.value.__cause__)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("how", ["break", "exception", "interrupt", "end"])
def test_stopping_leaves_nothing_behind(tmp_path, how, count):
    def census():
        me = psutil.Process()
        ours = [thread for thread in threading.enumerate() if "shardmark" in thread.name]
        return {child.pid for child in me.children()}, ours, me.num_fds()

    loader = StatefulDataLoader(recipe(write(tmp_path, [900] * 3)).shuffle(), 4, num_workers=count)
    gc.collect()
    before = census()
    with suppress(KeyError, KeyboardInterrupt):
        for _ in loader:
            if how == "break":
                break
            if how != "end":
                raise KeyError if how == "exception" else KeyboardInterrupt
    after = census()
    assert after[:2] == before[:2]
    assert after[2] <= before[2]


PROGRAM = """
import gc, os, sys, time, datasets, shardmark
datasets.config.USE_PARQUET_EXPORT = False
stream = datasets.load_dataset(sys.argv[1], split="train", streaming=True).shuffle(seed=0)
"""


def test_reading_one_row_and_exiting_twenty_times(hub, repo):
    write(hub.root / repo, [3000] * 4, group=1000)
    program = f"""{PROGRAM}
gc.freeze()
for attempt in range(20):
    if not os.fork():  # each is a whole program from here on, with a normal exit
        loader = shardmark.StatefulDataLoader(stream, num_workers=attempt % 2 * 2)
        loader.peek()
        batches = iter(loader)
        next(batches)
        sys.exit(0)
    assert os.wait()[1] == 0
"""
    done = subprocess.run([sys.executable, "-c", program, repo], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("count", "stop"), [(0, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGKILL)])
def test_a_program_stops_at_once_during_a_stall(hub, repo, count, stop):
    write(hub.root / repo, [3000] * 4, group=200)
    program = f"""{PROGRAM}
loader = shardmark.StatefulDataLoader(stream, num_workers={count})
loader.peek()
print(flush=True)
input()
list(loader)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, repo], **pipes) as process:
        process.stdout.readline()
        hub.script, hub.stall_seconds = ["stall"] * 999, 60
        process.stdin.write(b"\n"), process.stdin.flush()
        while hub.injected < 4:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        errors = process.communicate(timeout=20)[1]  # the workers hold these pipes too; a stall lasts 30 s
    assert len(children) >= count
    assert stop == signal.SIGKILL or errors.strip().endswith(b"KeyboardInterrupt")


@pytest.mark.timeout(100)
def test_jobs_and_batches_that_both_exceed_the_pipe_do_not_deadlock():
    texts = Texts(f"{number:040d}" for number in range(1_000_000))
    loader = StatefulDataLoader(texts, 65536, shuffle=True, num_workers=1, prefetch_factor=4)
    assert sorted(text for batch in loader for text in batch) == texts


class Texts(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_fork_while_another_loader_splits_lines_does_not_deadlock(tmp_path, monkeypatch):
    """A thread is held in the middle of finding the lines of a piece while the workers are forked."""
    is_inside, may_leave = threading.Event(), threading.Event()

    def slow(data, split=lines.split_lines):
        if b"other" in data:
            is_inside.set()
            may_leave.wait()
        return split(data)

    monkeypatch.setattr(lines, "split_lines", slow)
    other = recipe(write(tmp_path / "other", [9], "jsonl", make=lambda number: {"id": number, "text": "other"}))
    thread = threading.Thread(target=take, args=(StatefulDataLoader(other),))
    thread.start()
    try:
        assert is_inside.wait(10)
        loader = StatefulDataLoader(recipe(write(tmp_path, [90, 7], "jsonl")), 4, num_workers=2, timeout=10)
        assert sorted(ids(loader)) == list(range(97))
    finally:
        may_leave.set()
        thread.join()


def test_tensors_of_any_type_and_shape_leave_a_worker_as_they_are(tmp_path):
    def tensors(rows):
        table = torch.arange(rows[0]["id"], rows[0]["id"] + 40_000).reshape(-1, 4)  # larger than a frame of pickle
        kinds = (torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64, torch.complex64)
        return [table, table.T, table[::3, 1], table[2, 2], table[:0], *(table[:3].to(kind) for kind in kinds)]

    data = recipe(write(tmp_path, [5, 1, 9]), lanes=1)
    alone, in_a_worker = (list(StatefulDataLoader(data, 3, collate_fn=tensors, num_workers=n)) for n in (0, 1))
    torch.testing.assert_close(in_a_worker, alone, rtol=0, atol=0)
    in_a_worker[0][0] += 1  # it owns its memory
    assert torch.equal(in_a_worker[0][1], alone[0][1])
