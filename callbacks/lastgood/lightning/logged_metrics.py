"""What `self.log` has gathered: kept clear of rejected steps, and carried over a resume."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lastgood.lightning import _compat
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.capture import Capture
from lastgood.runtime.patching import Patches
from lastgood.storage.schema import StoredLogged
from lastgood.torch._compat import mark_updated, metric_states
from lastgood.torch.capture.entries import Metric, StateEntry

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedValues(StateEntry):
    """The epoch's logged values. Restore them once the loggers have had the step's real ones.

    One NaN would spoil the epoch's mean, on which `EarlyStopping` then ends the run.
    """

    __slots__ = ("_internals",)

    def __init__(self, trainer: "Trainer", internals: FitLoopInternals) -> None:
        super().__init__("logged values", trainer)
        self._internals = internals

    def read(self) -> tuple[Capture, Callable[[], None]]:
        sums = Capture(Metric("", metric) for metric in self._internals.results.values())
        return sums, self._internals.save_result_flags()

    def write(self, value: tuple[Capture, Callable[[], None]]) -> None:
        sums, restore_flags = value
        names = self._internals.names_logged_on_step()
        sums.restore()
        restore_flags()
        monitored = self.owner.callback_metrics
        for name in names:
            if name in monitored and not monitored[name].isfinite().all():
                del monitored[name]


def dump(trainer: "Trainer", internals: FitLoopInternals) -> StoredLogged:
    """The running sums of the epoch, and the values that callbacks and schedulers monitor."""
    monitored = dict(trainer.callback_metrics)
    sums = {}
    for key, names, mean in internals.epoch_means():
        sums[key] = _states(internals.results[key])
        monitored |= dict.fromkeys(names, mean)
    modules = trainer.lightning_module.named_modules()
    metrics = {name: _states(m) for name, m in modules if getattr(m, "update_called", False)}
    return {"monitored": monitored, "sums": sums, "metrics": metrics}


def load(
    saved: StoredLogged, trainer: "Trainer", internals: FitLoopInternals, patches: Patches
) -> None:
    modules = dict(trainer.lightning_module.named_modules())
    for name, states in saved["metrics"].items():
        if name in modules:
            _set_states(modules[name], states)
    waiting = dict(saved["sums"])
    epoch = trainer.current_epoch

    @torch.compiler.disable
    def around_update(update: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        # An entry exists only from its first `self.log`, which is where its old sums go in.
        if key in waiting and trainer.current_epoch == epoch:
            _set_states(internals.results[key], waiting.pop(key))
        update(key, *args, **kwargs)

    internals.wrap(patches, _compat.UPDATE_RESULTS, around_update)


def _states(metric: nn.Module) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric_states(metric) or ()}


def _set_states(metric: nn.Module, states: dict[str, Any]) -> None:
    device: Any = metric.device
    for name, value in states.items():
        setattr(metric, name, value.to(device) if isinstance(value, Tensor) else value)
    mark_updated(metric)
