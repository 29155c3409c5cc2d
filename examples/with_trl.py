"""python examples/with_trl.py DATASET OUTPUT. Run it again, and it goes on from its checkpoint."""

import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from trl import SFTConfig, SFTTrainer

from shardmark.integrations.transformers import ResumableTrainerMixin


class ResumableSFTTrainer(ResumableTrainerMixin, SFTTrainer):
    pass


dataset, output = sys.argv[1:]
saves = len(list(Path(output).glob("checkpoint-*")))
trainer = ResumableSFTTrainer(
    GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=16, n_layer=1, n_head=1)),
    SFTConfig(output, max_steps=4 * (saves + 1), save_steps=4, max_length=32, bf16=False, report_to=[]),
    train_dataset=load_dataset(dataset, split="train", streaming=True).shuffle(seed=0),
    processing_class=AutoTokenizer.from_pretrained("openai-community/gpt2"),
)
trainer.train(resume_from_checkpoint=saves > 0)
print("Saved at step", trainer.train_loader.stats()["step"])
