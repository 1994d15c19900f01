"""Trains by a recipe, with a guard if there is a folder, and returns the net and optimizers."""

from contextlib import nullcontext

import lightning.pytorch as pl
import torch

from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import fit
from tests.loops.recipe import CLIPPINGS, RESULTS, Net


def train(recipe, windows, folder=None):
    in_lightning = recipe.front_end in ("automatic", "manual")
    return (_in_lightning if in_lightning else _in_torch)(recipe, windows, folder)


def _clip(recipe, optimizer):
    CLIPPINGS[recipe.clipping](optimizer.param_groups[0]["params"])


def _in_torch(recipe, windows, folder):
    net = Net(recipe)
    optimizers = net.make_optimizers()
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0, enabled=recipe.scaler)
    guard = folder and Guard(folder, net, optimizers, extra={"scaler": scaler})

    def micro_step(batch):
        if batch["first"]:
            net.zero_grad()
        loss = net(batch)
        if guard and recipe.front_end == "watch":
            guard.watch(loss)
        scaler.scale(loss).backward()
        if batch["last"]:
            for optimizer in optimizers[: batch["due"]]:
                scaler.unscale_(optimizer)
                _clip(recipe, optimizer)
                scaler.step(optimizer)
            scaler.update()
        return RESULTS[recipe.result](loss)

    def step(window):
        return [inner(batch) for batch in window][-1]

    with guard or nullcontext():
        if guard:
            guard.restore()
        inner = (
            guard.wrap(micro_step) if guard and recipe.front_end == "micro_batches" else micro_step
        )
        outer = guard.wrap(step) if guard and recipe.front_end == "wrap" else step
        for _, window in guard.steps(windows) if guard else enumerate(windows):
            outer(window)
    return net, optimizers


class _Automatic(pl.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.net = recipe, Net(recipe)

    def training_step(self, batch):
        return RESULTS[self.recipe.result](self.net(batch))

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        _clip(self.recipe, optimizer)

    def configure_optimizers(self):
        return self.net.make_optimizers()


class _Manual(_Automatic):
    automatic_optimization = False

    def training_step(self, window):
        self.zero_grad()
        for batch in window:
            loss = self.net(batch)
            self.manual_backward(loss)
        for optimizer in self.trainer.strategy._lightning_optimizers[: window[0]["due"]]:
            _clip(self.recipe, optimizer)
            optimizer.step()
        return RESULTS[self.recipe.result](loss)


def _in_lightning(recipe, windows, folder):
    guards = [LastGood(folder)] if folder else []
    if recipe.front_end == "manual":
        trainer = fit(_Manual(recipe), windows, *guards, accelerator="cpu")
    else:
        batches = [batch for window in windows for batch in window]
        options = {"accelerator": "cpu", "accumulate_grad_batches": recipe.accumulation}
        trainer = fit(_Automatic(recipe), batches, *guards, **options)
    return trainer.lightning_module.net, trainer.optimizers
