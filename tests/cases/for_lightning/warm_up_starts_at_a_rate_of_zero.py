"""An optimizer folds its step size into the denominator, and the warm-up starts at exactly zero."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/PJLab-ADG/neuralsim/issues/4"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["div"],
    "rows": None,
    "blame": "optimizer",
    "hint": "rate is exactly zero",
}


class Folded(torch.optim.SGD):
    def step(self, closure):
        closure()
        rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            denominator = weight.grad.abs() / rate + 1e-8  # culprit
            weight.data.sub_(weight.grad / denominator)


class Table(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Embedding(20, 4)

    def training_step(self, cells):
        return self.features(cells).square().mean()

    def configure_optimizers(self):
        optimizer = Folded(self.parameters(), 0.01)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def build():
    torch.manual_seed(0)
    return Table(), list(torch.randint(20, (4, 6)))
