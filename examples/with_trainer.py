"""python examples/with_trainer.py DATASET OUTPUT. Run it again, and it goes on from its checkpoint."""

import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, TrainingArguments

from shardmark import StatefulIterableDataset
from shardmark.integrations.transformers import ResumableTrainer

dataset, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
stream = load_dataset(dataset, split="train", streaming=True)
data = StatefulIterableDataset(stream).shuffle().tokenize(tokenizer).pack(32, labels=True)
model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=16, n_layer=1, n_head=1))

saves = len(list(Path(output).glob("checkpoint-*")))
args = TrainingArguments(output, max_steps=4 * (saves + 1), save_steps=4, per_device_train_batch_size=2, report_to=[])
trainer = ResumableTrainer(model, args, train_dataset=data)
trainer.train(resume_from_checkpoint=saves > 0)
print("Saved at step", trainer.train_loader.stats()["step"])
