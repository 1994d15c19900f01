"""An object that cannot be present has its probability multiplied by zero. The loss is finite, but
the way from there to log-odds passes through -Inf."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/pyro-ppl/pyro/issues/436"
EXPECT = {"step": 2, "phase": "backward", "ops": ["log"], "rows": [1], "hint": "log"}


class Presence(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch):
        x, possible = batch
        probability = self.layer(x).sigmoid() * possible
        log_odds = probability.log() - (-probability).log1p()  # culprit
        return nn.functional.softplus(log_odds).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def build():
    torch.manual_seed(0)
    possible = torch.ones(4, 3, 1)
    possible[2, 1] = 0
    return Presence(), list(zip(torch.randn(4, 3, 4), possible, strict=True))
