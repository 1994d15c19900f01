"""One clip has fewer frames than its transcript has letters, so no alignment exists.
The features are time-major."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/wenet-e2e/wenet/pull/2299"
EXPECT = {"step": 3, "phase": "forward", "ops": ["ctc"], "rows": [2], "hint": "zero_infinity"}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.acoustic = nn.Linear(5, 7)

    def training_step(self, batch, batch_idx):
        features, letters, frames = batch
        log_probs = self.acoustic(features).log_softmax(-1)
        return F.ctc_loss(log_probs, letters, frames, torch.full_like(frames, 3))  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def build():
    torch.manual_seed(0)
    batches = [
        (torch.randn(9, 4, 5), torch.randint(1, 7, (4, 3)), torch.full((4,), 9)) for _ in range(5)
    ]
    batches[3][2][2] = 2
    return Module(), batches
