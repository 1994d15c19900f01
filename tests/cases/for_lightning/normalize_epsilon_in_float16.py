"""F.normalize clamps the norm at 1e-12, which is 0 in float16. One embedding is all zeros."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/pytorch/pytorch/issues/32137"
EXPECT = {"step": 2, "phase": "forward", "ops": ["normalize"], "rows": [4], "hint": "float16"}


class Retriever(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        keys = F.normalize(batch["keys"].half())  # culprit
        return F.cross_entropy(self.project(batch["queries"]) @ keys.float().T, torch.arange(6))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    batches = [{"queries": torch.randn(6, 4), "keys": torch.randn(6, 4)} for _ in range(5)]
    batches[2]["keys"][4] = 0.0
    return Retriever(), batches
