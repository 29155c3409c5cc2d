"""The examples and the short chaos run, as users start them."""

import json
import multiprocessing
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import prose, write

ROOT = Path(__file__).parent.parent


def run(env, script, *args):
    done = subprocess.run([sys.executable, ROOT / script, *map(str, args)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def run_forked(loaded_gpt2, capfd, monkeypatch):
    """Run a script in a fork of this process, which spares it the frameworks' imports."""

    def start(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        process = multiprocessing.get_context("fork").Process(
            target=runpy.run_path, args=(str(ROOT / script), {}, "__main__")
        )
        process.start()
        process.join()
        output, errors = capfd.readouterr()
        assert process.exitcode == 0, errors[-3000:]
        return output

    return start


def test_pretrain(run_forked):
    told = run_forked("examples/pretrain.py", "--steps", 30)
    assert "Resumed at step 20. All 30 batches and losses are bit-identical" in told
    assert len(told.splitlines()) == 5


@pytest.mark.parametrize("name", ["mixed_tokens", "chats"])
def test_training_on_tokens_and_on_chats(run_forked, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert "Killed at step 13. After 24 steps the weights are bit-identical." in run_forked(f"examples/{name}.py")


def test_elastic(run_forked):
    assert "the unbroken run's 2571 samples" in run_forked("examples/elastic.py")


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "trl", "lightning"])
def test_a_framework_example_goes_on_from_its_checkpoint(run_forked, tmp_path, framework):
    arguments = f"examples/with_{framework}.py", write(tmp_path / "data", [200], make=prose), tmp_path / "output"
    assert "Saved at step 4\n" in run_forked(*arguments)
    assert "Saved at step 8\n" in run_forked(*arguments)


def test_a_short_chaos_run(user_env):
    assert "none lost, repeated or out of order" in run(user_env, "benchmarks/chaos.py", "--kills", 4)


def test_a_run_changes_in_flight(run_forked, tmp_path):
    told = run_forked("examples/change_in_flight.py", tmp_path)
    assert "pack(512" in told and "exclude(1 files" in told and "'books' starts from its beginning" in told
    logs = [json.loads((tmp_path / f"log-{phase}.json").read_text()) for phase in range(4)]
    seen = set()
    for phase, log in enumerate(logs):
        rows = {("/".join(Path(file).parts[-2:]), row) for file, row in log["rows"]}
        assert len(rows & seen) <= sum(each["may repeat"] for each in logs[: phase + 1])
        assert len(rows & seen) <= 4 * (100 + 2 * 64)  # for each old lane a window, and the documents being packed
        assert phase < 2 or not any(file == "web/train-3.parquet" for file, _ in rows)
        seen |= rows
    assert "the lanes were 4 and are 8" in told and "has 2 more files" in told
    sizes = {"web/train-1": 3000, "web/train-2": 900, "web/train-4": 2100, "web/train-5": 600, "books/train-1": 150}
    assert {(f"{file}.parquet", row) for file, size in sizes.items() for row in range(size)} <= seen


@pytest.mark.parametrize("kind", ["images", pytest.param("audio", marks=pytest.mark.ffmpeg)])
def test_media(run_forked, kind):
    assert "After 280 samples the weights are bit-identical" in run_forked("examples/media.py", kind)
