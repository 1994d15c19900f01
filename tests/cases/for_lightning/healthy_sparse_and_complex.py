"""Healthy: an embedding with sparse gradients feeds a complex-valued parameter.
All values are finite, but a check that assumes dense real tensors will trip."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = ""
EXPECT = None


class SpectralEmbedding(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, sparse=True)
        self.gain = nn.Parameter(torch.randn(5, dtype=torch.complex64))

    def training_step(self, batch, batch_idx):
        ids, target = batch
        filtered = torch.fft.irfft(torch.fft.rfft(self.embed(ids)) * self.gain)
        return F.mse_loss(filtered, target)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    g = torch.Generator().manual_seed(1)
    batches = [
        (torch.randint(20, (6,), generator=g), torch.randn(6, 8, generator=g)) for _ in range(8)
    ]
    return SpectralEmbedding(), batches
