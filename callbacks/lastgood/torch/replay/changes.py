"""The changes that a diagnosis tries on a PyTorch step: to its operations, or to its weights."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lastgood.diagnosis import experiments
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import (
    FillNaN,
    FromSnapshot,
    HalveWeights,
    LiftRate,
    Nudge,
    OptionChange,
    ShortenStep,
    StateChange,
    WeightPeak,
    ZeroMoments,
)
from lastgood.runtime.capture import Capture
from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode
from lastgood.torch.capture.entries import Weights
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.state import TensorIndex

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TINY_RATE = 1e-8


class ChangedOps(TorchDispatchMode):
    """A dispatch mode that changes some operations. `applied` says whether it has met any."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.applied = False
        self._budget = budget

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._budget.check()
        return self._run(op, args, kwargs or {})

    def before_call(self, position: int) -> None:
        """Is called ahead of each of the step's calls, once its random state is set."""

    def after_calls(self) -> None:
        """Is called however they have ended."""

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


class WidenedOps(ChangedOps):
    """Computes in `dtype` where the step, or autocast, asks for a narrower one."""

    def __init__(self, budget: Budget, dtype: torch.dtype) -> None:
        super().__init__(budget)
        self._dtype = dtype
        self.narrower = [other for other in _FLOATS if other.itemsize < dtype.itemsize]

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        # Autograd insists that a gradient has the dtype of its weight.
        in_backward = _compat.running_node() is not None and not torch.is_grad_enabled()
        if _compat.is_view(op) or (in_backward and _compat.op_name(op) == "to_copy"):
            return op(*args, **kwargs)
        flat, structure = _compat.flatten_arguments((args, kwargs))
        args, kwargs = _compat.unflatten_arguments(list(map(self._wide, flat)), structure)
        if not writes(op, args, kwargs):
            return op(*args, **kwargs)
        # What is written in place keeps its dtype.
        written = writes(op, args, kwargs)
        widened = _compat.flatten_arguments((args, kwargs))[0]
        result = op(*args, **kwargs)
        for original, wide in zip(flat, widened, strict=True):
            if wide is not original and any(wide is tensor for tensor in written):
                original.copy_(wide)
                result = original if result is wide else result
        return result

    def _wide(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in self.narrower:
            return value
        self.applied = True
        return value.to(self._dtype) if isinstance(value, Tensor) else self._dtype


class ChangedCall(ChangedOps):
    """Changes the operations of one call in the step, and those of its derivative."""

    def __init__(self, budget: Budget, locator: OpLocator, change: Nudge | FillNaN) -> None:
        super().__init__(budget)
        self._locator = locator
        self._change = change

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        primitive = _compat.op_name(op)
        location, _ = self._locator.locate(primitive)
        if location.call != self._change.call or _compat.is_view(op) or "empty" in primitive:
            return op(*args, **kwargs)
        if isinstance(self._change, Nudge):
            return op(*self._nudged(op, primitive, list(args), kwargs), **kwargs)
        result = op(*args, **kwargs)
        for tensor in _compat.flatten_arguments([result, writes(op, args, kwargs)])[0]:
            if is_real(tensor) and tensor.isnan().any():
                self.applied = True
                tensor.masked_fill_(tensor.isnan(), self._change.value)
        return result

    def _nudged(
        self, op: OpOverload, primitive: str, args: list[Any], kwargs: dict[str, Any]
    ) -> list[Any]:
        position = experiments.SINGULAR_OPERAND.get(primitive)
        whole_power = (
            primitive == "pow" and isinstance(args[1], int | float) and args[1] in range(9)
        )
        if position is None or whole_power:
            return args
        written = writes(op, args, kwargs)

        def nudge(operand: Any) -> Any:
            if not is_real(operand):
                return operand
            suspect = as_suspect("", operand)
            values = experiments.nudged(primitive, suspect.values, suspect.dtype)
            moved = torch.tensor(values).to(operand)
            self.applied |= not torch.equal(moved, operand)
            return operand.copy_(moved) if any(operand is w for w in written) else moved

        operand = args[position]
        args[position] = list(map(nudge, operand)) if isinstance(operand, list) else nudge(operand)
        return args


def weight_peaks(index: TensorIndex) -> list[WeightPeak]:
    """Of an untrained tensor, an infinity or a huge negative value may be a mask."""
    peaks = []
    for name, weight in (*index.weights(), *index.buffers()):
        if is_real(weight) and weight.numel():
            bounds = [bound.item() for bound in torch.aminmax(weight.detach())]
            if weight.requires_grad or 0 < bounds[1] < math.inf:
                peak = max(bounds, key=abs) if weight.requires_grad else bounds[1]
                peaks.append(WeightPeak(name, _dtype_name(weight), peak))
    return peaks


def change_state(change: StateChange, index: TensorIndex, undo: ExitStack) -> None:
    """Changes the live weights or moments until `undo` is closed."""

    def saved(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        undo.callback(Capture([Weights(tensors, "host")]).restore)
        return tensors

    if isinstance(change, FromSnapshot):
        saved(index.trainable)
        change.state.trained.restore()
    elif isinstance(change, HalveWeights):
        for weight in saved(index.trainable):
            weight.data.div_(2)
    elif isinstance(change, ZeroMoments):
        for moment in saved(_moments(index)):
            moment.data.zero_()
    else:
        named = (*index.weights(), *index.buffers())
        for weight in saved([weight for name, weight in named if name in change.names]):
            values = experiments.reset(as_suspect("", weight).values, _dtype_name(weight))
            weight.data.copy_(torch.tensor(values))


def new_options(change: OptionChange, index: TensorIndex) -> list[tuple[dict[str, Any], str, Any]]:
    """Each of the optimizers' groups that a change applies to, with its key and its new value."""
    groups = [group for own in index.state.optimizers for group in own.param_groups]
    if isinstance(change, ShortenStep):
        return [(group, "lr", group["lr"] * change.factor) for group in groups]
    if isinstance(change, LiftRate):
        return [(group, "lr", group["lr"] + _TINY_RATE) for group in groups if group["lr"] == 0]
    key = "line_search_fn"
    return [(group, key, "strong_wolfe") for group in groups if group.get(key, "") is None]


def change_options(change: OptionChange, index: TensorIndex, undo: ExitStack) -> None:
    """Changes the optimizers' groups until `undo` is closed."""
    for group, key, value in new_options(change, index):
        undo.callback(group.__setitem__, key, group[key])
        group[key] = value


def _moments(index: TensorIndex) -> list[Tensor]:
    states = (pair for optimizer in index.state.optimizers for pair in optimizer.state.items())
    return [
        value
        for weight, state in states
        for key, value in (state or {}).items()
        if key != "step" and is_real(value) and value.shape == weight.shape
    ]


def writes(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    written = _compat.flatten_arguments(_compat.written_by(op, args, kwargs))[0]
    return [tensor for tensor in written if tensor is not None]


def is_real(value: object) -> bool:
    """Whether it is an ordinary tensor of real floating-point numbers."""
    if type(value) not in (Tensor, torch.nn.Parameter) or not isinstance(value, Tensor):
        return False
    dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
    return dense and value.dtype in _FLOATS


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
