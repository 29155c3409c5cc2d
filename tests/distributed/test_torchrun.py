"""The real torchrun, whose store outlives the processes that it restarts."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from support import free_port, ids, recipe, write

from shardmark import StatefulDataLoader

TRAIN = """
import json, os, pathlib, signal, sys, time, datasets, torch, torch.distributed as dist, shardmark
folder, event = pathlib.Path(sys.argv[1]), sys.argv[2]
store, rank, size = next(dist.rendezvous("env://"))
attempt = f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']} of {size}"
if rank == 0:  # gloo itself may dial the last attempt's addresses, so its keys go. Ours stay.
    keys = [key for key in store.list_keys() if "default_pg" in key]
    assert any("shardmark" in key for key in keys) == (folder / "saved").exists()
    [store.delete_key(key.removeprefix("/")) for key in keys if "shardmark" not in key]
    store.set(attempt, "")
store.wait([attempt])
dist.init_process_group("gloo")

stream = datasets.load_dataset("parquet", data_dir=folder / "data", split="train", streaming=True)
loader = shardmark.StatefulDataLoader(shardmark.StatefulIterableDataset(stream, lanes=5).shuffle(), 4, timeout=40)
saved = json.loads((folder / "saved").read_text()) if (folder / "saved").exists() else {"steps": [], "sizes": []}
if saved["steps"]:
    loader.load_state_dict(saved["state"])
is_first = not saved["steps"]
saved["sizes"].append(size)
saved.setdefault("seed", torch.initial_seed())  # it is another in each process, and the first rank's first one counts
for batch in loader:
    dist.all_gather_object(batches := [None] * size, batch["id"].tolist())
    samples = sum(batches, [])
    saved["steps"].append(samples[: len(samples) - loader.padding])
    if rank == 0 and len(saved["steps"]) % 10 == 0:
        (folder / "saved").write_text(json.dumps(saved | {"state": loader.state_dict()}))
    if is_first and len(saved["steps"]) == 35 and rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL) if event == "kill" else time.sleep(100)
if rank == 0:
    (folder / "done").write_text(json.dumps(saved))
dist.barrier()
"""


@pytest.mark.parametrize(("event", "sizes"), [("kill", [2, 2]), ("leave", [3, 2])])
def test_a_job_finishes_exactly_after_a_rank_dies_or_a_node_leaves(tmp_path, event, sizes):
    folder = write(tmp_path / "data", [900, 35, 400])
    (tmp_path / "train.py").write_text(TRAIN)
    launch = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=2", "--local-addr=127.0.0.1"]
    if event == "kill":
        launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    else:
        launch += ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
        launch += ["--rdzv-id=job"]

    with ExitStack() as stack, (tmp_path / "log").open("w") as log:

        def start_node(ranks, is_host):
            rendezvous = f"--rdzv-conf=is_host={is_host},last_call_timeout=12,keep_alive_interval=1"
            command = [*launch, rendezvous, f"--nproc-per-node={ranks}", tmp_path / "train.py", tmp_path, event]
            node = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(node.terminate)
            return node

        first = start_node(2, is_host=True)
        if event == "leave":
            second = start_node(1, is_host=False)
            while not (tmp_path / "saved").exists() and first.poll() is None:
                time.sleep(0.1)
            second.terminate()
        assert first.wait(120) == 0, (tmp_path / "log").read_text()[-3000:]

    done = json.loads((tmp_path / "done").read_text())
    assert done["sizes"] == sizes
    sequence = ids(StatefulDataLoader(recipe(folder, lanes=5).shuffle(), 4, seed=done["seed"]))
    for step in done["steps"]:
        assert sorted(step) == sorted(sequence[: len(step)])
        sequence = sequence[len(step) :]
    assert sequence == []
