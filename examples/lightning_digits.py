"""A Lightning run that survives a corrupt batch: python lightning_digits.py [FOLDER]"""

import sys
from pathlib import Path

import digits
import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

from lastgood.lightning import LastGood


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train(folder, batches, guarded=True, policy=None):
    callbacks = [
        pl.callbacks.ModelCheckpoint(folder / "own", every_n_train_steps=25, save_last=True)
    ]
    if guarded:
        callbacks.append(LastGood(folder, policy=policy, resume=True))
    trainer = pl.Trainer(
        callbacks=callbacks,
        max_epochs=1,
        accelerator="cpu",
        plugins=LightningEnvironment(),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model


@torch.no_grad()
def accuracy(model):
    return digits.accuracy(lambda images: model.eval().net(torch.from_numpy(images)))


if __name__ == "__main__":
    model = train(Path(sys.argv[1] if sys.argv[1:] else "runs/lightning"), digits.batches())
    print(f"test accuracy {accuracy(model):.3f}")
