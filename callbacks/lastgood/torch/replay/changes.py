"""The changes that a diagnosis tries on a PyTorch step: to its operations, or to its weights."""

import math
import pickle
import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lastgood.diagnosis import experiments
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import (
    Change,
    FillNaN,
    FromSnapshot,
    HalveWeights,
    LiftRate,
    Nudge,
    OptionChange,
    ShortenStep,
    StateChange,
    WeightPeak,
    Widen,
    ZeroMoments,
)
from lastgood.diagnosis.searches import FillZeroRows, Redraw
from lastgood.runtime.capture import Capture
from lastgood.torch import _compat, rng
from lastgood.torch.capture.entries import Weights
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.ops import OpCall, OpMode, among, dtype_name, tensors_in
from lastgood.torch.state import TensorIndex
from lastgood.torch.window import TorchWindow

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TINY_RATE = 1e-8
# These count as random because they may apply dropout. Their results are no draws.
_ONLY_MAY_DRAW = ("attention", "rnn", "lstm", "gru")
_ON_HOST = (random.Random, np.random.RandomState, np.random.Generator)

C = TypeVar("C")


class ChangedOps(OpMode, Generic[C]):
    """A dispatch mode for a rerun with one change. `applied` says whether it could be made."""

    def __init__(self, change: C, budget: Budget, window: TorchWindow) -> None:
        super().__init__()
        self.applied = False
        self._change = change
        self._budget = budget
        self._window = window
        self._locator = OpLocator(window)

    def begin(self, index: TensorIndex, undo: ExitStack) -> None:
        """Is called with the state rewound, which it may change until `undo` is closed."""

    def before_call(self, position: int) -> None:
        """Is called ahead of each of the step's calls, once its random state is set."""

    def handle(self, call: OpCall) -> Any:
        self._budget.check()
        return self._run(call)

    def _run(self, call: OpCall) -> Any:
        return call.run()


def mode_for(
    change: Change, budget: Budget, window: TorchWindow, in_update: bool
) -> ChangedOps[Any] | None:
    """None if the change cannot be made. `in_update` says that the step has failed there."""
    index = window.inventory.index()
    if isinstance(change, Widen):
        if in_update and any(_is_narrower(weight.dtype, change) for weight in index.optimized):
            return None  # an update in place stays as narrow as the weights
        return _WidenedOps(change, budget, window)
    if isinstance(change, Nudge | FillNaN):
        return _ChangedCall(change, budget, window)
    if isinstance(change, Redraw):
        return _RedrawnOps(change, budget, window)
    if isinstance(change, FillZeroRows):
        return _FilledZeroRows(change, budget, window)
    if isinstance(change, OptionChange):
        return _ChangedOptions(change, budget, window) if _new_options(change, index) else None
    return _ChangedState(change, budget, window)


class _ChangedState(ChangedOps[StateChange]):
    """Starts from other weights or moments."""

    def begin(self, index: TensorIndex, undo: ExitStack) -> None:
        self.applied = True
        change_state(self._change, index, undo)


class _ChangedOptions(ChangedOps[OptionChange]):
    """Changes the optimizers' groups."""

    def begin(self, index: TensorIndex, undo: ExitStack) -> None:
        self.applied = True
        for group, key, value in _new_options(self._change, index):
            undo.callback(group.__setitem__, key, group[key])
            group[key] = value


class _WidenedOps(ChangedOps[Widen]):
    """Computes in the wide dtype where the step, or autocast, asks for a narrower one."""

    def _run(self, call: OpCall) -> Any:
        # Autograd insists that a gradient has the dtype of its weight.
        in_backward = _compat.running_node() is not None and not torch.is_grad_enabled()
        if call.is_view or (in_backward and call.name == "to_copy"):
            return call.run()
        widened = call.with_arguments(map(self._wide, call.arguments()))
        result = widened.run()
        # What is written in place keeps its dtype.
        for original, wide in zip(call.written(), widened.written(), strict=True):
            if wide is not original:
                original.copy_(wide)
                result = original if result is wide else result
        return result

    def _wide(self, value: Any) -> Any:
        if not _is_narrower(value.dtype if isinstance(value, Tensor) else value, self._change):
            return value
        self.applied = True
        wide = getattr(torch, self._change.dtype)
        return value.to(wide) if isinstance(value, Tensor) else wide


def _is_narrower(dtype: object, change: Widen) -> bool:
    wide = getattr(torch, change.dtype)
    return isinstance(dtype, torch.dtype) and dtype in _FLOATS and dtype.itemsize < wide.itemsize


class _ChangedCall(ChangedOps[Nudge | FillNaN]):
    """Changes the operations of one call in the step, and those of its derivative."""

    def _run(self, call: OpCall) -> Any:
        location, _ = self._locator.locate(call.name)
        if location.call != self._change.call or call.is_view or "empty" in call.name:
            return call.run()
        if isinstance(self._change, Nudge):
            return self._nudged(call).run()
        result = call.run()
        for tensor in tensors_in([result, call.written()]):
            if is_real(tensor) and tensor.isnan().any():
                self.applied = True
                tensor.masked_fill_(tensor.isnan(), self._change.value)
        return result

    def _nudged(self, call: OpCall) -> OpCall:
        args = list(call.args)
        position = experiments.SINGULAR_OPERAND.get(call.name)
        whole = call.name == "pow" and isinstance(args[1], int | float) and args[1] in range(9)
        if position is None or whole:
            return call

        def nudge(operand: Any) -> Any:
            if not is_real(operand):
                return operand
            suspect = as_suspect("", operand)
            values = experiments.nudged(call.name, suspect.values, suspect.dtype)
            moved = torch.tensor(values).to(operand)
            self.applied |= not torch.equal(moved, operand)
            return operand.copy_(moved) if among(operand, call.written()) else moved

        operand = args[position]
        args[position] = list(map(nudge, operand)) if isinstance(operand, list) else nudge(operand)
        return OpCall(call.op, args, call.kwargs)


