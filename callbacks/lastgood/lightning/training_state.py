"""Finds the modules, optimizers, schedulers and loss scaler of a Trainer."""

from typing import TYPE_CHECKING

from torch.optim.lr_scheduler import LRScheduler

from lastgood.lightning import _compat
from lastgood.torch import averages
from lastgood.torch.state import Stateful, TrainingState

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def training_state(trainer: "Trainer", module: "LightningModule") -> TrainingState:
    configured: list[Stateful] = [config.scheduler for config in trainer.lr_scheduler_configs]
    own: list[Stateful] = [
        value
        for value in vars(module).values()
        if isinstance(value, LRScheduler) and value not in configured
    ]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return TrainingState(
        {"": module},
        trainer.optimizers,
        schedulers=configured + own,
        hand_stepped=own if module.automatic_optimization else configured + own,
        scalers=[scaler] if scaler is not None and scaler.is_enabled() else [],
        ema=averages.find(module, _compat.callbacks(trainer)),
        wrappers=[module if trainer.model is None else trainer.model],
    )
