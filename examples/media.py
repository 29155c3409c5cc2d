"""A classifier of images or of sounds that is killed in mid-epoch, and ends with the weights of an unbroken run.

python examples/media.py images   # WebDataset shards
python examples/media.py audio    # an audio folder; it needs torchcodec and FFmpeg
"""

import io
import multiprocessing
import os
import random
import signal
import sys
import tarfile
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from datasets import load_dataset
from PIL import Image

from shardmark import StatefulDataLoader, StatefulIterableDataset

FEATURES = 64


def write_images(folder):
    noise = np.random.default_rng(0)
    for shard, size in enumerate([170, 20, 90]):
        with tarfile.open(folder / f"train-{shard}.tar", "w") as archive:
            for number in range(size):
                Image.fromarray(noise.integers(0, 120 * (1 + number % 2), (12, 12), np.uint8)).save(
                    png := io.BytesIO(), "PNG"
                )
                for suffix, data in (("png", png.getvalue()), ("cls", str(number % 2).encode())):
                    member = tarfile.TarInfo(f"{shard}-{number}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def write_audio(folder):
    for number in range(280):
        label = ("low", "high")[number % 3 == 0]
        (folder / label).mkdir(exist_ok=True)
        tone = 9000 * np.sin(np.arange(400 + number) * (0.1 if label == "low" else 0.9))
        with wave.open(str(folder / label / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(tone.astype("<i2").tobytes())


def crop_image(row):
    left, top = random.randrange(4), random.randrange(4)
    pixels = np.asarray(row["png"].crop((left, top, left + 8, top + 8)), np.float32)
    return {"x": pixels.ravel() / 255, "y": row["cls"]}


def crop_sound(row):
    start = random.randrange(200)
    return {
        "x": np.abs(np.fft.fft(row["audio"]["array"][start : start + FEATURES])).astype(np.float32),
        "y": row["label"],
    }


KINDS = {"images": ("webdataset", write_images, crop_image), "audio": ("audiofolder", write_audio, crop_sound)}


def train(kind, folder, checkpoint, die_at=None):
    builder, _, crop = KINDS[kind]
    stream = load_dataset(builder, data_dir=str(folder), split="train", streaming=True)
    data = StatefulIterableDataset(stream).shuffle(0, 20).map(crop, on_error="skip").select_columns(["x", "y"])
    loader = StatefulDataLoader(data, batch_size=8, num_workers=2)
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    for batch in loader:
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        step = loader.stats()["step"]
        if step % 5 == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)


def main(kind, folder):
    (folder / "data").mkdir()
    KINDS[kind][1](folder / "data")
    for name, die_at in (("unbroken.pt", None), ("killed.pt", 23), ("killed.pt", None)):
        run = multiprocessing.get_context("fork").Process(
            target=train, args=(kind, folder / "data", folder / name, die_at)
        )
        run.start()
        run.join()
        if run.exitcode != (-signal.SIGKILL if die_at else 0):
            raise SystemExit(f"The run ended with {run.exitcode}.")
    unbroken, killed = (torch.load(folder / name) for name in ("unbroken.pt", "killed.pt"))
    if not torch.equal(unbroken["model"]["weight"], killed["model"]["weight"]):
        raise SystemExit("The weights differ.")
    print(f"Killed at step 23. After {killed['loader']['position']} samples the weights are bit-identical.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
