"""What can be foreseen about an optimizer's update."""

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


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that a wrapper, such as SAM or Lookahead, keeps for the same weights."""
    found = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    own = set(map(id, weights_of(optimizer))) if found else set()
    return [inner for inner in found if set(map(id, weights_of(inner))) == own]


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
