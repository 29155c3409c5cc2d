"""Fine-tunes on packed chats, with a loss on the assistant's tokens alone. It is killed, and resumes exactly.

python examples/chats.py
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from datasets import load_dataset
from killing import compare_runs
from transformers import AutoTokenizer

from shardmark import StatefulDataLoader, StatefulIterableDataset


def make_loader(file, tokenizer):
    stream = load_dataset("json", data_files=str(file), split="train", streaming=True)
    chats = StatefulIterableDataset(stream).shuffle().tokenize(tokenizer, column="messages")
    packed = chats.pack(96, boundaries=True, overlong="drop").repeat(None)
    return StatefulDataLoader(packed, batch_size=1, num_workers=1)


def write_chats(file):
    """Questions on Python's reference manual, answered by the start of each topic."""
    with file.open("w") as lines:
        for number, (topic, text) in enumerate(topics.items()):
            messages = [
                {"role": "system", "content": "Quote the manual."},
                {"role": "user", "content": f"What is {topic}?"},
                {"role": "assistant", "content": " ".join(text.split()[: 3 + number % 9 * 6])},
            ]
            print(json.dumps({"messages": messages}), file=lines)


if __name__ == "__main__":
    smol = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(file := Path(scratch) / "chats.jsonl")
        stats = compare_runs(Path(scratch), partial(make_loader, file, smol), len(smol))
    print(f"Of {stats['tokens']:,} tokens, {stats['labelled_tokens']:,} had a label.")
