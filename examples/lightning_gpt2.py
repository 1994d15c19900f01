"""Fine-tunes distilgpt2 through a batch whose labels are all ignored: make gpt2

That batch's loss is 0/0 while its gradients are all zero, so AdamW would still move the weights.
"""

import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lastgood
from lastgood.lightning import LastGood

NAME = "distilbert/distilgpt2"
WORDS = ["two", "four", "six", "eight", "ten", "twelve", "fourteen", "sixteen"]
TRUNCATED = 3


class FineTuner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        print(f"step {batch_idx}: loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def batches():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for index, word in enumerate(WORDS):
        prompt = tokenizer(f"Question: What is twice {index + 1}? Answer:").input_ids
        answer = [] if index == TRUNCATED else tokenizer(f" It is {word}.").input_ids
        # Only the answer is scored, and truncation has cut this one off.
        labels = [-100] * len(prompt) + answer
        yield {"input_ids": torch.tensor([prompt + answer]), "labels": torch.tensor([labels])}


pl.seed_everything(0)
with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(
        callbacks=[LastGood(folder)],
        max_epochs=1,
        devices=1,
        plugins=LightningEnvironment(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(FineTuner(), DataLoader(list(batches()), batch_size=None))
    saved = torch.load(lastgood.latest(folder), weights_only=True)
    print("incidents:", [(i.step, i.action) for i in lastgood.incidents(folder)])
    print("updates made:", int(saved["optimizer_states"][0]["state"][0]["step"]), "of", len(WORDS))
    print("checkpoint finite:", all(t.isfinite().all() for t in saved["state_dict"].values()))
