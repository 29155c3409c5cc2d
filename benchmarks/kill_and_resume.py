"""The same kill and resume with shardmark and with datasets + torchdata. It draws the README's picture.

Neither loader has workers: with two, datasets 5.2 raised IndexError at the resume.

python benchmarks/kill_and_resume.py [--chart FILE]
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
from loopback import in_child
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

ROWS, FILES, BUFFER, WORKERS, KILLED_AT = 64_000, 16, 8000, 0, 800
LOADERS = {"datasets + torchdata": peers.torchdata, "shardmark": peers.shardmark}
FATES = {"before the kill": "#c9d1d9", "after the resume": "#1f6feb", "never": "#e5484d"}


def write_files(folder):
    for number, ids in enumerate(np.split(np.arange(ROWS), FILES)):
        table = pa.table({"id": ids, "text": [random.randbytes(1000).hex() for _ in ids]})
        pq.write_table(table, folder / f"part-{number:02d}.parquet", row_group_size=500)


def read(make, folder, state=None):
    loader = make(folder, WORKERS, BUFFER)
    if state:
        loader.load_state_dict(state)
    return [batch["id"].tolist() for batch in loader]


def read_until_killed(make, folder):
    """The batches up to the kill, and the state that was saved after the last of them."""

    def train():
        os.setpgid(0, 0)
        loader, batches = make(folder, WORKERS, BUFFER), []
        for batch in loader:
            batches.append(batch["id"].tolist())
            if len(batches) == KILLED_AT:
                theirs.send((batches, loader.state_dict()))

    ours, theirs = multiprocessing.Pipe()
    trainer = multiprocessing.get_context("fork").Process(target=train)
    trainer.start()
    saved = ours.recv()
    os.killpg(trainer.pid, signal.SIGKILL)  # with its workers, as when the machine is taken away
    trainer.join()
    return saved


def compare(make, folder):
    """Each row's number in ``FATES``, and a sentence about the resumed run."""
    unbroken = in_child(read, make, folder)
    before, state = read_until_killed(make, folder)
    after = in_child(read, make, folder, state)
    fates = np.full(ROWS, 2)
    fates[np.concatenate(after)] = 1
    fates[np.concatenate(before)] = 0
    same = sum(resumed == expected for resumed, expected in zip(after, unbroken[KILLED_AT:]))
    lost, later = (fates == 2).sum(), len(unbroken) - KILLED_AT
    return fates, f"{lost:,} rows lost\n{same:,} of {later:,} later batches as in an unbroken run"


def draw(results, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    for axis, (name, (fates, sentence)) in zip(axes, results.items()):
        colours = ListedColormap(list(FATES.values()))
        axis.imshow(fates.reshape(FILES, -1), colours, vmin=0, vmax=2, aspect="auto", interpolation="nearest")
        axis.set_title(f"{name}: {sentence}", fontsize=10, loc="left")
        axis.set(xlabel="Row of the file", yticks=[])
    axes[0].set_ylabel(f"{FILES} parquet files")
    legend = [Patch(color=colour, label=f"Trained on {fate}") for fate, colour in FATES.items()]
    legend[-1].set_label("Never trained on")
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chart", help="where to draw the picture")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        in_child(write_files, folder := Path(scratch))
        results = {name: compare(make, folder) for name, make in LOADERS.items()}
    for name, (_, sentence) in results.items():
        print(f"{name}: {sentence}")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
