"""Keeps rejected steps out of the Trainer's logged loss, and adds the guard's counters."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from lastgood.runtime.patching import Patches
from lastgood.runtime.run import Run
from lastgood.transformers import _compat


class TrainerLogs:
    """The logged loss is the mean over the accepted steps. The Trainer would guess at the rest."""

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._loss_before_step = torch.zeros(())

    def attach(self, patches: Patches) -> None:
        # A callback's `on_log` would come after the reporters'.
        patches.wrap(self._trainer, _compat.LOG, self._around_log)

    def begin_step(self) -> None:
        self._loss_before_step = _compat.unlogged_loss(self._trainer).clone()

    def leave_step_out(self) -> None:
        _compat.unlogged_loss(self._trainer).copy_(self._loss_before_step)
        _compat.leave_step_out_of_mean_loss(self._trainer)

    def log_counters_if_due(self) -> None:
        """With no accepted step since its last log, the Trainer has left this one out."""
        if self._trainer.control.should_log:
            self._trainer.log(self._run.state.metrics)

    def _around_log(
        self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs:
            logs.update(self._run.state.metrics)
        log(logs, *args, **kwargs)
