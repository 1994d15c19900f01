"""An illegal action is masked with -inf, and the entropy multiplies that by zero."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/huggingface/trl/issues/7221"
EXPECT = {"step": 2, "phase": "forward", "ops": ["mul"], "rows": [3], "hint": "0 \\* Inf"}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = nn.Linear(3, 4)

    def training_step(self, batch, batch_idx):
        state, illegal = batch
        log_probs = self.policy(state).masked_fill(illegal, -torch.inf).log_softmax(-1)
        return (log_probs.exp() * log_probs).sum(-1).mean()  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = [(torch.randn(5, 3), torch.zeros(5, 4, dtype=torch.bool)) for _ in range(4)]
    batches[2][1][3, 0] = True
    return Module(), batches
