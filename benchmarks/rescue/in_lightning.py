"""Trains a workload with a Lightning Trainer."""

from contextlib import redirect_stdout, suppress

import lightning.pytorch as pl
import torch

from benchmarks.trainer import bare_trainer
from lastgood import TrainingHalted
from lastgood.lightning import LastGood

PEER = "arc-training"


class Module(pl.LightningModule):
    def __init__(self, workload, seed):
        super().__init__()
        self.workload = workload
        weights = {name: torch.tensor(w) for name, w in workload.start(seed).items()}
        self.weights = torch.nn.ParameterDict(weights)
        self.automatic_optimization = len(workload.losses) == 1

    def training_step(self, batch):
        weights, losses = dict(self.weights), self.workload.losses
        if self.automatic_optimization:
            (loss,) = losses.values()
            return loss(torch, weights, batch)
        for optimizer, loss in zip(self.optimizers(), losses.values(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(torch, weights, batch))
            optimizer.step()
        for scheduler in self.lr_schedulers():
            scheduler.step()
        return None

    def configure_optimizers(self):
        return [self._optimizer(prefix) for prefix in self.workload.losses]

    def _optimizer(self, prefix):
        own = [weight for name, weight in self.weights.items() if name.startswith(prefix)]
        sgd = self.workload.optimizer == "sgd"
        optimizer = torch.optim.SGD(own, 1.0, momentum=0.9) if sgd else torch.optim.Adam(own, 1.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: self.workload.rate(i))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def train(workload, seed, folder=None, peer=False, **options):
    """Returns the weights. The run is guarded if there is a `folder`."""
    callbacks = [LastGood(folder, **options)] if folder else []
    if peer:
        from arc.api.integrations import LightningCallback

        callbacks.append(LightningCallback())
    trainer = bare_trainer(callbacks)
    module = Module(workload, seed)
    with suppress(TrainingHalted), redirect_stdout(None):
        trainer.fit(module, torch.utils.data.DataLoader(workload.data(seed), batch_size=None))
    return {name: weight.detach().numpy() for name, weight in module.weights.items()}
