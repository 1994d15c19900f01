"""A kernel writes only each sequence's own positions into its output. The loss multiplies the rest
by zero, which is no help where that memory last held NaN."""

import lightning.pytorch as pl
import torch
from torch import nn

SOURCE = "https://github.com/NVIDIA/apex/pull/1322"
EXPECT = {
    "step": 3,
    "phase": "forward",
    "ops": ["new_empty"],
    "rows": None,
    "blame": "memory",
    "hint": "unwritten",
}


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def on_train_start(self):
        torch.use_deterministic_algorithms(True, warn_only=True)  # new memory then holds NaN

    def on_exception(self, *_):
        torch.use_deterministic_algorithms(self.device.type != "cpu", warn_only=True)

    def configure_callbacks(self):
        callback = pl.Callback()
        callback.on_exception = self.on_exception
        return callback

    def training_step(self, batch):
        x, lengths = batch
        output = x.new_empty(x.shape)  # culprit
        for row, length in enumerate(lengths.tolist()):
            output[row, :length] = self.layer(x[row, :length])
        real = torch.arange(6, device=self.device) < lengths[:, None]
        return (output.square().sum(-1) * real).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def build():
    torch.manual_seed(0)
    lengths = [torch.tensor([6, 4 if step == 3 else 6]) for step in range(6)]
    return Encoder(), [(torch.randn(2, 6, 4), own) for own in lengths]
