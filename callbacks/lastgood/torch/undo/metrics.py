"""Takes a rejected step back out of torchmetrics accumulators."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from lastgood.torch import _compat
from lastgood.torch.undo import copies


class SavedMetrics:
    """The running sums and lists of torchmetrics modules."""

    def __init__(self, metrics: Iterable[nn.Module]) -> None:
        self._values: list[tuple[nn.Module, str, Any]] = []
        self._lengths: list[tuple[nn.Module, str, int]] = []
        for metric in metrics:
            for name in (*(_compat.metric_states(metric) or ()), *_compat.METRIC_COUNTERS):
                value = getattr(metric, name)
                if isinstance(value, list):
                    # A list only grows, and copying it at every step would take ever longer.
                    self._lengths.append((metric, name, len(value)))
                else:
                    self._values.append((metric, name, copies.save(value)))

    def restore(self) -> None:
        for metric, name, saved in self._values:
            setattr(metric, name, copies.restore(saved))
        for metric, name, length in self._lengths:
            value = getattr(metric, name)
            if isinstance(value, list):
                del value[length:]
