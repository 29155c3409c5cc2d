"""accelerate launch examples/with_accelerate.py DATASET OUTPUT. Run it again, and it goes on from its checkpoint."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from datasets import load_dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from shardmark import StatefulDataLoader, StatefulIterableDataset

dataset, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
stream = load_dataset(dataset, split="train", streaming=True)
data = StatefulIterableDataset(stream).shuffle().tokenize(tokenizer).pack(32, labels=True).repeat(None)
model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=16, n_layer=1, n_head=1))

accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), StatefulDataLoader(data, 2)
)
if Path(output).exists():
    accelerator.load_state(output)
for _, batch in zip(range(4), loader):
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state(output)
accelerator.print("Saved at step", loader.stats()["step"])
