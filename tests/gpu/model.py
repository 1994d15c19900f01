"""A GPT of any size, and its batches. A row whose mask is all zeros gives 0/0."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lastgood.torch import Guard
from tests.support import DEVICE

BAD_ROW = 2


class GPT(nn.Module):
    def __init__(self, layers=2, width=64, words=128, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, width // 64, 4 * width, dropout, batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
        )
        self.head = nn.Linear(width, words)
        self.to(DEVICE)

    def forward(self, tokens, mask):
        embedded = self.embed(tokens[:, :-1].to(self.embed.weight.device)).to(DEVICE)
        logits = self.head(self.blocks(embedded))
        losses = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return ((losses.view_as(mask) * mask).sum(1) / mask.sum(1)).mean()


def batches(count=60, bad=(), rows=4, length=16):
    source = torch.Generator().manual_seed(1)
    tokens = torch.randint(128, (count, rows, length + 1), generator=source).to(DEVICE)
    masks = torch.ones(count, rows, length, device=DEVICE)
    masks[list(bad), BAD_ROW] = 0
    return list(zip(tokens, masks, strict=True))


def step_of(model, *optimizers, scaler=None):
    def step(batch):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.float16 if scaler else torch.bfloat16, DEVICE != "cpu"):
            loss = model(*batch)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(*optimizers)
            scaler.update()
            return loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        return loss

    return step


def train(folder, model, optimizer, step, data, **options):
    """With no folder, unguarded. Returns the weights."""
    with Guard(folder, model, optimizer, **options) if folder else nullcontext() as guard:
        if guard:
            guard.restore()
        run = guard.wrap(step) if guard else step
        for _, batch in guard.steps(data) if guard else enumerate(data):
            run(batch)
    whole = (w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters())
    return [weight.detach().cpu() for weight in whole]
