"""DDP under torchrun: killed on two processes, restarted on three, and given the unbroken run's samples.

python examples/elastic.py
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from datasets import load_dataset

from shardmark import StatefulDataLoader, StatefulIterableDataset


def make_loader(folder):
    stream = load_dataset(str(folder / "data"), split="train", streaming=True)
    data = StatefulIterableDataset(stream, lanes=12)  # 1, 2, 3, 4, 6 and 12 ranks each read the data once
    return StatefulDataLoader(data.shuffle(seed=0, buffer_size=50).filter(lambda row: row["id"] % 7), batch_size=8)


def train(folder, die_at):
    dist.init_process_group("gloo")
    loader, model = make_loader(folder), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
    if (folder / "checkpoint.pt").exists():
        checkpoint = torch.load(folder / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])  # rank 0's state, on every rank
        log = checkpoint["log"]

    for batch in loader:
        x = batch["id"][:, None] / 3000
        torch.nn.functional.mse_loss(model(x), 2 * x).backward()
        optimizer.step()
        optimizer.zero_grad()
        parts = [torch.empty_like(batch["id"]) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, batch["id"])
        samples = torch.cat(parts).tolist()
        log.append(samples[: len(samples) - loader.padding])
        if dist.get_rank() == 0 and len(log) % 25 == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "log": log}, folder / "draft.pt")
            (folder / "draft.pt").replace(folder / "checkpoint.pt")
        if dist.get_rank() == 1 and len(log) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 0:
        (folder / "log.json").write_text(json.dumps(log))
    dist.destroy_process_group()


def torchrun(folder, processes, die_at):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run([*launcher, *local, __file__, folder, str(die_at)], capture_output=True, text=True)


def main(folder):
    (folder / "data").mkdir()
    for number, ids in enumerate([range(2400), range(2400, 3000)]):
        pq.write_table(pa.table({"id": ids}), folder / "data" / f"train-{number}.parquet", row_group_size=50)
    first = torchrun(folder, 2, die_at=60)
    if "SIGKILL" not in first.stderr:
        raise SystemExit(first.stderr)
    print("Two processes: rank 1 was killed at step 60, ten steps after the last checkpoint.")
    if (second := torchrun(folder, 3, die_at=0)).returncode:
        raise SystemExit(second.stderr)

    unbroken = (number for batch in make_loader(folder) for number in batch["id"].tolist())
    log = json.loads((folder / "log.json").read_text())
    if any(sorted(step) != sorted(next(unbroken) for _ in step) for step in log) or list(unbroken):
        raise SystemExit("The samples differ from the unbroken run's.")
    print(f"Three processes finished. Their steps hold the unbroken run's {sum(map(len, log))} samples, in order.")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
