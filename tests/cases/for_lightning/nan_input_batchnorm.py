"""The loader peak-normalises a silent clip and delivers a NaN row. BatchNorm (added
here, not in the report) spreads it to every row and into its running statistics,
which skipping the optimizer step would not undo."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/bshall/hifigan/issues/4"
EXPECT = {"step": 4, "phase": "input", "ops": [], "rows": [2]}


class ClipClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))

    def training_step(self, batch, batch_idx):
        clips, labels = batch
        return F.cross_entropy(self.net(clips), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def build():
    torch.manual_seed(0)
    g = torch.Generator().manual_seed(1)
    clips = torch.randn(8, 6, 8, generator=g)
    clips[4, 2] = 0.0
    clips = clips / clips.abs().amax(-1, keepdim=True)
    batches = [(c.clone(), torch.randint(3, (6,), generator=g)) for c in clips]
    return ClipClassifier(), batches
