"""Graphs are packed end to end in one callable object, as PyTorch Geometric packs them. Each is
pooled by a maximum over its visible nodes, and the third has none."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/dmlc/dgl/pull/669"
EXPECT = {"step": 4, "phase": "forward", "ops": ["scatter_reduce"], "rows": [2]}


class Graphs:
    def __init__(self, sizes):
        self.batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        self.x = torch.randn(sum(sizes), 3)
        self.visible = torch.ones(sum(sizes), dtype=torch.bool)
        self.y = torch.randn(len(sizes))

    def __call__(self, *names):
        return [getattr(self, name) for name in names]


class Readout(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 8)
        self.out = nn.Linear(8, 1)

    def training_step(self, graphs, batch_idx):
        h = self.embed(graphs.x)[graphs.visible]
        index = graphs.batch[graphs.visible, None].expand_as(h)
        start = torch.full((len(graphs.y), 8), -torch.inf)
        pooled = start.scatter_reduce(0, index, h, "amax")  # culprit
        return F.mse_loss(self.out(pooled)[:, 0], graphs.y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = [Graphs(torch.randint(2, 7, (4,)).tolist()) for _ in range(6)]
    batches[4].visible[batches[4].batch == 2] = False
    return Readout(), batches
