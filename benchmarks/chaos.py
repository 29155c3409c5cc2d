"""Kill trainers and workers at random, change the topology, fault a tenth of the requests, and check every sample.

There are 11 lanes with runs of 4, so no world size above 1 divides them, and most batch sizes cut the runs.

python benchmarks/chaos.py [--kills 200] [--seed 0]
"""

import argparse
import gzip
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from loopback import Loopback

SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)
HUB = Loopback(FOLDER)
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or each rank that outlives the store prints a stack

import psutil  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from datasets import concatenate_datasets, load_dataset  # noqa: E402

from shardmark import StatefulDataLoader, StatefulIterableDataset  # noqa: E402


def write(name, sizes, first):
    (FOLDER / "org" / name).mkdir(parents=True)
    for number, size in enumerate(sizes):
        rows = [{"id": i, "text": f"{i} " * 30} for i in range(first, first + size)]
        first += size
        path = FOLDER / "org" / name / f"part-{number}.{name}"
        if name == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=60)
        else:
            path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return load_dataset(f"org/{name}", split="train", streaming=True)


def make_loader(stream, batch_size, workers=0):
    def tokens(row):
        return {"input_ids": [row["id"], *torch.randint(1, 99, (row["id"] % 9,)).tolist()]}

    def collate(samples):
        return [sample["input_ids"].tolist() for sample in samples], [sample["ballast"] for sample in samples]

    def ballast(row):  # so that a worker cannot buffer the rest of the epoch before it is killed
        return {"ballast": bytes(100_000 * bool(workers))}

    data = StatefulIterableDataset(stream, lanes=11).shuffle(0, 40).filter(lambda row: row["id"] % 5)
    data = data.map(tokens).pack(12, eos_token_id=0).map(ballast)
    return StatefulDataLoader(data, batch_size, num_workers=workers, collate_fn=collate)


def rank_main(stream, state, leg, rank, pipe):
    """Report each step to the parent. Rank ``saver`` adds its state, as a checkpoint."""
    warnings.simplefilter("ignore")
    logging.disable()
    os.setpgid(0, 0)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{leg['port']}", rank=rank, world_size=leg["ranks"])
    loader = make_loader(stream, leg["batch_size"], leg["workers"])
    loader.load_state_dict(json.loads(state))
    try:
        while True:
            for samples, _ in loader:
                gathered = [None] * leg["ranks"]
                dist.all_gather_object(gathered, samples)
                if rank == leg["saver"]:
                    step = [sample for part in gathered for sample in part]
                    pipe.send((step[: len(step) - loader.padding], json.dumps(loader.state_dict())))
                    pipe.recv()
    except RuntimeError as error:  # expected once another rank is killed; the parent has stopped listening by then
        pipe.send(repr(error))


def run_leg(stream, state, chance, check, counts):
    """Run until a trainer is killed, and return the last checkpoint."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        leg = {"port": probe.getsockname()[1], "ranks": chance.randint(1, 5), "workers": chance.randint(0, 2)}
    leg |= {"batch_size": chance.choice([2, 3, 4, 4, 5, 7, 8]), "saver": chance.randrange(leg["ranks"])}
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(leg["ranks"])]
    ranks = [context.Process(target=rank_main, args=(stream, state, leg, r, p[1])) for r, p in enumerate(pipes)]
    for process in ranks:
        process.start()
    try:
        for _ in range(chance.randint(1, 40)):
            [pipe, *_] = wait([pipe for pipe, _ in pipes], 120) or [None]
            if not isinstance(message := pipe.recv() if pipe else "the ranks hang", tuple):
                raise SystemExit(f"{leg}: {message}")
            check(*message)
            state = message[1] if chance.random() < 0.4 else state
            workers = [worker for process in ranks for worker in psutil.Process(process.pid).children()]
            if workers and chance.random() < 0.08:
                with suppress(psutil.NoSuchProcess):  # its epoch has just ended
                    chance.choice(workers).kill()
                    counts["workers"] += 1
            pipe.send(None)
        chance.choice(ranks).kill()
        counts["trainers"] += 1
    finally:
        for process in ranks:
            try:
                os.killpg(process.pid, signal.SIGKILL)
            except ProcessLookupError:
                process.kill()
            process.join()
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    stream = concatenate_datasets([write("parquet", [1500, 200, 700], 1), write("jsonl.gz", [600, 300], 5001)])
    clean, epochs, reached, counts = make_loader(stream, 4), [], Counter(), Counter()
    state = json.dumps(clean.state_dict())

    def check(samples, after):
        """A step must hold the samples that the clean run has just in front of the position after it."""
        nonlocal at
        after = json.loads(after)
        epoch, stop = after["epoch"], after["position"]
        while len(epochs) <= epoch:
            epochs.append([sample for batch, _ in clean for sample in batch])
        follows = at == (epoch, stop - len(samples)) or (
            stop == len(samples) and at == (epoch - 1, len(epochs[epoch - 1]))
        )
        if not follows or sorted(samples) != sorted(epochs[epoch][stop - len(samples) : stop]):
            raise SystemExit(f"The step that ends at sample {stop} of epoch {epoch} is wrong; the last ended at {at}.")
        at, reached[epoch] = (epoch, stop), max(reached[epoch], stop)

    epochs.extend([sample for batch, _ in clean for sample in batch] for _ in range(2 + args.kills // 10))
    HUB.set(faults=["cut", "drop", 429, 500, 503], rate=0.1)
    chance = random.Random(args.seed)
    while counts.total() < args.kills:
        at = json.loads(state)["epoch"], json.loads(state)["position"]
        state = run_leg(stream, state, chance, check, counts)
        print(f"{counts.total()} kills", end="\r", file=sys.stderr)
    served = HUB.set()
    print(
        f"{counts['trainers']} trainers and {counts['workers']} workers killed, {served['faults']} faults in "
        f"{served['requests']['file']} requests. {reached.total()} samples in {len(reached)} epochs: "
        "none lost, repeated or out of order."
    )


if __name__ == "__main__":
    main()
