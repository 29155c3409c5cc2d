"""The command."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from support import recipe, take, write
from typer.testing import CliRunner

from shardmark import StatefulDataLoader, mix
from shardmark.cli import app


def command(*args):
    return CliRunner().invoke(app, list(map(str, args)))


def test_inspect_reads_states_and_checkpoints(tmp_path):
    loader = StatefulDataLoader(mix({"\x1b[2Jweb": recipe(write(tmp_path / "data", [99]))}, {"\x1b[2Jweb": 1}), 4)
    take(loader, 7)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()), encoding="utf-8-sig")
    torch.save({"model": torch.ones(1), "loader": loader.state_dict()}, tmp_path / "all.pt")
    for name in ("state.json", "all.pt"):
        report = json.loads(command("inspect", tmp_path / name, "--json").stdout)
        assert (report["step"], report["totals"]["rows"]) == (7, 28)
    text = command("inspect", tmp_path / "state.json").stdout
    assert "samples: 28" in text
    assert "\x1b" not in text


def test_check_reads_a_folder_and_a_hub_dataset(hub, repo):
    folder = write(hub.root / repo, [300, 200], "jsonl.zst")
    for dataset in (folder, repo):
        report = json.loads(command("check", dataset, "--json", "--steps", 10, "--workers", 2).stdout)
        assert (report["rows"], report["exact resumes at steps"]) == (320, [1, 5, 9])
        assert report["sources"]["data"]["read by"] == "decompressing"


def test_mistakes_get_one_line(tmp_path, hub):
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "broken.json").write_text("{")
    mistakes = [("inspect", tmp_path / name) for name in ("", "absent", "other.json", "broken.json")]
    for mistake in [
        *mistakes,
        ("check", tmp_path / "absent"),
        ("check", "org/absent"),
        ("check", write(tmp_path / "e", [0])),
    ]:
        result = command(*mistake)
        assert (result.exit_code, result.stdout, len(result.stderr.strip().splitlines())) == (1, "", 1), mistake
    installed = subprocess.run([Path(sys.executable).with_name("shardmark"), "inspect", tmp_path], capture_output=True)
    assert (installed.returncode, installed.stderr.count(b"\n")) == (1, 1)


def test_inspect_reads_a_distributed_checkpoint_and_runs_nothing_in_it(tmp_path):
    loader = StatefulDataLoader(recipe(write(tmp_path / "data", [40, 3])), 4)
    take(loader, 3)
    dcp.save({"model": torch.nn.Linear(9, 9), "run": {"loader": loader.state_dict()}}, checkpoint_id=tmp_path / "dcp")

    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    index = pickle.loads((tmp_path / "dcp/.metadata").read_bytes())
    index.planner_data = Runs()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(index))
    assert json.loads(CliRunner().invoke(app, ["inspect", str(tmp_path / "dcp"), "--json"]).stdout)["samples"] == 12
    assert not (tmp_path / "ran").exists()
