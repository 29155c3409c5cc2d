"""Train a tiny language model on a stream, kill it, resume it, and compare with a run that was never killed.

python examples/pretrain.py [--dataset HUB_NAME_OR_FOLDER]
"""

import argparse
import hashlib
import json
import multiprocessing
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets import load_dataset
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from shardmark import StatefulDataLoader, StatefulIterableDataset

SAVE_EVERY = 20


def train(args, folder, workers, title):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    stream = load_dataset(args.dataset, args.name, split="train", streaming=True)
    data = StatefulIterableDataset(stream).shuffle(seed=0).tokenize(tokenizer, args.column).pack(32).repeat(None)
    loader = StatefulDataLoader(data, batch_size=4, num_workers=workers)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=32, n_layer=2, n_head=2))
    model.loss_type = "ForCausalLM"  # transformers cannot tell from this class's name, and would warn
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts, start = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if (folder / "checkpoint.pt").exists():
        checkpoint = torch.load(folder / "checkpoint.pt")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["dropout"])
        start = checkpoint["step"]

    # With disable=None the bar is drawn only on a terminal, so that a log does not get a line for each step.
    steps = tqdm(range(start, args.steps), title, args.steps, initial=start, disable=None)
    if steps.disable:
        print(f"Training from step {start}: {title}.", flush=True)
    for step, batch in zip(steps, loader):
        loss = model(batch["input_ids"], labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.set_postfix(loss=f"{loss.item():.3f}")
        with (folder / "log.jsonl").open("a") as log:
            print(
                json.dumps([step, hashlib.sha256(batch["input_ids"].numpy()).hexdigest(), loss.item().hex()]), file=log
            )
        if (step + 1) % SAVE_EVERY == 0:
            checkpoint = {name: part.state_dict() for name, part in parts.items()}
            torch.save(checkpoint | {"dropout": torch.get_rng_state(), "step": step + 1}, folder / "draft.pt")
            (folder / "draft.pt").replace(folder / "checkpoint.pt")


def run(args, folder, workers, title, kill_at=None):
    """Train in a process of its own, and return what it logged."""
    folder.mkdir(exist_ok=True)
    log = folder / "log.jsonl"
    log.write_text("")
    trainer = multiprocessing.Process(target=train, args=(args, folder, workers, title))
    trainer.start()
    while kill_at and trainer.is_alive():
        if log.read_text().count("\n") >= kill_at:
            trainer.kill()
        time.sleep(0.02)
    trainer.join()
    if trainer.exitcode != (-9 if kill_at else 0):
        raise SystemExit(f"The trainer ended with exit code {trainer.exitcode}.")
    return [json.loads(line) for line in log.read_text().splitlines()]


def write_shards(folder):
    """Python's reference manual and standard library, as four parquet files."""
    from pydoc_data.topics import topics

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*topics.values(), *(path.read_text(encoding="utf-8") for path in sources)]
    pages = [text[at : at + 1500] for text in texts for at in range(0, len(text), 1500)]
    folder.mkdir()
    for number in range(4):
        pq.write_table(pa.table({"text": pages[number::4]}), folder / f"train-{number}.parquet", row_group_size=50)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", help="a Hub name or a folder (default: text that ships with Python)")
    parser.add_argument("--name", help="the dataset's configuration")
    parser.add_argument("--column", default="text")
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()
    if args.steps < SAVE_EVERY + 10:
        parser.error(f"--steps must be at least {SAVE_EVERY + 10}, to kill the run after a checkpoint")

    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        args.dataset = args.dataset or write_shards(scratch / "data")
        unbroken = run(args, scratch / "unbroken", 2, "unbroken, 2 workers")
        killed = run(
            args, scratch / "broken", 2, "doomed, 2 workers", kill_at=max(SAVE_EVERY + 3, args.steps * 6 // 10)
        )
        if sys.stderr.isatty():
            print(file=sys.stderr)  # the killed run left its bar unfinished
        print(f"SIGKILL after step {len(killed)}.", flush=True)
        resumed = run(args, scratch / "broken", 1, "resumed, 1 worker")

    start = resumed[0][0]
    if not start or killed != unbroken[: len(killed)] or resumed != unbroken[start:]:
        raise SystemExit("The resumed run differs from the unbroken one.")
    first, last = (float.fromhex(unbroken[step][2]) for step in (0, -1))
    print(
        f"Resumed at step {start}. All {args.steps} batches and losses are bit-identical ({first:.2f} to {last:.2f})."
    )


if __name__ == "__main__":
    main()
