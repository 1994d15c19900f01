"""Dispatch modes that put numbers in the place of NaN, so that a step gets past it."""

import inspect
import math
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame
from lastgood.runtime.deaths import Care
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
        if not _is_dense(value) or value.isfinite().all():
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


class StopNaN(FiniteValues):
    """Keeps NaN and +Inf from the kernels of a forward pass, of which some die of them on a GPU.

    It leaves gradients alone: they reach no such kernel, and may overflow under a loss scaler.

    Args:
        on_stop: Is given each tensor that holds any, unless the `care` lets it pass.
    """

    def __init__(self, care: Care, on_stop: Callable[[Tensor], None]) -> None:
        super().__init__(varied)
        self._care = care
        self._on_stop = on_stop
        self._op = ""
        self._has_gradients = False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        in_backward = _compat.running_node() is not None
        self._has_gradients |= in_backward
        if in_backward or (self._has_gradients and not torch.is_grad_enabled()):
            return op(*args, **kwargs or {})
        self._op = _compat.op_name(op)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def finite(self, value: Any) -> Any:
        if not (_is_dense(value) and type(value) in (Tensor, torch.nn.Parameter)):
            return value
        with _compat.without_modes():
            if value.element_size() == 1 or not value.numel() or value.max().item() < math.inf:
                return value
            frame = _caller()
            if frames.is_ours(frame.code.co_filename):  # a check must see values as they are
                return value
            where = f"{self._op} ({os.path.basename(frame.code.co_filename)}:{frame.line})"
            if not self._care.stops((self._op, frame), where):
                return value
            self._on_stop(value)
            return super().finite(value).masked_fill_(value == -math.inf, -math.inf)


def _is_dense(value: object) -> bool:
    """Whether it is a tensor of floating-point numbers that lie in one block of memory."""
    if not isinstance(value, Tensor) or value.is_nested or value.is_meta:
        return False
    return value.layout is torch.strided and value.is_floating_point()


def _caller() -> Frame:
    """The innermost frame that is neither PyTorch's nor this file's."""
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    files = ((frame, frame.f_code.co_filename) for frame in stack)
    found = next(f for f, file in files if file != __file__ and frames.package_of(file) != "torch")
    return Frame(found.f_code, found.f_lasti)
