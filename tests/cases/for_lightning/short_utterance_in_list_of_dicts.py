"""The batch is a list of utterances, each a dict with its own length. After subsampling, one has
fewer frames than its transcript has letters."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

SOURCE = "https://github.com/k2-fsa/icefall/issues/135"
EXPECT = {"step": 4, "phase": "forward", "ops": ["ctc"], "rows": [3]}


class Recogniser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 6)

    def training_step(self, batch, batch_idx):
        frames = nn.utils.rnn.pad_sequence([one["frames"][::4] for one in batch])
        scores = self.out(frames).log_softmax(-1)
        letters = torch.cat([one["letters"] for one in batch])
        lengths = [one["length"] // 4 for one in batch], [len(one["letters"]) for one in batch]
        return F.ctc_loss(scores, letters, *lengths)  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


def utterance(length):
    return {"frames": torch.randn(length, 4), "length": length, "letters": torch.randperm(5) + 1}


def build():
    torch.manual_seed(0)
    batches = [[utterance(n) for n in torch.randint(24, 48, (6,)).tolist()] for _ in range(6)]
    batches[4][3] = utterance(11)
    return Recogniser(), batches
