"""A plain PyTorch loop that survives a corrupt batch: python torch_digits.py [FOLDER]"""

import sys

import digits
import torch
from torch import nn

from lastgood.torch import Guard

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)


def train_step(images, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(torch.from_numpy(images)), torch.from_numpy(labels))
    loss.backward()
    optimizer.step()
    scheduler.step()
    return loss


folder = sys.argv[1] if sys.argv[1:] else "runs/torch"
with Guard(folder, model, optimizer, extra={"scheduler": scheduler}) as guard:
    guard.restore()
    step = guard.wrap(train_step)
    for _, batch in guard.steps(digits.batches()):
        step(*batch)

with torch.no_grad():
    print(f"test accuracy {digits.accuracy(lambda x: model.eval()(torch.from_numpy(x))):.3f}")
