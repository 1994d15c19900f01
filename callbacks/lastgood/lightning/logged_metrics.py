"""What `self.log` has gathered: kept clear of rejected steps, and carried over a resume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastgood.lightning import _compat
from lastgood.lightning._compat import FitLoopInternals
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat as torch_compat
from lastgood.torch.undo.metrics import SavedMetrics


class SavedLoggedValues:
    """One NaN would spoil the epoch's mean, on which `EarlyStopping` then ends the run."""

    def __init__(self, trainer: Any, internals: FitLoopInternals) -> None:
        self._trainer = trainer
        self._results = internals.results
        self._known = {
            key: (result.has_reset, getattr(result, _compat.STEP_VALUE))
            for key, result in self._results.items()
        }
        self._sums = SavedMetrics(self._results.values())

    def restore(self) -> None:
        """Call once the loggers have had the step's real values."""
        spoilt = list(self._results.metrics(on_step=True)["callback"])
        self._sums.restore()
        for key in list(self._results):
            if key in self._known:
                self._results[key].has_reset, step_value = self._known[key]
                setattr(self._results[key], _compat.STEP_VALUE, step_value)
            else:
                del self._results[key]
        metrics = self._trainer.callback_metrics
        for name in spoilt:
            if name in metrics and not metrics[name].isfinite().all():
                del metrics[name]


def dump(trainer: Any, internals: FitLoopInternals) -> dict[str, Any]:
    """The running sums of the epoch, and the values that callbacks and schedulers monitor."""
    monitored = dict(trainer.callback_metrics)
    sums = {}
    for key, result in internals.results.items():
        if result.is_tensor and result.meta.on_epoch and not result.has_reset:
            sums[key] = _states(result)
            value = result.value / sums[key].get("cumulated_batch_size", 1)
            monitored |= dict.fromkeys((result.meta.name, result.meta.forked_name(False)), value)
    modules = trainer.lightning_module.named_modules()
    metrics = {name: _states(m) for name, m in modules if getattr(m, "update_called", False)}
    return {"monitored": monitored, "sums": sums, "metrics": metrics}


def load(
    saved: dict[str, Any], trainer: Any, internals: FitLoopInternals, patches: Patches
) -> None:
    modules = dict(trainer.lightning_module.named_modules())
    for name, states in saved["metrics"].items():
        if name in modules:
            _set_states(modules[name], states)
    waiting, results = dict(saved["sums"]), internals.results
    epoch = trainer.current_epoch

    def update(original: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        # An entry exists only from its first `self.log`, which is where its old sums go in.
        if key in waiting and trainer.current_epoch == epoch:
            _set_states(results[key], waiting.pop(key))
        original(key, *args, **kwargs)

    patches.wrap(results, "update_metrics", torch.compiler.disable(update))


def _states(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in torch_compat.metric_states(metric) or ()}


def _set_states(metric: Any, states: dict[str, Any]) -> None:
    for name, value in states.items():
        moved = value.to(metric.device) if isinstance(value, Tensor) else value
        setattr(metric, name, moved)
    torch_compat.mark_updated(metric)
