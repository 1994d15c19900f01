"""An optimizer divides each row's second moment by their mean, with no epsilon. An expert that has
had no token yet has a gradient of zeros."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/microsoft/LLM2CLIP/issues/64"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["div"],
    "rows": None,
    "hint": r"gradient of experts\.1\.weight is all zeros",
}


class Factored(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            squares = weight.grad.square()
            rows = squares.mean(1) / squares.mean()  # culprit
            size = (rows[:, None] * squares.mean(0)).sqrt() + 1e-8
            weight.data.sub_(self.param_groups[0]["lr"] * weight.grad / size)


class Mixture(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))

    def training_step(self, x):
        chosen = x[:, :1] > 3
        return torch.where(chosen, self.experts[1](x), self.experts[0](x)).square().mean()

    def configure_optimizers(self):
        return Factored(self.parameters())


def build():
    torch.manual_seed(0)
    return Mixture(), list(torch.rand(4, 6, 4))
