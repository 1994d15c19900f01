"""Each token is masked with a small probability, and now and then none is. The loss is then a mean
over nothing, whatever the batch holds."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/lucidrains/soundstorm-pytorch/issues/36"
EXPECT = {
    "step": 14,
    "phase": "forward",
    "ops": ["cross_entropy"],
    "rows": None,
    "blame": "draw",
    "hint": "random draw by rand",
}


class MaskedModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.1), nn.Linear(8, 8))

    def training_step(self, tokens):
        hidden = torch.rand(tokens.shape, device=self.device) < 0.15
        logits = self.net(tokens.masked_fill(hidden, 8))
        return F.cross_entropy(logits[hidden], tokens[hidden])  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def build():
    torch.manual_seed(0)
    return MaskedModel(), list(torch.randint(8, (60, 2, 6)))
