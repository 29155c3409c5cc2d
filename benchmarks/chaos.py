"""Kill trainers and workers at random, change the topology, fault a tenth of the requests, and check every sample.

There are 11 lanes with turns of 4, so no world size above 1 divides them, and most batch sizes cut the turns.

With ``--changes``, the lanes and the files also change between kills. No row may be lost, and the repeats must stay
within what the loads have reported.

python benchmarks/chaos.py [--kills 200] [--seed 0] [--changes]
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
from typing import NamedTuple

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

FIRST_ID = 100  # smaller tokens are random
GROWING_SIZES = [600, 300, *[40, 150, 90] * 10]


class Setup(NamedTuple):
    stream: object
    ids: set  # of the rows that pass the filter
    lanes: int = 11


class Step(NamedTuple):
    samples: list
    state: str
    most_repeats: int  # that a change just before it has reported


def write(name, sizes, first):
    """For each number of files from two on, their stream and the ids in them."""
    (FOLDER / "org" / name).mkdir(parents=True)
    names = [f"part-{number:02d}.{name}" for number in range(len(sizes))]
    for number, size in enumerate(sizes):
        start = first + sum(sizes[:number])
        rows = [{"id": i, "text": f"{i} " * 30} for i in range(start, start + size)]
        path = FOLDER / "org" / name / names[number]
        if name == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=60)
        else:
            path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    for count in range(2, len(sizes) + 1):
        stream = load_dataset(f"org/{name}", data_files=names[:count], split="train", streaming=True)
        yield stream, {i for i in range(first, first + sum(sizes[:count])) if i % 5}


def growing_setups():
    """Each has one more file than the one before."""
    *_, (fixed, fixed_ids) = write("parquet", [1500, 200, 700], FIRST_ID)
    growing = write("jsonl.gz", GROWING_SIZES, 5001)
    return [Setup(concatenate_datasets([fixed, stream]), fixed_ids | ids) for stream, ids in growing]


def make_loader(setup, batch_size, workers=0):
    def tokens(row):
        return {"input_ids": [row["id"], *torch.randint(1, 99, (row["id"] % 9,)).tolist()]}

    def collate(samples):
        return [sample["input_ids"].tolist() for sample in samples], [sample["ballast"] for sample in samples]

    def ballast(row):  # so that a worker cannot buffer the rest of the epoch before it is killed
        return {"ballast": bytes(100_000 * bool(workers))}

    data = StatefulIterableDataset(setup.stream, lanes=setup.lanes).shuffle(0, 40).filter(lambda row: row["id"] % 5)
    data = data.map(tokens).pack(12, eos_token_id=0, remainder="pad").map(ballast)
    return StatefulDataLoader(data, batch_size, num_workers=workers, collate_fn=collate)


def rank_main(setup, state, leg, rank, pipe):
    """Report each step to the parent. Rank ``saver`` adds its state, as a checkpoint."""
    warnings.simplefilter("ignore")
    logging.disable()
    os.setpgid(0, 0)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{leg['port']}", rank=rank, world_size=leg["ranks"])
    loader = make_loader(setup, leg["batch_size"], leg["workers"])
    report = loader.load_state_dict(json.loads(state), strict=leg["strict"])
    most_repeats = report.max_repeated_rows if report else 0
    try:
        while True:
            for samples, _ in loader:
                gathered = [None] * leg["ranks"]
                dist.all_gather_object(gathered, samples)
                if rank == leg["saver"]:
                    step = [sample for part in gathered for sample in part]
                    pipe.send(Step(step[: len(step) - loader.padding], json.dumps(loader.state_dict()), most_repeats))
                    most_repeats = 0
                    pipe.recv()
    except RuntimeError as error:  # expected once another rank is killed; the parent has stopped listening by then
        pipe.send(repr(error))


def run_leg(setup, state, chance, checker, counts):
    """Run until a trainer is killed, and return the last checkpoint."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        leg = {"port": probe.getsockname()[1], "ranks": chance.randint(1, 5), "workers": chance.randint(0, 2)}
    leg |= {"batch_size": chance.choice([2, 3, 4, 4, 5, 7, 8]), "saver": chance.randrange(leg["ranks"])}
    leg["strict"] = checker.is_strict
    checker.resume(setup, state)
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(leg["ranks"])]
    ranks = [context.Process(target=rank_main, args=(setup, state, leg, r, p[1])) for r, p in enumerate(pipes)]
    for process in ranks:
        process.start()
    try:
        for _ in range(chance.randint(1, 40)):
            [pipe, *_] = wait([pipe for pipe, _ in pipes], 120) or [None]
            if not isinstance(message := pipe.recv() if pipe else "the ranks hang", Step):
                raise SystemExit(f"{leg}: {message}")
            checker.take(message)
            if chance.random() < 0.4:
                state = message.state
                checker.save()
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


