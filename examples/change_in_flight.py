"""One run on two ranks that is killed three times, and each time goes on under another recipe.

It extends the context, leaves out a file, and then anneals on a mixture, without seeing its data again from the top.

python examples/change_in_flight.py [FOLDER]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
from datasets import load_dataset
from tqdm import tqdm

from shardmark import StatefulDataLoader, StatefulIterableDataset, mix

PHASES = ["short context", "long context", "without a file", "annealing"]
STEPS = 60  # of each phase but the last, which finishes the epoch
FILES = {"web": [3000, 400, 2100, 900], "books": [150]}


def make_loader(folder, phase):
    def documents(name, exclude=()):
        stream = load_dataset(str(folder / name), split="train", streaming=True)
        return StatefulIterableDataset(stream, lanes=4, exclude=exclude).shuffle(0, 100).tokenize(str.encode)

    data = documents("web", exclude=["train-1.parquet"] if phase >= 2 else ())
    if phase == 3:
        sources = {"web": data, "books": documents("books")}
        data = mix(sources, {"web": 0.7, "books": 0.3}, by="tokens", max_passes={"web": 1, "books": 2})
    return StatefulDataLoader(data.pack(128 if phase == 0 else 512, eos_token_id=0, remainder="pad"), batch_size=2)


def train(folder, phase):
    dist.init_process_group("gloo")
    is_first, log = dist.get_rank() == 0, {"rows": [], "may repeat": 0}
    with make_loader(folder, phase) as loader:
        if phase:
            report = loader.load_state_dict(json.loads((folder / "state.json").read_text()), strict=False)
            log["may repeat"] = report.max_repeated_rows
            if is_first:
                print(f"{PHASES[phase]}: {report}", flush=True)
        layout = "{desc} {percentage:3.0f}% |{bar}| {remaining} left"
        bar = tqdm(
            desc=PHASES[phase], total=1, initial=loader.stats()["progress"], bar_format=layout, disable=not is_first
        )
        for step, _batch in enumerate(loader, 1):
            bar.update(loader.stats()["progress"] - bar.n)
            origins = [None] * dist.get_world_size()
            dist.all_gather_object(origins, loader.provenance())
            log["rows"] += [(file, row) for batch in origins for sample in batch for _, file, row in sample]
            if step == STEPS and phase < 3:
                break
        if is_first:
            (folder / "state.json").write_text(json.dumps(loader.state_dict()))
            (folder / f"log-{phase}.json").write_text(json.dumps(log))
        dist.barrier()
        if phase < 3:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def main(folder):
    lengths = random.Random(0)
    for name, sizes in FILES.items():
        (folder / name).mkdir(parents=True)
        for number, size in enumerate(sizes):
            texts = [f"{name} " * lengths.randint(1, 30) for _ in range(size)]
            pq.write_table(pa.table({"text": texts}), folder / name / f"train-{number}.parquet", row_group_size=100)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    for phase in range(len(PHASES)):
        done = subprocess.run([*launcher, __file__, folder, str(phase)], stderr=subprocess.PIPE, text=True)
        if not (folder / f"log-{phase}.json").exists():
            raise SystemExit(done.stderr)
        bar = [line for line in done.stderr.splitlines() if line.startswith(PHASES[phase])][-1]
        print(bar.partition(" left")[0], "left", flush=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), int(sys.argv[2]))
    elif len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
