"""Audio is scaled to a peak of 1 in on_before_batch_transfer, which puts the result back in the
batch's dict. A silent clip has no peak. The data set itself is clean."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/iver56/audiomentations/pull/49"
EXPECT = {"step": 3, "phase": "forward", "ops": ["div"], "rows": [2]}


class Tagger(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(16, 3)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        peak = batch["audio"].abs().amax(1, keepdim=True)
        batch["audio"] = batch["audio"] / peak  # culprit
        return batch

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch["audio"]), batch["tag"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    batches = [{"audio": torch.randn(5, 16), "tag": torch.randint(3, (5,))} for _ in range(6)]
    batches[3]["audio"][2] = 0.0
    return Tagger(), batches
