"""The output projection starts at zero, so the layer ahead of it gets no gradient in the first
step. The optimizer rescales each update by a ratio of norms."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/microsoft/dion/pull/24"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["div"],
    "rows": None,
    "hint": r"weight net\.2\.weight is all zeros",
}


class Rescaled(torch.optim.SGD):
    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            even = weight.grad / (weight.grad.square().mean(1, keepdim=True).sqrt() + 1e-8)
            ratio = weight.grad.norm() / even.norm()  # culprit
            weight.data.sub_(0.01 * ratio * even)


class Block(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(4, 8, bias=False), nn.GELU(), nn.Linear(8, 4, bias=False)
        self.net = nn.Sequential(*layers)
        nn.init.zeros_(self.net[2].weight)

    def training_step(self, x):
        return (x + self.net(x)).square().mean()

    def configure_optimizers(self):
        return Rescaled(self.parameters())


def build():
    torch.manual_seed(0)
    return Block(), list(torch.randn(4, 6, 4))
