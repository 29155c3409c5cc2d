"""python examples/with_lightning.py DATASET OUTPUT. Run it again, and it goes on from its checkpoint."""

import sys
from pathlib import Path

import lightning
import torch
from datasets import load_dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.integrations.lightning import ResumableDataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=16, n_layer=1, n_head=1))

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


dataset, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
stream = load_dataset(dataset, split="train", streaming=True)
data = StatefulIterableDataset(stream).shuffle().tokenize(tokenizer).pack(32, labels=True).repeat(None)

saves = sorted(Path(output).glob("*.ckpt"))
trainer = lightning.Trainer(max_steps=4 * (len(saves) + 1), logger=False, enable_checkpointing=False)
module = ResumableDataModule(StatefulDataLoader(data, 2))
trainer.fit(LanguageModel(), datamodule=module, ckpt_path=saves[-1] if saves else None)
trainer.save_checkpoint(Path(output) / f"{trainer.global_step:06d}.ckpt")
print("Saved at step", module.state_dict()["loader"]["position"] // 2)
