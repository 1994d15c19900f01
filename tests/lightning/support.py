"""Tiny modules and Trainers, in either of Lightning's namespaces."""

import copy
import importlib

import lightning.pytorch
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.support import DEVICE
from tests.torch.support import is_finite, network


class Regression:
    """Mix in ahead of a `LightningModule`."""

    dropout = 0.0

    def __init__(self):
        super().__init__()
        self.net = network(self.dropout)

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Regression, lightning.pytorch.LightningModule):
    pass


def trainer(*callbacks, pl=lightning.pytorch, **options):
    # A given environment keeps Lightning from looking for a cluster.
    environments = importlib.import_module(f"{pl.__name__}.plugins.environments")
    plugins = [environments.LightningEnvironment(), *options.pop("plugins", [])]
    defaults = {
        "accelerator": DEVICE,
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(callbacks=list(callbacks), plugins=plugins, **defaults | options)


def loader(data):
    return DataLoader(data, batch_size=None)


def fit(module, data, *callbacks, ckpt_path=None, val=None, **options):
    made = trainer(*callbacks, **options)
    data = loader(data) if isinstance(data, list) else data
    made.fit(module, data, val and loader(val), ckpt_path=ckpt_path)
    return made


def state_of(trainer):
    return copy.deepcopy(
        {
            "model": dict(trainer.lightning_module.state_dict()),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "schedulers": [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin.state_dict(),
        }
    )


def is_finite_file(path):
    checkpoint = torch.load(path, weights_only=True)
    return is_finite([checkpoint["state_dict"], checkpoint.get("optimizer_states")])


class At(lightning.pytorch.Callback):
    """Calls `action(trainer)` in one hook, on its `count`th call, from 0."""

    def __init__(self, hook, count, action):
        self.calls = 0

        def call(trainer, *args, **kwargs):
            self.calls += 1
            if self.calls == count + 1:
                action(trainer)

        setattr(self, hook, call)


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash


def poison(trainer):
    trainer.lightning_module.net[0].weight.data[0, 0] = float("nan")
