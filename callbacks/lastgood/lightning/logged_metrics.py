"""What `self.log` has gathered: kept clear of rejected steps, and carried over a resume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lastgood.lightning import _compat
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.capture import Capture
from lastgood.runtime.patching import Patches
from lastgood.storage.schema import StoredLogged
from lastgood.torch import tree
from lastgood.torch._compat import mark_updated, metric_states
from lastgood.torch.capture.entries import Metric


def hold(internals: FitLoopInternals) -> Callable[[], None]:
    """Returns what restores the epoch's logged values, once the loggers have had the real ones.

    One NaN would spoil the epoch's mean, on which `EarlyStopping` then ends the run.
    """
    sums = Capture(Metric("", metric) for metric in internals.results.values())
    restore_flags = internals.save_result_flags()

    def restore() -> None:
        names = internals.names_logged_on_step()
        sums.restore()
        restore_flags()
        monitored = internals.trainer.callback_metrics
        for name in names:
            if name in monitored and not monitored[name].isfinite().all():
                del monitored[name]

    return restore


def dump(internals: FitLoopInternals, ends_epoch: bool) -> StoredLogged:
    """The running sums of the epoch, and the values that callbacks and schedulers monitor."""
    monitored = dict(internals.trainer.callback_metrics)
    sums = {}
    for key, names, mean in internals.epoch_means():
        sums[key] = _states(internals.results[key])
        monitored |= dict.fromkeys(names, mean)
    modules = internals.trainer.lightning_module.named_modules()
    metrics = {name: _states(m) for name, m in modules if getattr(m, "update_called", False)}
    logged: StoredLogged = {"monitored": monitored, "sums": sums, "metrics": metrics}
    if ends_epoch and (calls := dict(internals.epoch_log_calls())):
        logged["calls"] = calls
    return logged


def load(saved: StoredLogged, internals: FitLoopInternals, patches: Patches) -> None:
    trainer = internals.trainer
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


def log_again(saved: StoredLogged, internals: FitLoopInternals) -> list[str]:
    """Makes the entries that no batch is left to make, and returns their keys.

    Without them the epoch's end would neither log its values, nor reset its metrics.
    """
    module = internals.trainer.lightning_module
    modules = dict(module.named_modules())
    calls = saved.get("calls", {})
    for key, arguments in calls.items():
        if key in saved["sums"]:
            internals.log_again(arguments, torch.zeros((), device=module.device))
            _set_states(internals.results[key], saved["sums"][key], module.device)
        elif arguments["metric_attribute"] in modules:
            internals.log_again(arguments, modules[arguments["metric_attribute"]])
    return list(calls)


def _states(metric: nn.Module) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric_states(metric) or ()}


def _set_states(metric: nn.Module, states: dict[str, Any], device: Any = None) -> None:
    device = device or metric.device
    moved = tree.map_leaves(states, tree.is_tensor, lambda _, tensor: tensor.to(device))
    for name, value in moved.items():
        setattr(metric, name, value)
    mark_updated(metric)
