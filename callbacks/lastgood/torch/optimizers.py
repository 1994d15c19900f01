"""What can be foreseen about an optimizer's update, and how to make it smaller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

_PREDICTABLE = frozenset(
    [
        optim.SGD,
        optim.Adam,
        optim.AdamW,
        optim.Adamax,
        optim.NAdam,
        optim.RAdam,
        optim.Adagrad,
        optim.Adadelta,
        optim.RMSprop,
        optim.SparseAdam,
    ]
)
_HUGE_NORM = 1e12  # a square overflows float32 at 2e19
_HUGE_OPTION = 1e6
_TINY_EPS = 1e-30
_FACTORS = ("lr", "momentum", "weight_decay", "dampening")
_HALF = frozenset([torch.float16, torch.complex32])


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_predictable(optimizer: Optimizer) -> bool:
    """Whether its state is flat, and its update linear in the rate and finite on usual values."""
    return type(optimizer) in _PREDICTABLE


def may_fail(optimizer: Optimizer, largest_norm: float) -> bool:
    """Whether a predictable optimizer's update may overflow.

    `largest_norm` is the greatest among its weights, its state and the gradients.
    """
    if not largest_norm < _HUGE_NORM:
        return True
    for group in optimizer.param_groups:
        for option in map(group.get, _FACTORS):
            # Reading a rate that is on an accelerator would wait for it.
            readable = option is not None and getattr(option, "is_cpu", True)
            if readable and not abs(option) < _HUGE_OPTION:  # type: ignore[arg-type]
                return True
        # Centred RMSprop takes the root of a difference, which rounding can make negative.
        if group.get("eps", 1) < _TINY_EPS or group.get("centered"):
            return True
        if not _HALF.isdisjoint([weight.dtype for weight in group["params"]]):
            return True
    return False


@contextmanager
def scaled_update(optimizer: Optimizer, scale: float) -> Iterator[None]:
    """Multiplies the update made in this block by `scale`, unseen by any scheduler."""
    if is_predictable(optimizer):
        rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = rate * scale
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate
        return
    before = [weight.detach().clone() for weight in weights_of(optimizer)]
    yield
    for old, weight in zip(before, weights_of(optimizer), strict=True):
        # An allowed infinity stays as it is, where the difference would be NaN.
        new = weight.data
        new.copy_(torch.where(old.isfinite(), old + scale * (new - old), new))
