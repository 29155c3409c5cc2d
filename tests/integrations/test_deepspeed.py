"""transformers must see DeepSpeed when it is first imported, and other tests must not. So these get a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.newest
def test_resumes_under_sequence_parallelism():
    path = os.pathsep.join([f"{sys.prefix}/deepspeed", *sys.path])  # where the Makefile installs it
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("under_deepspeed.py")]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}).returncode == 0