class SameOrder:
    """A step must hold the samples that an unbroken run has just in front of the position after it."""

    is_strict = True

    def __init__(self, setup, epochs):
        unbroken = make_loader(setup, 4)
        self.epochs = [[sample for batch, _ in unbroken for sample in batch] for _ in range(epochs)]
        self.reached = Counter()

    def resume(self, setup, state):
        self.at = json.loads(state)["epoch"], json.loads(state)["position"]

    def take(self, step):
        epoch, stop = json.loads(step.state)["epoch"], json.loads(step.state)["position"]
        start = stop - len(step.samples)
        follows = self.at == (epoch, start) or (start == 0 and self.at == (epoch - 1, len(self.epochs[epoch - 1])))
        if not follows or sorted(step.samples) != sorted(self.epochs[epoch][start:stop]):
            raise SystemExit(f"The step that ends at sample {stop} of epoch {epoch} is wrong, after {self.at}.")
        self.at, self.reached[epoch] = (epoch, stop), max(self.reached[epoch], stop)

    def save(self):
        """Each step has been checked as it came."""

    def __str__(self):
        return f"{self.reached.total()} samples in {len(self.reached)} epochs: none lost, repeated or out of order."


class NoRowLost:
    """Counts the rows of the steps up to each checkpoint. An epoch must have all that its files held at its end."""

    is_strict = False

    def __init__(self):
        self.epoch, self.seen, self.most_repeats, self.totals = 0, Counter(), 0, Counter()

    def resume(self, setup, state):
        self.ids, self.unsaved = setup.ids, []

    def take(self, step):
        self.unsaved.append(step)

    def save(self):
        for step in self.unsaved:
            self.most_repeats += step.most_repeats
            self.totals["changes"] += bool(step.most_repeats)
            if json.loads(step.state)["epoch"] > self.epoch:
                self.end_epoch()
            self.seen.update(token for sample in step.samples for token in sample if token >= FIRST_ID)
        self.unsaved = []

    def end_epoch(self):
        lost, repeats = self.ids - self.seen.keys(), self.seen.total() - len(self.seen)
        if lost or repeats > self.most_repeats:
            raise SystemExit(f"Epoch {self.epoch} lost {len(lost)} rows and repeated {repeats} of {self.most_repeats}.")
        self.totals.update(rows=len(self.seen), repeats=repeats, bound=self.most_repeats)
        self.epoch, self.seen, self.most_repeats = self.epoch + 1, Counter(), 0

    def __str__(self):
        counts = "{changes} changes. None of {rows} rows was lost, and {repeats} came again, of {bound} reported."
        return f"{self.epoch} whole epochs and {counts.format_map(self.totals)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--changes", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    setup, *larger = growing_setups()
    state, counts = json.dumps(make_loader(setup, 4).state_dict()), Counter()
    checker = NoRowLost() if args.changes else SameOrder(setup, 2 + args.kills // 10)
    HUB.set(faults=["cut", "drop", 429, 500, 503], rate=0.1)
    chance = random.Random(args.seed)
    while counts.total() < args.kills:
        if args.changes and chance.random() < 0.25:
            setup = setup._replace(lanes=chance.choice([3, 7, 11, 16]))
        if args.changes and larger and chance.random() < 0.15:
            setup = larger.pop(0)._replace(lanes=setup.lanes)
        state = run_leg(setup, state, chance, checker, counts)
        print(f"{counts.total()} kills", end="\r", file=sys.stderr)
    served = HUB.set()
    print(
        f"{counts['trainers']} trainers and {counts['workers']} workers killed, {served['faults']} faults in "
        f"{served['requests']['file']} requests. {checker}"
    )


if __name__ == "__main__":
    main()
