"""A Hugging Face Trainer that survives a corrupt batch: python transformers_digits.py [FOLDER]"""

import sys

import digits
import torch
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

from lastgood.transformers import LastGood

set_seed(0)
config = ResNetConfig(num_channels=1, hidden_sizes=[64], depths=[1], num_labels=10)
model = ResNetForImageClassification(config)
samples = [
    {"pixel_values": torch.from_numpy(image).view(1, 8, 8), "labels": int(label)}
    for batch in digits.batches()
    for image, label in zip(*batch, strict=True)
]

folder = sys.argv[1] if sys.argv[1:] else "runs/transformers"
args = TrainingArguments(
    f"{folder}-output",
    per_device_train_batch_size=32,
    num_train_epochs=1,
    learning_rate=5e-3,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, args, train_dataset=samples)
trainer.add_callback(LastGood(trainer, folder, resume=True))
trainer.train()


@torch.no_grad()
def predict(images):
    return model.eval()(torch.from_numpy(images).view(-1, 1, 8, 8)).logits


print(f"test accuracy {digits.accuracy(predict):.3f}")
