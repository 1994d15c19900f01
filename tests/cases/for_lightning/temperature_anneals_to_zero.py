"""A temperature is annealed until it is 0. The logits become +Inf and -Inf, which is no
mask, and the cross entropy turns them into NaN."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

EXPECT = {"step": 4, "phase": "forward", "ops": ["div"], "rows": None}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 3)
        self.net.bias.data = torch.tensor([-9.0, 9.0, 0.0])

    def training_step(self, batch, batch_idx):
        features, labels = batch
        temperature = abs(1 - batch_idx / 4)
        logits = self.net(features) / temperature  # culprit
        return F.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    return Classifier(), [(torch.randn(4, 4), torch.randint(3, (4,))) for _ in range(7)]
