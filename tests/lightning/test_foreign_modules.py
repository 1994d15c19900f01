"""Faults that come from a callback or from validation."""

import math

import lightning.pytorch as pl
import torch

from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit, state_of
from tests.support import actions
from tests.torch.support import batches, is_finite, spoil_gradient


def test_gradients_are_read_before_a_callback_clips_them(tmp_path):
    class Steep(Module):
        def training_step(self, batch, batch_idx):
            bias = self.net[-1].bias
            return self.loss(batch) + (spoil_gradient(bias, math.inf) if batch_idx == 2 else 0)

    class Clip(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            torch.nn.utils.clip_grad_value_(module.parameters(), 1.0)

    fit(Steep(), batches(), Clip(), LastGood(tmp_path))
    assert actions(tmp_path) == [(2, "skip")]


def test_buffers_that_validation_spoils_are_put_back(tmp_path, caplog):
    class MonteCarlo(Module):
        def validation_step(self, batch, batch_idx):
            self.net.train()(batch[0])

    options = {"val": batches(2, bad=[1]), "max_epochs": 3, "num_sanity_val_steps": 0}
    trainer = fit(MonteCarlo(), batches(), LastGood(tmp_path), **options)
    assert (trainer.global_step, actions(tmp_path)) == (24, [])
    assert is_finite(state_of(trainer)["model"])
    assert "Validation after 8 steps put NaN or Inf into net.1.running_mean" in caplog.text
