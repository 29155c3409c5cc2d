"""One run that is killed three times, and grows from one rank to four. Each time it goes on after some change.

It extends the context, gains two files and leaves one out, and then anneals on a mixture. Its lanes grow with it.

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

PHASES = ["short context", "long context", "other files", "annealing"]
RANKS = [1, 1, 2, 4]
STEPS = 30  # of each phase but the last, which finishes the epoch
FILES = {"web": {"1": 3000, "3": 400, "4": 2100}, "books": {"1": 150}}
LATER_FILES = {"web": {"2": 900, "5": 600}}


def make_loader(folder, phase):
    def documents(name, **options):
        stream = load_dataset(str(folder / name), split="train", streaming=True)
        return StatefulIterableDataset(stream, **options).shuffle(0, 100).tokenize(str.encode)

    # train-5.parquet sorts last, so it need not be named.
    data = documents("web", added="train-2.parquet", exclude="train-3.parquet") if phase >= 2 else documents("web")
    if phase == 3:
        sources = {"web": data, "books": documents("books")}
        data = mix(sources, {"web": 0.7, "books": 0.3}, by="tokens", max_passes={"web": 1, "books": 2})
    data = data.pack(128 if phase == 0 else 512, eos_token_id=0, remainder="pad")
    return StatefulDataLoader(data, batch_size=2, lanes=2 * RANKS[phase], strict=False)


def train(folder, phase):
    dist.init_process_group("gloo")
    is_first, log = dist.get_rank() == 0, {"rows": [], "may repeat": 0}
    with make_loader(folder, phase) as loader:
        if phase:
            report = loader.load_state_dict(json.loads((folder / "state.json").read_text()))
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


def write(folder, files):
    lengths = random.Random(0)
    for name, sizes in files.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, size in sizes.items():
            texts = [f"{name} " * lengths.randint(1, 30) for _ in range(size)]
            pq.write_table(pa.table({"text": texts}), folder / name / f"train-{number}.parquet", row_group_size=100)


def main(folder):
    write(folder, FILES)
    for phase, ranks in enumerate(RANKS):
        if phase == 2:
            write(folder, LATER_FILES)
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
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
