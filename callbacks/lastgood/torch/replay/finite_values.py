"""Runs a step with every NaN and Inf replaced, to see whether an error goes away without them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode

# Gives the values that stand in for a tensor's NaNs.
Fill = Callable[[Tensor], Tensor]

LARGE = 1e4  # stands in for an infinity. It fits float16, and still works as a mask


def varied(tensor: Tensor) -> Tensor:
    """Values between 0.25 and 0.75, which nearly every function takes, and no two rows alike."""
    positions = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    return 0.25 + 0.5 * (positions * 0.618034 % 1)


def identity(tensor: Tensor) -> Tensor:
    """The identity matrix's values, with which a matrix can still be factorized."""
    if tensor.ndim < 2:
        return torch.ones_like(tensor)
    return torch.eye(tensor.shape[-2], tensor.shape[-1], device=tensor.device)


FILLS = (varied, identity)


class FiniteValues(TorchDispatchMode):
    """A dispatch mode in which no operation takes or gives NaN or Inf.

    Attributes:
        replaced: Whether it has met any.
    """

    def __init__(self, fill: Fill) -> None:
        super().__init__()
        self.replaced = False
        self._fill = fill

    def finite(self, value: Any) -> Any:
        """`value` itself, or for a tensor with NaN or Inf a copy without them."""
        dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
        if not dense or value.is_meta or not value.is_floating_point() or value.isfinite().all():
            return value
        self.replaced = True
        filled = torch.where(value.isnan(), self._fill(value).to(value.dtype), value)
        return filled.nan_to_num(posinf=LARGE, neginf=-LARGE)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _compat.is_view(op) or "empty" in _compat.op_name(op):
            return op(*args, **kwargs)
        written = _compat.flatten_arguments(_compat.written_by(op, args, kwargs))[0]
        flat, structure = _compat.flatten_arguments((args, kwargs))
        flat = [a if any(a is w for w in written) else self.finite(a) for a in flat]
        args, kwargs = _compat.unflatten_arguments(flat, structure)
        result = op(*args, **kwargs)
        for tensor in (*written, *_compat.flatten_arguments(result)[0]):
            finite = self.finite(tensor)
            if finite is not tensor:
                tensor.copy_(finite)
        return result
