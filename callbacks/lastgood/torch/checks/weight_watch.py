"""Notices when the weights change without passing the guard's patch on `optimizer.step`."""

import torch
from torch import Tensor

from lastgood.torch import _compat, dtensor
from lastgood.torch.state import TensorIndex

_SAMPLED = 256  # elements of a weight


class WeightWatch:
    """Watches the trained weights through one step, at far less than the cost of a copy.

    PyTorch counts each tensor's in-place changes, but not those through `data` or by a captured
    graph. An update of that kind still moves nearly every weight, so a few values are kept too.
    """

    def __init__(self, index: TensorIndex) -> None:
        self._index = index
        self.writes_before = self._writes = _compat.total_version(index.trainable)
        self._written_outside = False
        self._samples = [[_sample(weight) for weight in weights] for weights in index.sampled]

    def before_update(self) -> None:
        self._written_outside = self.written_outside_updates()

    def after_update(self) -> None:
        self._writes = _compat.total_version(self._index.trainable)

    def written_outside_updates(self) -> bool:
        """Whether anything but a guarded update has written to a weight, even its own value."""
        return self._written_outside or _compat.total_version(self._index.trainable) != self._writes

    def moved(self, optimizer: int | None = None) -> bool:
        """Whether the sampled values of one optimizer, or of any, differ now. It waits for them."""
        chosen = slice(None) if optimizer is None else slice(optimizer, optimizer + 1)
        return any(
            not _equal(_sample(weight), before)
            for weights, samples in zip(
                self._index.sampled[chosen], self._samples[chosen], strict=True
            )
            for weight, before in zip(weights, samples, strict=True)
        )


def _sample(weight: Tensor) -> Tensor:
    values = dtensor.local(weight).detach()
    return (values if values.numel() <= _SAMPLED else values.flatten()[:_SAMPLED]).to(copy=True)


def _equal(left: Tensor, right: Tensor) -> bool:
    alike = left.shape == right.shape and left.dtype == right.dtype and left.device == right.device
    return alike and torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)
