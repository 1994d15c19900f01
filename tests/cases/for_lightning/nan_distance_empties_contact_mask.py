"""The loss is a mean over the joints that are in contact. A negative variance makes the threshold
NaN, so no comparison holds, and the mean is over nothing."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/anindita127/IMoS/issues/9"
EXPECT = {"step": 3, "phase": "forward", "ops": ["sqrt"], "rows": [1]}


class Hand(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        gaps, variance = batch
        spread = variance.sqrt()  # culprit
        in_contact = gaps < spread.mean()
        return self.net(gaps)[in_contact].square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    batches = [(torch.rand(5, 4), 0.2 + 0.1 * torch.rand(5)) for _ in range(6)]
    batches[3][1][1] = -1e-7
    return Hand(), batches
