"""What can be foreseen about an optimizer's update, and how to make it smaller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from lastgood.torch.state import STOCK, weights_of

_HUGE = 1e12  # a square overflows float32 at 2e19
_HUGE_OPTION = 1e6
_TINY_EPS = 1e-30
_FACTORS = ("lr", "momentum", "weight_decay", "dampening")
_HALF = frozenset([torch.float16, torch.complex32])


def is_predictable(optimizer: Optimizer) -> bool:
    return type(optimizer) in STOCK


def may_fail(optimizer: Optimizer, largest: float) -> bool:
    """For a predictable optimizer, given the largest norm among the gradients and the state."""
    if not largest < _HUGE:
        return True
    for group in optimizer.param_groups:
        for option in map(group.get, _FACTORS):
            if (
                option is not None
                and getattr(option, "is_cpu", True)
                and not abs(option) < _HUGE_OPTION
            ):
                return True
        # Centred RMSprop takes the root of a difference, which rounding can make negative.
        if group.get("eps", 1) < _TINY_EPS or group.get("centered"):
            return True
        if not _HALF.isdisjoint([weight.dtype for weight in group["params"]]):
            return True
    return False


@contextmanager
def backed_off(optimizer: Optimizer, scale: float) -> Iterator[None]:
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
        # An exempt infinity stays as it is, where the difference would be NaN.
        new = weight.data
        new.copy_(torch.where(old.isfinite(), old + scale * (new - old), new))
