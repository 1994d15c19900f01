"""A silent clip has zero spectral power, where the slope of the square root is
infinite. The loss stays finite; only the gradients break."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/pytorch/audio/issues/993"
EXPECT = {"step": 3, "phase": "backward", "ops": ["sqrt"], "rows": [2]}


class Denoiser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def training_step(self, batch, batch_idx):
        wave, wanted = batch
        spectrum = torch.fft.rfft(self.filter(wave))
        power = torch.view_as_real(spectrum).square().sum(-1)
        magnitude = power.sqrt()  # culprit
        return F.l1_loss(magnitude, wanted)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    g = torch.Generator().manual_seed(1)
    batches = [
        (torch.randn(4, 1, 16, generator=g), torch.rand(4, 1, 9, generator=g)) for _ in range(8)
    ]
    batches[3][0][2] = 0.0
    return Denoiser(), batches
