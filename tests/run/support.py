"""One run in each guard. Its weight is the sum of the pushes, and a negative one gives NaN."""

import jax.numpy as jnp
import lightning.pytorch as pl
import torch

from lastgood.lightning import LastGood
from tests.flax import support as flax
from tests.flax.test_recovery import overflowing, scanned
from tests.lightning.support import fit
from tests.torch.support import pushed


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(5000))

    def training_step(self, push):
        return -self.weight.sum() * push.sqrt() ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def in_lightning(folder, pushes, **options):
    module, data = Line(), list(torch.tensor(pushes + [1.0] * 999))
    fit(module, data, LastGood(folder, resume=True, **options), max_steps=len(pushes))
    return module.weight[-1].item()


def in_flax(folder, pushes, run=flax.train, **options):
    return run(folder, {"params": jnp.zeros(5000)}, overflowing, pushes, **options)["params"][-1]


def in_scan(folder, pushes, **options):
    return in_flax(folder, pushes, scanned, **options)


def in_torch(folder, pushes, **options):
    return pushed(folder, pushes, size=5000, **options)