class _RedrawnOps(ChangedOps[Redraw]):
    """Replaces drawn numbers with later ones of the same stream, which it leaves as it would be."""

    def begin(self, index: TensorIndex, undo: ExitStack) -> None:
        reach = self._window.find_reach().objects.values()
        self._on_host = [own for own in reach if type(own) in _ON_HOST]
        self._seeded = b""
        undo.callback(self._note_draws_on_host)

    def before_call(self, position: int) -> None:
        self._note_draws_on_host()
        seed = 1000 * position + self._change.seed
        for own in (random, np.random, *self._on_host):
            if isinstance(own, np.random.Generator):
                own.bit_generator.state = type(own.bit_generator)(seed).state
            else:
                own.seed(seed)  # type: ignore[attr-defined]
        self._seeded = self._host_state()

    def _note_draws_on_host(self) -> None:
        self.applied |= self._seeded not in (b"", self._host_state())

    def _host_state(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), self._on_host))

    def _run(self, call: OpCall) -> Any:
        is_draw = torch.Tag.nondeterministic_seeded in call.op.tags
        if not is_draw or any(word in call.name for word in _ONLY_MAY_DRAW):
            return call.run()
        spare = call.spare()
        result = call.run()
        drawn = tensors_in(result)
        shape = drawn[0].shape
        values = partial(_on_host, drawn[0])
        chosen = self._change.choose(tuple(shape), values, partial(self._locator.here, call.name))
        if chosen.any():
            self.applied = True
            for own, other in zip(drawn, self._draw_again(spare, drawn[0].device), strict=True):
                if own.shape == shape:
                    own.copy_(torch.where(torch.as_tensor(chosen, device=own.device), other, own))
        return result

    def _draw_again(self, call: OpCall, device: torch.device) -> list[Tensor]:
        generators = [value for value in call.arguments() if isinstance(value, torch.Generator)]
        state = rng.capture(device, generators)
        for _ in range(self._change.seed + 1):
            result = call.run()
        rng.restore(state, device, generators)
        return tensors_in(result)


class _FilledZeroRows(ChangedOps[FillZeroRows]):
    """Fills the zero vectors of activations, which are what weights or an embedding go into."""

    def _run(self, call: OpCall) -> Any:
        result = call.run()
        name = call.name
        is_forward = _compat.running_node() is None and torch.is_grad_enabled()
        is_activation = name == "embedding" or any(t.requires_grad for t in tensors_in(call.args))
        if not (is_forward and is_activation) or call.is_view or name.endswith("_like"):
            return result
        for rows in filter(is_real, tensors_in(result)[:1]):
            values = rows.detach()
            if values.ndim > 1 and values.shape[-1] > 1 and (is_zero := ~values.any(-1)).any():
                size = values.float().square().mean().sqrt().item()
                locate = partial(self._locator.here, name)
                vector = self._change.filling(_on_host(is_zero), values.shape[-1], size, locate)
                if vector is not None:
                    self.applied = True
                    values[is_zero] = torch.tensor(vector).to(values)
        return result


def weight_peaks(index: TensorIndex) -> list[WeightPeak]:
    """Of an untrained tensor, an infinity or a huge negative value may be a mask."""
    peaks = []
    for name, weight in (*index.weights(), *index.buffers()):
        if is_real(weight) and weight.numel():
            bounds = [bound.item() for bound in torch.aminmax(weight.detach())]
            if weight.requires_grad or 0 < bounds[1] < math.inf:
                peak = max(bounds, key=abs) if weight.requires_grad else bounds[1]
                peaks.append(WeightPeak(name, dtype_name(weight), peak))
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
            values = experiments.reset(as_suspect("", weight).values, dtype_name(weight))
            weight.data.copy_(torch.tensor(values))


def _new_options(change: OptionChange, index: TensorIndex) -> list[tuple[dict[str, Any], str, Any]]:
    """Each of the optimizers' groups that a change applies to, with its key and its new value."""
    groups = [group for own in index.state.optimizers for group in own.param_groups]
    if isinstance(change, ShortenStep):
        return [(group, "lr", group["lr"] * change.factor) for group in groups]
    if isinstance(change, LiftRate):
        return [(group, "lr", group["lr"] + _TINY_RATE) for group in groups if group["lr"] == 0]
    key = "line_search_fn"
    return [(group, key, "strong_wolfe") for group in groups if group.get(key, "") is None]


def _moments(index: TensorIndex) -> list[Tensor]:
    states = (pair for optimizer in index.state.optimizers for pair in optimizer.state.items())
    return [
        value
        for weight, state in states
        for key, value in (state or {}).items()
        if key != "step" and is_real(value) and value.shape == weight.shape
    ]


def is_real(value: object) -> bool:
    """Whether it is an ordinary tensor of real floating-point numbers."""
    if type(value) not in (Tensor, torch.nn.Parameter) or not isinstance(value, Tensor):
        return False
    dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
    return dense and value.dtype in _FLOATS


def _on_host(tensor: Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
