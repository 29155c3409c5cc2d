"""Pretrains on token files mixed with raw text, with a batch-size ramp. It is killed in the ramp, and resumes exactly.

python examples/mixed_tokens.py
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from datasets import load_dataset
from killing import compare_runs
from transformers import AutoTokenizer

from shardmark import StatefulDataLoader, StatefulIterableDataset, load_tokens, mix


def make_loader(folder, tokenizer):
    prepared = load_tokens(folder / "*.bin", dtype="uint16", eos_token_id=tokenizer.eos_token_id).shuffle()
    stream = load_dataset("json", data_files=str(folder / "text.jsonl"), split="train", streaming=True)
    raw = StatefulIterableDataset(stream).shuffle().tokenize(tokenizer)
    data = mix({"prepared": prepared, "raw": raw}, {"prepared": 0.7, "raw": 0.3}, by="tokens")
    return StatefulDataLoader(data.pack(32, boundaries=True), batch_size=1, num_workers=1)


def ramp(loader, step):
    """The batch size follows from the step, so a resumed run finds it again."""
    batch_size = 1 + step // 8
    if loader.batch_size != batch_size:
        loader.change(batch_size=batch_size)


def write_data(folder, tokenizer):
    """Paragraphs of Python's reference manual: most as nanoGPT stores them, and the others as text."""
    paragraphs = [paragraph[:200] for text in topics.values() for paragraph in text.split("\n\n")]
    for number, part in enumerate([paragraphs[:1500], paragraphs[1500:1900]]):
        ids = [token for each in tokenizer(part)["input_ids"] for token in (*each, tokenizer.eos_token_id)]
        np.array(ids, np.uint16).tofile(folder / f"train-{number}.bin")
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs[1900:]))


if __name__ == "__main__":
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), gpt2)
        stats = compare_runs(Path(scratch), partial(make_loader, Path(scratch), gpt2), len(gpt2), ramp)
    print(f"Of {stats['tokens']:,} tokens, {stats['tokens/prepared']:,} came from the token files.")
