"""Modules that keep their own lists, or have no optimizer."""

import math

from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit
from tests.support import actions
from tests.torch.support import batches


def test_a_rejected_step_leaves_no_nan_in_a_list_of_floats(tmp_path):
    class Keeps(Module):
        def __init__(self):
            super().__init__()
            self.losses = []

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.losses.append(loss.item())
            return loss

    module = Keeps()
    fit(module, batches(bad=[6]), LastGood(tmp_path))
    assert math.isfinite(sum(module.losses))


def test_a_module_without_an_optimizer_is_guarded(tmp_path):
    class Calibrates(Module):
        def training_step(self, batch, batch_idx):
            self.net(batch[0])

        def configure_optimizers(self):
            return None

    fit(Calibrates(), batches(bad=[3]), LastGood(tmp_path))
    assert actions(tmp_path) == [(3, "skip")]
