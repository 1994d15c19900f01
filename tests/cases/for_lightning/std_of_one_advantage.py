"""The last minibatch holds one advantage, whose unbiased standard deviation is undefined."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/DLR-RM/stable-baselines3/issues/325"
EXPECT = {"step": 4, "phase": "forward", "ops": ["std"], "rows": None, "hint": "too few elements"}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        state, advantage = batch
        spread = advantage.std()  # culprit
        return -(self.policy(state)[:, 0] * (advantage - advantage.mean()) / (spread + 1e-8)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = [(torch.randn(n, 3), torch.randn(n)) for n in (4, 4, 4, 4, 1)]
    return Module(), batches
