"""Under float16 autocast, one unscaled sequence makes the product of queries and keys overflow.
The causal mask's -inf is in the same tensor, and is harmless."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/40497"
EXPECT = {
    "step": 3,
    "phase": "forward",
    "ops": ["matmul"],
    "rows": [1],
    "module": "attention",
    "hint": "overflowed float16",
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("future", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        scores = query @ key.mT  # culprit
        return (scores + self.future).softmax(-1) @ value


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def training_step(self, batch, batch_idx):
        with torch.autocast(self.device.type, torch.float16):
            return self.attention(batch).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = list(torch.randn(5, 4, 6, 8))
    batches[3][1] *= 900
    return Module(), batches
