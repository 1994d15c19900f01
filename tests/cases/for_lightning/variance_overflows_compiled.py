"""A predicted log-variance is far below zero for an outlier, and exp(-alpha) overflows.
The loss is compiled, and the outlier is in the second batch of an accumulation window."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/ethanhe42/KL-Loss/issues/4"
EXPECT = {"step": 2, "phase": "forward", "ops": ["exp"], "rows": [0], "hint": "overflows float32"}
TRAINER = {"accumulate_grad_batches": 2}


def kl_loss(error, alpha):
    precision = torch.exp(-alpha)  # culprit
    return (precision * error.square() + alpha).mean()


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)
        nn.init.ones_(self.head.weight)
        self.loss = torch.compile(kl_loss, backend="aot_eager")

    def training_step(self, batch, batch_idx):
        return self.loss(*self.head(batch).unbind(-1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = list(torch.randn(8, 4, 3))
    batches[5][0] = -80.0
    return Module(), batches
