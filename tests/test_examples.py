"""The examples and the short chaos run, as users start them."""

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


def test_pretrain(user_env):
    assert "Resumed at step 20. All 30 batches and losses are bit-identical" in run(
        user_env, "examples/pretrain.py", "--steps", 30
    )


def test_elastic(user_env):
    assert "the unbroken run's 2571 samples" in run(user_env, "examples/elastic.py")


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "trl", "lightning"])
def test_a_framework_example_goes_on_from_its_checkpoint(user_env, tmp_path, framework):
    arguments = f"examples/with_{framework}.py", write(tmp_path / "data", [200], make=prose), tmp_path / "output"
    assert "Saved at step 4\n" in run(user_env, *arguments)
    assert "Saved at step 8\n" in run(user_env, *arguments)


def test_a_short_chaos_run(user_env):
    assert "none lost, repeated or out of order" in run(user_env, "benchmarks/chaos.py", "--kills", 12)
