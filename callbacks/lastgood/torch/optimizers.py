"""What can be foreseen about an optimizer's update."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lastgood.recovery.causes import LEAST_MOMENT
from lastgood.torch import dtensor, raw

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
HUGE_NORM = 1e12  # of a weight, a moment or a gradient. A square overflows float32 at 2e19
_HUGE_OPTION = 1e6
_TINY_EPS = 1e-30
_FACTORS = ("lr", "momentum", "weight_decay", "dampening")
_HALF = frozenset([torch.float16, torch.complex32])

_params_of = itemgetter("params")
_gradient_of = attrgetter("grad")
_dtype_of = attrgetter("dtype")


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [*chain.from_iterable(map(_params_of, optimizer.param_groups))]


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor | None]:
    return [*map(_gradient_of, weights)]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that a wrapper, such as SAM or Lookahead, keeps for its weights or a shard of them."""
    found = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    own = set(map(id, weights_of(optimizer))) if found else set()
    return [inner for inner in found if set(map(id, weights_of(inner))) <= own]


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    return [own for outer in optimizers for own in (outer, *inner_optimizers(outer))]


def shards_its_state(optimizer: object) -> bool:
    """Whether each rank has a part of it, as in `ZeroRedundancyOptimizer`."""
    return hasattr(optimizer, "consolidate_state_dict")


def is_predictable(optimizer: Optimizer) -> bool:
    """Whether its state is flat, and its update linear in the rate and finite on usual values."""
    return type(optimizer) in _PREDICTABLE


def may_fail(optimizer: Optimizer) -> bool:
    """Whether a predictable optimizer's update may overflow, even on moderate values."""
    for group in optimizer.param_groups:
        for option in map(group.get, _FACTORS):
            # Reading a rate that is on an accelerator would wait for it.
            readable = option is not None and getattr(option, "is_cpu", True)
            if readable and not abs(option) < _HUGE_OPTION:  # type: ignore[arg-type]
                return True
        # Centred RMSprop takes the root of a difference, which rounding can make negative.
        if group.get("eps", 1) < _TINY_EPS or group.get("centered"):
            return True
        if not _HALF.isdisjoint(map(_dtype_of, group["params"])):
            return True
    return False


def impossible_moments(state: Mapping[str, Any]) -> int:
    """The count of second moments that are not positive, beside first moments that are not zero."""
    first, second = (state.get(key) for key in ("exp_avg", "exp_avg_sq"))
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return 0
    first, second = dtensor.local(first), dtensor.local(second)
    if not (raw.is_dense(first) and first.is_floating_point() and first.shape == second.shape):
        return 0
    return int(((second <= 0) & (first.abs() > LEAST_MOMENT)).sum())
