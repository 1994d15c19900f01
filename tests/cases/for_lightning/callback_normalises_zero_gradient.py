"""A callback scales each gradient to unit norm. A batch in which every margin is met has a hinge
loss of 0, and so a gradient of norm 0."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/google-deepmind/optax/pull/1743"
EXPECT = {"step": 3, "phase": "backward or update", "ops": ["div"], "rows": None}


class UnitGradients(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for weight in module.parameters():
            weight.grad.div_(weight.grad.norm())  # culprit


class Ranker(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1, bias=False)
        nn.init.ones_(self.score.weight)

    def configure_callbacks(self):
        return UnitGradients()

    def training_step(self, batch, batch_idx):
        return (1 - self.score(batch)).relu().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    batches = [torch.randn(6, 4) for _ in range(6)]
    batches[3] = batches[3].abs() + 1
    return Ranker(), batches
