"""A focal loss with gamma below 1 meets a saturated sigmoid, where the power has no slope.
The block is recomputed by activation checkpointing."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

SOURCE = "https://github.com/kornia/kornia/issues/918"
EXPECT = {
    "step": 2,
    "phase": "backward",
    "ops": ["pow"],
    "rows": [1, 5],
    "module": "focus",
    "hint": "infinite slope",
}


class Focus(nn.Module):
    def forward(self, logits):
        return (1 - logits.sigmoid()).pow(0.5)  # culprit


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)
        self.focus = Focus()
        nn.init.ones_(self.head.weight)

    def training_step(self, batch, batch_idx):
        logits = self.head(batch)
        weight = checkpoint(self.focus, logits, use_reentrant=False)
        return (weight * F.softplus(-logits)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = list(torch.randn(4, 8, 4))
    batches[2][[1, 5]] = 25.0
    return Module(), batches
