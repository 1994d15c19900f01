"""A hand-written surrogate gradient for a step function uses a raw exponential.
Far below the threshold it overflows and backward returns inf/inf."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/jeshraghian/snntorch/pull/433"
EXPECT = {"step": 5, "phase": "backward", "ops": ["spike"], "rows": [0]}


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > 0).to(voltage.dtype)

    @staticmethod
    def backward(ctx, upstream):
        (voltage,) = ctx.saved_tensors
        decay = (-4 * voltage).exp()
        return upstream * 4 * decay / (1 + decay).square()


class SpikingNet(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.synapse = nn.Linear(5, 8)
        self.readout = nn.Linear(8, 3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        voltage = self.synapse(x)
        spikes = Spike.apply(voltage)  # culprit
        return F.cross_entropy(self.readout(spikes), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def build():
    torch.manual_seed(0)
    g = torch.Generator().manual_seed(1)
    batches = [
        (torch.randn(4, 5, generator=g), torch.randint(3, (4,), generator=g)) for _ in range(8)
    ]
    batches[5][0][0] *= 200.0
    return SpikingNet(), batches
