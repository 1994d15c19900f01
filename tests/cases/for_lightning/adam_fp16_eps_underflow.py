"""In pure float16 the default Adam eps rounds to zero, so a weight with a zero or
tiny gradient is divided by zero in the update. Loss and gradients are finite."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/afiaka87/glide-finetune/issues/5"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["adam", "addcdiv"],
    "rows": None,
    "every_step": True,
}
TRAINER = {"precision": "16-true"}


class HalfRegressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        # More ids than a batch has rows: some always get a zero gradient.
        self.net = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))

    def training_step(self, batch, batch_idx):
        ids, target = batch
        return F.mse_loss(self.net(ids), target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    g = torch.Generator().manual_seed(1)
    batches = [
        (torch.randint(10, (4,), generator=g), torch.randn(4, 1, generator=g)) for _ in range(8)
    ]
    return HalfRegressor(), batches
