"""Dispatch modes that put numbers in the place of NaN, so that a step gets past it."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame
from lastgood.diagnosis.raised import LARGE
from lastgood.runtime.deaths import Care
from lastgood.torch import _compat
from lastgood.torch.replay import ops
from lastgood.torch.replay.ops import OpCall, OpMode, among, tensors_in

# Gives the values that stand in for a tensor's NaNs.
Fill = Callable[[Tensor], Tensor]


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


class FiniteValues(OpMode):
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

    def handle(self, call: OpCall) -> Any:
        if call.is_view or "empty" in call.name:
            return call.run()
        written = call.written()
        given = [a if among(a, written) else self.finite(a) for a in call.arguments()]
        result = call.with_arguments(given).run()
        for tensor in (*written, *tensors_in(result)):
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

    def handle(self, call: OpCall) -> Any:
        in_backward = _compat.running_node() is not None
        self._has_gradients |= in_backward
        if in_backward or (self._has_gradients and not torch.is_grad_enabled()):
            return call.run()
        self._op = call.name
        return super().handle(call)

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
    """The innermost frame that is neither PyTorch's nor this mode's."""
    own = __file__, ops.__file__
    files = ((frame, frame.code.co_filename) for frame in frames.stack())
    return next(f for f, file in files if file not in own and frames.package_of(file) != "torch")
